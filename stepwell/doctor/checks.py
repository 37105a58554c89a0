"""Check one place, this machine or a region, by launching real steps there in stores that are thrown away."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from secrets import token_hex
from typing import Any, Literal

from executor import Resources, Step, UsageError
from executor.api import Settings, Store, StoreError, local_path
from executor.api.health import probe_store
from executor.api.session import Graph, Session
from stepwell.doctor import steps
from stepwell_common.text import duration, listed, size

LOCAL = "local"
_8B_DISK = 50 * 10**9  # What training all the weights of an 8B model needs on a host,
_8B_CHECKPOINT = 48 * 10**9  # and that host's share of a checkpoint, if there are two.

type Status = Literal["ok", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str


def throwaway(settings: Settings, place: str, folder: str) -> Settings:
    """The settings for a launch in only `place`, which writes below `folder` in each store."""
    regions = {
        name: dataclasses.replace(region, store=f"{region.store}/{folder}")
        for name, region in settings.regions.items()
        if name == place
    }
    store = f"{settings.store}/{folder}"
    return dataclasses.replace(
        settings, store=store, regions=regions, coordinator=None, wandb_project=None, cooldown_seconds=0
    )


def check(settings: Settings, accelerator: str, secrets: Sequence[str]) -> Iterator[Finding]:
    try:
        stores = [settings.store, *(region.store for region in settings.regions.values())]
        warnings = dict.fromkeys(filter(None, [*map(probe_store, stores)]))
    except (StoreError, UsageError, OSError) as error:
        yield Finding("store", "failed", str(error))
        return
    yield Finding("store", "ok", "It can be written, listed and deleted from, and honours create-if-absent.")
    yield from (Finding("soft delete", "warning", warning) for warning in warnings)

    os.environ.update({steps.TOKEN: token_hex(16), "WANDB_MODE": "disabled"})
    chain = _steps(Resources(accelerator=accelerator), secrets)
    graph = Graph()
    hashes = dict(zip(chain, graph.add(list(chain.values())), strict=True))
    try:
        with Session(graph, settings) as session:
            session.plan(targets := list(hashes.values()))
            session.register("doctor", [])
            session.execute(targets)
    except (StoreError, UsageError) as error:
        yield Finding("job", "failed", str(error))
        return
    for name, hash in hashes.items():
        if output := session.steps[hash].output:
            yield from _READERS[name](output.result, settings)
        elif error_text := session.steps[hash].error or session.halted:
            yield Finding(name, "failed", error_text + _FIXES.get(name, ""))
        else:
            yield Finding(name, "skipped", "An earlier check failed.")
    if "attention" not in hashes:
        yield Finding(
            "attention", "skipped", "Only posttrain needs it, and its extra `train` is not installed."
        )


def _steps(resources: Resources, secrets: Sequence[str]) -> dict[str, Step]:
    sent = [steps.TOKEN, *(name for name in secrets if name in os.environ)]
    chain = {"job": steps.inspect_worker([steps.TOKEN, *secrets]).options(resources=resources, secrets=sent)}
    chain["resume"] = steps.stop_and_resume(chain["job"]).options(resources=resources)
    chain["devices"] = steps.list_devices(chain["resume"]).options(resources=resources)
    if find_spec("levanter"):
        from posttrain.steps.diagnostics import check_attention

        chain["attention"] = check_attention(chain["devices"]).options(resources=resources)
    return chain


def _read_worker(result: dict[str, Any], settings: Settings) -> Iterator[Finding]:
    yield Finding("job", "ok", "A step started, and committed its result.")
    ours, theirs = steps.library_versions(), result["libraries"]
    if differ := [f"{name}=={ours[name]}" for name in ours if theirs.get(name, ours[name]) != ours[name]]:
        yield Finding("libraries", "failed", f"Versions differ. On its nodes, install {' '.join(differ)}.")
    elif absent := [f"{name}=={ours[name]}" for name in ours if name not in theirs]:
        yield Finding("libraries", "warning", f"If steps there need them, install {' '.join(absent)}.")
    else:
        yield Finding("libraries", "ok", ", ".join(f"{name} {it}" for name, it in theirs.items()))

    log = "".join(chunk.text for chunk in Store(settings.store).logs("inspect_worker"))
    if missing := result["missing"]:
        yield Finding("secrets", "failed", f"The step did not get {listed(missing)}. Export that here first.")
    elif os.environ[steps.TOKEN] in log or "must not show" not in log:
        yield Finding("secrets", "failed", "The log is lost or shows a secret. Do not pass secrets there.")
    else:
        yield Finding("secrets", "ok", "They reach the step, and are masked in its log.")

    folder, free = result["disk"]
    home = next((region.store for region in settings.regions.values()), settings.store)
    detail = f"{size(free)} is free in {folder}."
    if free >= _8B_DISK:
        yield Finding("disk", "ok", detail)
    else:
        fix = "put the store on" if local_path(home) else "set XDG_CACHE_HOME there to"
        yield Finding("disk", "warning", f"{detail} For large models, {fix} a disk with {size(_8B_DISK)}.")


def _read_resume(result: dict[str, Any], settings: Settings) -> Iterator[Finding]:
    rate = result["bytes_per_second"]
    speed = f"A small checkpoint was saved at {size(int(rate))}/s"
    large = f"{size(_8B_CHECKPOINT)} would take {duration(_8B_CHECKPOINT / rate)}"
    yield Finding("resume", "ok", f"A step checkpointed on a notice, and resumed. {speed}: {large}.")


def _read_devices(result: dict[str, Any], settings: Settings) -> Iterator[Finding]:
    promised, found = result["promised"], result["found"]
    names = ", ".join(f"{count} x {name}" for name, count in Counter(found).items()) or "only the CPU"
    detail = f"{result['library']} sees {names}."
    if not promised or len(found) >= promised["chips"]:
        yield Finding("devices", "ok", detail)
        return
    fix = f'Install the driver and "jax[{"tpu" if promised["device"] == "tpu" else "cuda12"}]" there.'
    if result["hidden"]:
        fix = "Unset JAX_PLATFORMS there, unless you mean to use the CPU."
    given = f"The step was given {promised['chips']} chips of {promised['kind']} on each host."
    yield Finding("devices", "warning" if result["hidden"] else "failed", f"{given} {detail} {fix}")


def _read_attention(result: dict[str, Any], settings: Settings) -> Iterator[Finding]:
    detail = "In {precision}, the kernel '{kernel}' is off plain attention by {error:.0e}.".format(**result)
    is_right = result["error"] <= result["tolerance"]  # NaN is not.
    yield (
        Finding("attention", "ok", detail)
        if is_right
        else Finding("attention", "failed", detail + _FIXES["attention"])
    )


_READERS = {
    "job": _read_worker,
    "resume": _read_resume,
    "devices": _read_devices,
    "attention": _read_attention,
}
_FIXES = {
    "devices": "\nInstall the accelerator's driver there, and the build of JAX that goes with it.",
    "attention": "\nDo not train there. Install the versions in pins.txt, with a driver that supports them.",
}
