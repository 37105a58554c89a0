"""A fork server: one prepared process, and a new copy of it for each attempt."""

import atexit
import contextlib
import faulthandler
import gc
import mmap
import os
import resource
import signal
import warnings
from pathlib import Path
from typing import NoReturn

# jemalloc, which pyarrow and polars use, stops this thread in a child and has fork handlers for its locks.
_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}


class ForkServer:
    """Create it before preparing the process, so that it can tell what the preparation left open."""

    def __init__(self) -> None:
        self._descriptors = _listing("fd")
        self._wants_another = mmap.mmap(-1, 1)  # Shared. An exit status would not do: a step can set any.
        self._child = 0

    def can_fork(self) -> bool:
        """Whether copies of this process would work, and be independent of each other.

        Threads do not survive a fork, and JAX's and CUDA's runtimes have some. Open files would share their
        positions. Only Linux says what there is, and macOS's own libraries do not survive a fork.
        """
        if not self._descriptors or _listing("fd") != self._descriptors:
            return False
        if _thread_count() > 1:  # OpenBLAS, and so NumPy, stops its threads when it sees a fork.
            with warnings.catch_warnings(action="ignore"):
                os.waitpid(os.fork() or os._exit(0), 0)
        return _thread_count() == 1

    def serve(self) -> None:
        """Return in one child after another, until one ends without `next`. Then end the same way."""
        signal.signal(signal.SIGTERM, self._forward)
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", module=__name__)
        atexit._clear()  # What the preparation made must outlive each child.
        gc.freeze()  # A collection in a child would write to every object, and so copy every page.
        while child := os.fork():
            self._child = child
            status = os.waitpid(child, 0)[1]
            if not self._wants_another[0]:
                _exit_like(status)
            self._wants_another[0] = 0

    def next(self) -> NoReturn:
        """End this child, and have the server fork another."""
        self._wants_another[0] = 1
        os._exit(0)

    def _forward(self, number: int, frame: object) -> None:
        if self._child:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._child, number)


def _listing(kind: str) -> set[str]:
    try:
        return set(os.listdir(f"/proc/self/{kind}"))
    except OSError:
        return set()


def _thread_count() -> int:
    names = []
    for thread in _listing("task"):
        with contextlib.suppress(OSError):  # It has just ended.
            names.append(Path(f"/proc/self/task/{thread}/comm").read_text().strip())
    return sum(name not in _FORK_SAFE_THREADS for name in names)


def _exit_like(status: int) -> NoReturn:
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        faulthandler.disable()  # The child's traceback and core dump are the ones that matter.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)
