"""The device mesh. It has one axis, which shards both the batch and the weights: FSDP."""

import ctypes
import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import haliax as hax
import jax
import numpy as np
from jax._src import distributed
from jax.experimental.mesh_utils import create_device_mesh
from jax.sharding import NamedSharding, PartitionSpec

from posttrain.hub import cache_folder

type Lowered = Any  # what `lower` gives, on a function under `equinox.filter_jit`

FSDP_AXES = {"embed": "data"}  # Weights, gradients and optimizer state are sharded along the hidden size.
_BATCH_AXES = {"batch": "data"}
_FETCH_SECONDS = 3600
_COMPILE_EVENTS = ("/jaxpr_to_mlir_module_duration", "/backend_compile_duration")
_compile_spans: list[tuple[float, float]] = []
_compilations: Counter[str] = Counter()

# Async dispatch runs one CPU program at a time. Without it, each runs in the thread that calls it.
jax.config.update("jax_cpu_enable_async_dispatch", False)


@functools.cache
def _wait_for_other_hosts() -> None:
    """JAX's start waits only two minutes for each host, and one may take longer to fetch its inputs."""
    if client := distributed.global_state.client:
        client.wait_at_barrier("posttrain-start", 1000 * _FETCH_SECONDS)


@functools.cache
def mesh() -> jax.sharding.Mesh:
    _wait_for_other_hosts()
    # Only the first host of a gang would write to its cache, and then run ahead of hosts that compile.
    if jax.config.jax_compilation_cache_dir is None and jax.process_count() == 1:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    jax.monitoring.register_event_duration_secs_listener(_record_compilation)
    return jax.sharding.Mesh(create_device_mesh([jax.device_count()], allow_split_physical_axes=True), "data")


@contextmanager
def use_mesh() -> Iterator[None]:
    with hax.partitioning.set_mesh(mesh()), hax.axis_mapping(_BATCH_AXES):
        yield


def is_low_precision(precision: str) -> bool:
    """Whether products are coarser than float32, which a GPU rounds to TF32 and a TPU to bfloat16."""
    _wait_for_other_hosts()
    return precision == "bfloat16" or jax.default_backend() != "cpu"


def compile_seconds() -> float:
    """Return the time that this process has spent compiling so far. What overlaps counts once."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(_compile_spans):
        total, reached = total + max(0, end - max(start, reached)), max(end, reached)
    return total


def compilations(function: Callable) -> int:
    """Count how often this process has compiled a function, or loaded it from the compilation cache."""
    return _compilations[f"jit({function.__name__})"]


def compile_together(programs: Iterable[Lowered]) -> list[Any]:
    """Compile ahead of the first call, in threads. Given a generator, it traces one as another compiles."""
    with ThreadPoolExecutor() as pool:
        return [each.compiled for each in pool.map(lambda program: program.compile(), programs)]


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Call `function` on all items in threads. For one device only: several need programs in one order."""

    def call(item: T) -> R:
        with use_mesh():  # The mesh is thread-local.
            return function(item)

    with ThreadPoolExecutor(max(1, len(items) - 1)) as pool:
        others = pool.map(call, items[1:])
        return [function(items[0]), *others]


def trim_heap() -> None:
    """Give freed heap back to the system. Compiling leaves hundreds of megabytes that arrays cannot use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def shard_batch(tree: Any) -> Any:
    """Shard host arrays over the devices along their first axis. Every host must pass the same arrays."""
    sharding = NamedSharding(mesh(), PartitionSpec("data"))
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree)


def replicated(array: jax.Array) -> jax.Array:
    """Replicate an array inside a compiled function, so that every host can read it."""
    return jax.lax.with_sharding_constraint(array, PartitionSpec())


def scalars(**values: float) -> dict[str, np.ndarray]:
    """Wrap numbers as arrays, since Equinox would recompile for each value of a Python number."""
    return {name: np.asarray(value, np.float32) for name, value in values.items()}


def _record_compilation(event: str, duration_secs: float, **details: str | int) -> None:
    if event.endswith(_COMPILE_EVENTS):
        _compile_spans.append(((now := time.perf_counter()) - duration_secs, now))
    if event.endswith(_COMPILE_EVENTS[-1]):
        _compilations[str(details.get("fun_name"))] += 1
