"""A running program and all that it starts."""

import contextlib
import os
import subprocess
import threading
from collections.abc import Mapping, Sequence
from typing import Self

import psutil

from executor.errors import UsageError

# torchrun puts its workers in sessions of their own, where the end of our process group does not reach
# them. This is told of them as they appear, and kills them when its input closes, however we die.
_GUARD = ["/bin/sh", "-c", 'while read line; do pids=$line; done; [ -z "$pids" ] || kill -9 $pids']
_CENSUS_SECONDS = 1.0
_TAIL_BYTES, _TAIL_LINES = 16_000, 30


class Process:
    def __init__(self, argv: Sequence[str], folder: str, env: Mapping[str, str]) -> None:
        try:
            self._main = subprocess.Popen(
                argv,
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            fix = "Check the first word of the command, and that it is installed and executable."
            raise UsageError(f"Cannot start {os.path.basename(argv[0])}: {error.strerror}. {fix}") from None
        self._guard = subprocess.Popen(
            _GUARD, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0, start_new_session=True
        )
        self._family = {psutil.Process(self._main.pid)}
        self._told: set[psutil.Process] = set()
        self._counting, self._is_over = threading.Lock(), threading.Event()
        # On a thread of its own, since the caller may spend minutes on saving a checkpoint.
        self._counter = threading.Thread(target=self._keep_count, daemon=True)
        self._counter.start()
        self._tail = b""
        self._copier = threading.Thread(target=self._copy_output, daemon=True)
        self._copier.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._counter.join()
        self._census()
        self._guard.communicate()
        self._main.wait()
        self._copier.join(timeout=2)

    @property
    def was_asked_to_stop(self) -> bool:
        return bool(self._told)

    @property
    def status(self) -> int | None:
        return self._main.poll()

    def has_ended(self) -> bool:
        """After `ask_to_stop`, that includes its children, one of which may be saving a checkpoint."""
        if self._told:
            self._census()
        return self.status is not None and not (self._told and self._family)

    def ask_to_stop(self) -> None:
        """SIGTERM for each process whose parent cannot pass it on. Call it until all have ended.

        Signalling all at once would kill a trainer's data loaders, and the trainer with them.
        """
        self._census()
        pids = {process.pid for process in self._family}
        for process in self._family - self._told:
            with contextlib.suppress(psutil.Error):
                if process.ppid() not in pids:
                    process.terminate()
                    self._told.add(process)

    def last_words(self) -> str:
        """The last traceback that it printed, or else its last lines."""
        _, heading, rest = self._tail.decode(errors="replace").rpartition("Traceback (most recent call last)")
        return "\n".join((heading + rest).splitlines()[-_TAIL_LINES:]).strip()

    def _keep_count(self) -> None:
        self._census()
        while not self._is_over.wait(_CENSUS_SECONDS):
            self._census()

    def _census(self) -> None:
        assert self._guard.stdin
        with self._counting:
            self._family = _living(self._family)
            self._guard.stdin.write(" ".join(str(process.pid) for process in self._family).encode() + b"\n")

    def _copy_output(self) -> None:
        assert self._main.stdout
        with self._main.stdout as output, open(os.dup(1), "wb") as log:
            while data := os.read(output.fileno(), 2**16):
                self._tail = (self._tail + data)[-_TAIL_BYTES:]
                with contextlib.suppress(OSError):
                    log.write(data)
                    log.flush()


def _living(family: set[psutil.Process]) -> set[psutil.Process]:
    """Those that are still there, with all that they have started."""
    alive: set[psutil.Process] = set()
    for process in family:
        with contextlib.suppress(psutil.Error):
            if process not in alive and process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.update([process, *process.children(recursive=True)])
    return alive
