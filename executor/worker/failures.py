"""Formatting a step's errors, and detecting when it ran out of memory."""

import contextlib
import errno
import functools
import traceback
from pathlib import Path

from executor.errors import StoreError, UsageError
from stepwell_common import secrets

_EXECUTOR = f"{Path(__file__).parents[1]}/"
_ALLOCATOR_ERRORS = ("out of memory", "can't allocate memory", "std::bad_alloc")
# LLVM prints the last of these when there is no room for a thread's stack.
_OOM_OUTPUT = (*_ALLOCATOR_ERRORS, "memoryerror", "cannot allocate memory", "pthread_create failed")


def format_error(error: BaseException) -> str:
    """Return the traceback without Stepwell's leading frames, or only the message of a Stepwell error."""
    if isinstance(error, UsageError | StoreError):
        return secrets.mask(str(error))
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_EXECUTOR):
        frames = frames.tb_next
    return secrets.mask("".join(traceback.format_exception(type(error), error, frames)).rstrip())


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error, or its cause, is a failure to allocate memory."""
    return any(map(_is_allocation_error, filter(None, [error, error.__cause__])))


def _is_allocation_error(error: BaseException) -> bool:
    kind, text = type(error).__name__, str(error).lower()
    if isinstance(error, MemoryError) or kind == "OutOfMemoryError":
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if kind in ("JaxRuntimeError", "XlaRuntimeError"):
        return any(sign in text for sign in ("resource_exhausted", *_ALLOCATOR_ERRORS))
    # A service that is over its quota says RESOURCE_EXHAUSTED too, so elsewhere that is not enough.
    return isinstance(error, RuntimeError | ValueError) and any(sign in text for sign in _ALLOCATOR_ERRORS)


def output_shows_oom(output: str) -> bool:
    """Whether a dead process's last lines, before any stack dump, show that it ran out of memory."""
    last_lines = output.partition("Fatal Python error: Aborted")[0].strip().lower().splitlines()[-3:]
    return any(sign in line for line in last_lines for sign in _OOM_OUTPUT)


def oom_kills(root: Path = Path("/")) -> int:
    """How many processes Linux has killed for memory in this process's cgroup, or else on the machine.

    Other users' sessions, Slurm jobs and containers have cgroups of their own, so their kills do not count.
    """
    with contextlib.suppress(OSError, IndexError):
        return int(_oom_counter(root).read_text().partition("oom_kill ")[2].split()[0])
    return 0


@functools.cache
def _oom_counter(root: Path) -> Path:
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            own, name = Path(group.lstrip("/")), "memory.oom_control" if controllers else "memory.events"
            for each in (own, *own.parents) if controllers in ("", "memory") else ():
                if (counter := root / "sys/fs/cgroup" / controllers / each / name).exists():
                    return counter
    return root / "proc/vmstat"
