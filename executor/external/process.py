"""Running a program, and tracking every process that it starts."""

import contextlib
import os
import threading
from collections.abc import Mapping, Sequence
from subprocess import DEVNULL, PIPE, STDOUT, Popen
from typing import Self

import psutil

from executor.errors import UsageError

# torchrun starts its workers in their own sessions, so killing our process group misses them. This watchdog
# is sent their pids as they appear, and kills them when its input closes, however we die.
_WATCHDOG = [
    "/bin/sh",
    "-c",
    'trap "" TERM; while read line; do pids=$line; done; [ -z "$pids" ] || kill -9 $pids',
]
_SCAN_SECONDS = 1.0
_TAIL_BYTES, _TAIL_LINES = 16_000, 30


class ProcessTree:
    def __init__(self, argv: Sequence[str], folder: str, env: Mapping[str, str]) -> None:
        try:
            # A worker's standard input is empty. Under `--debug` it is the user's.
            self._main = Popen(argv, cwd=folder, env=env, stdout=PIPE, stderr=STDOUT)
        except OSError as error:
            fix = "Check the first word of the command, and that it is installed and executable."
            raise UsageError(f"Cannot start {os.path.basename(argv[0])}: {error.strerror}. {fix}") from None
        self._watchdog = Popen(_WATCHDOG, stdin=PIPE, stderr=DEVNULL, bufsize=0, start_new_session=True)
        self._tree = {psutil.Process(self._main.pid)}
        self._signalled: set[psutil.Process] = set()
        self._scan_lock, self._closing = threading.Lock(), threading.Event()
        # On a thread of its own, since the caller may spend minutes on saving a checkpoint.
        self._scanner = threading.Thread(target=self._scan_until_closed, daemon=True)
        self._scanner.start()
        self._tail = b""
        self._copier = threading.Thread(target=self._copy_output, daemon=True)
        self._copier.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._scanner.join()
        self._scan()
        self._watchdog.communicate()
        self._main.wait()
        self._copier.join(timeout=2)

    @property
    def was_terminated(self) -> bool:
        return bool(self._signalled)

    @property
    def returncode(self) -> int | None:
        return self._main.poll()

    def has_ended(self) -> bool:
        """Whether it has exited. After `terminate`, children count too: one may be checkpointing."""
        if self._signalled:
            self._scan()
        return self.returncode is not None and not (self._signalled and self._tree)

    def terminate(self) -> None:
        """Send SIGTERM to each process with no live parent to forward it. Repeat until all exit.

        Signalling all at once would kill a trainer's data loaders, and the trainer with them.
        """
        self._scan()
        pids = {process.pid for process in self._tree}
        for process in self._tree - self._signalled:
            with contextlib.suppress(psutil.Error):
                if process.ppid() not in pids:
                    process.terminate()
                    self._signalled.add(process)

    def output_tail(self) -> str:
        """Return the last traceback that it printed, or else its last lines."""
        _, heading, rest = self._tail.decode(errors="replace").rpartition("Traceback (most recent call last)")
        return "\n".join((heading + rest).splitlines()[-_TAIL_LINES:]).strip()

    def _scan_until_closed(self) -> None:
        self._scan()
        while not self._closing.wait(_SCAN_SECONDS):
            self._scan()

    def _scan(self) -> None:
        assert self._watchdog.stdin
        with self._scan_lock:
            self._tree = _live_tree(self._tree)
            self._watchdog.stdin.write(" ".join(str(process.pid) for process in self._tree).encode() + b"\n")

    def _copy_output(self) -> None:
        assert self._main.stdout
        with self._main.stdout as output, open(os.dup(1), "wb") as log:
            while data := os.read(output.fileno(), 2**16):
                self._tail = (self._tail + data)[-_TAIL_BYTES:]
                with contextlib.suppress(OSError):
                    log.write(data)
                    log.flush()


def _live_tree(tree: set[psutil.Process]) -> set[psutil.Process]:
    """Return the processes that are still running, with their descendants."""
    alive: set[psutil.Process] = set()
    for process in tree:
        with contextlib.suppress(psutil.Error):
            if process not in alive and process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.update([process, *process.children(recursive=True)])
    return alive
