"""What Ray's autoscaler is doing about a job that waits, and the names by which it knows GPUs."""

import contextlib
import time
from collections.abc import Collection, Iterable
from typing import Any

import ray
from ray.util.accelerators import accelerators

from executor.hardware.accelerators import kind_of

GPU_MODEL = "accelerator_type:"
_RECENT_SECONDS = 900
_MAX_DETAIL = 400


def status() -> tuple[str, bool]:
    """Why no node has come, in the autoscaler's words where it has any, and whether one is on its way."""
    with contextlib.suppress(Exception):  # These calls are not public, and the job waits either way.
        from ray.autoscaler.v2.sdk import get_cluster_status
        from ray.autoscaler.v2.utils import is_autoscaler_v2
        from ray.experimental.internal_kv import _internal_kv_get

        if error := _internal_kv_get(b"__autoscaling_error"):
            return f"the autoscaler says: {_brief(error.decode())}", False
        if is_autoscaler_v2():
            return describe(get_cluster_status(ray.get_runtime_context().gcs_address))
    return "", False


def describe(cluster: Any) -> tuple[str, bool]:
    failures = [it for it in cluster.failed_launches if time.time() - (it.failed_ts_s or 0) < _RECENT_SECONDS]
    if failure := max(failures, key=lambda it: it.failed_ts_s, default=None):
        return (
            f"the autoscaler could not start a {failure.ray_node_type_name}: {_brief(failure.details or '')}",
            False,
        )
    if coming := sorted(
        {it.ray_node_type_name for it in [*cluster.pending_launches, *cluster.pending_nodes]}
    ):
        # Until the cloud has given a machine, nothing is billed, and another region may be quicker.
        return f"the autoscaler is starting a {', '.join(coming)}", bool(cluster.pending_nodes)
    return "the autoscaler is starting no node: check max_workers, and the resources of its node types", False


def _brief(text: str) -> str:
    return " ".join(text.split())[-_MAX_DETAIL:]


def gpu_resource(kind: str, on_nodes: Collection[str], configured: Iterable[str]) -> str:
    """The resource that stands for a GPU model. Stepwell ignores case, and Ray matches names exactly."""
    live = [name.removeprefix(GPU_MODEL) for name in on_nodes if name.startswith(GPU_MODEL)]
    if kind in ("A100-40G", "A100-80G", "A100-40GB", "A100-80GB") and kind not in map(kind_of, live):
        return f"{GPU_MODEL}A100"  # Ray gives a node no size, unless its owner has added one.
    known = (name for name in vars(accelerators).values() if isinstance(name, str))
    return GPU_MODEL + next((name for name in [*live, *known, *configured] if kind_of(name) == kind), kind)
