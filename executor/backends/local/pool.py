"""A pool of warm worker processes."""

import contextlib
import os
import pickle
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from multiprocessing.connection import Pipe

import psutil

from executor.store.records import Outcome
from executor.worker.bundle import Bundle
from executor.worker.failures import oom_kills
from executor.worker.interpreter import python_running
from executor.worker.jobs import Died, Event, Job, Update

_SERVE = "from executor.backends.local.serve import serve; serve({})"
# Waits for the driver's end of a pipe to close, however the driver dies, and then ends its process group.
# It is a process of its own because a worker deep in native code, or frozen, can notice nothing.
_GUARD = ["/bin/sh", "-c", "trap '' TERM INT HUP; read line; kill -9 0"]
# XLA maps its working memory afresh at each step, and with small pages the faults cost 7% of one on a CPU.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_SECONDS_TO_LEAVE = 1.0
_BRIEF_SECONDS = 0.005


class _Process:
    """A worker, in a process group of its own with whatever it starts."""

    def __init__(self, bundle: Bundle, env: Mapping[str, str]) -> None:
        self.env = dict(env)
        self.holds_devices = False
        self.oom_kills_before = oom_kills()
        self.connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - closed in `end`.
        with theirs:
            self.process = subprocess.Popen(
                python_running(_SERVE.format(theirs.fileno())),
                # One hash seed, so that a step which walks a set does so in the same order after a resume.
                env={**_HUGE_PAGES, **os.environ, "PYTHONHASHSEED": "0", **env},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._guard = subprocess.Popen(
            _GUARD,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=self.process.pid,
        )
        self.send(bundle)

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # Its death is noticed, and explained, when we next listen.
            self.connection.send_bytes(pickle.dumps(message))

    def kill(self) -> None:
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):  # Children that have left the group go too.
                for child in psutil.Process(self.process.pid).children(recursive=True):
                    child.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def end(self, patience: float = 0) -> str:
        """End the whole group. Returns what the worker printed outside any step."""
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        self.kill()
        self.process.wait()
        self._guard.communicate()
        with self._output as output:
            output.seek(0)
            return output.read()[-4000:].decode(errors="replace").strip()


class LocalBackend:
    def __init__(self, bundle: Bundle, most_idle: int, if_killed: Outcome = Outcome.FAILED) -> None:
        self.bundle, self._most_idle, self._if_killed = bundle, most_idle, if_killed
        self._busy: dict[str, _Process] = {}
        self._idle: list[_Process] = []

    def submit(self, job: Job) -> None:
        worker = self._busy[job.claim.hash] = self._worker_for(job)
        worker.holds_devices |= bool(job.how.resources.accelerator)
        worker.send(job)

    def _worker_for(self, job: Job) -> _Process:
        # A device stays with the process that opened it, so its steps go there, or that process has to go.
        wants_devices = bool(job.how.resources.accelerator)
        for worker in list(self._idle):
            in_the_way = wants_devices and worker.holds_devices and worker.env != job.how.variables
            if in_the_way or worker.process.poll() is not None:
                self._retire(worker)
        fitting = [worker for worker in self._idle if worker.env == job.how.variables]
        fitting = [worker for worker in fitting if wants_devices or not worker.holds_devices]
        if fitting:
            chosen = max(reversed(fitting), key=lambda worker: worker.holds_devices)
            self._idle.remove(chosen)
            return chosen
        spare = [worker for worker in self._idle if not worker.holds_devices]
        if len(spare) >= self._most_idle:
            self._retire(spare[0])
        return _Process(self.bundle, job.how.variables)

    def _retire(self, worker: _Process) -> None:
        self._idle.remove(worker)
        worker.end()

    def events(self, timeout: float) -> list[Event]:
        events = self._listen(timeout)
        if events and all(isinstance(event, Update) for event in events):
            events += self._listen(min(timeout, _BRIEF_SECONDS))  # The end of a brief step follows at once.
        return events

    def _listen(self, timeout: float) -> list[Event]:
        poll = select.poll()
        for worker in self._busy.values():
            poll.register(worker.connection, select.POLLIN)
        ready = dict(poll.poll(1000 * timeout))
        events: list[Event] = []
        for hash, worker in list(self._busy.items()):
            # A child that it forked may keep the connection open, so silence does not show it to be alive.
            if worker.connection.fileno() in ready:
                events.append(self._hear(hash, worker, has_spoken=True))
            elif worker.process.poll() is not None:
                events.append(self._hear(hash, worker, has_spoken=worker.connection.poll()))
        return events

    def _hear(self, hash: str, worker: _Process, has_spoken: bool) -> Event:
        try:
            event = worker.connection.recv() if has_spoken else None
        except (EOFError, OSError):
            event = None
        if isinstance(event, Update):
            return event
        del self._busy[hash]
        if event is None:
            return _death(hash, worker, self._if_killed)
        if getattr(event, "discard_worker", True):
            worker.end()
        else:
            self._idle.append(worker)
        return event

    def give_notice(self, hash: str) -> None:
        self._busy[hash].process.terminate()

    def kill(self, hash: str) -> None:
        self._busy[hash].kill()

    def is_frozen(self, hash: str) -> bool:
        with contextlib.suppress(KeyError, psutil.Error):
            return psutil.Process(self._busy[hash].process.pid).status() == psutil.STATUS_STOPPED
        return False

    def close(self) -> None:
        for worker in self._idle:
            worker.connection.close()
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        for worker in self._busy.values():
            worker.end()
        for worker in self._idle:
            worker.end(patience=max(0, deadline - time.monotonic()))
        self._busy.clear()
        self._idle.clear()


def _death(hash: str, worker: _Process, if_killed: Outcome) -> Died:
    printed = worker.end(patience=_SECONDS_TO_LEAVE)
    status = worker.process.returncode
    if status == -signal.SIGKILL and oom_kills() > worker.oom_kills_before:
        return Died(hash, "The system killed its process for want of memory.", Outcome.OUT_OF_MEMORY)
    outcome = if_killed if -status in (signal.SIGKILL, signal.SIGTERM) else Outcome.FAILED
    how = f"exited with status {status}" if status >= 0 else f"was killed by {_signal_name(-status)}"
    return Died(hash, "\n".join(filter(None, [printed, f"Its process {how}."])), outcome)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in signal.Signals else f"signal {number}"
