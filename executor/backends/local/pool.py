"""A pool of workers, each prepared for one kind of job."""

import contextlib
import os
import pickle
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Hashable
from multiprocessing.connection import Pipe

import psutil

from executor.store.records import Outcome
from executor.worker.bundle import Bundle
from executor.worker.failures import oom_kills
from executor.worker.interpreter import python_command
from executor.worker.jobs import Died, Event, Job, Update

_SERVE = "from executor.backends.local.serve import serve; serve({})"
# Kills the worker's process group when the driver's end of a pipe closes, however the driver dies.
# It is a separate process because a worker that is frozen, or busy in native code, cannot react.
_WATCHDOG = ["/bin/sh", "-c", "trap '' TERM INT HUP; read line; kill -9 0"]
# XLA maps its working memory anew at each training step. With small pages, the faults cost 7% on a CPU.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_NO_TPUS = {"JAX_PLATFORMS": "cpu"}
_EXIT_SECONDS = 1.0
_RELEASE_SECONDS = 30
_BATCH_SECONDS = 0.005
_IDLE_KINDS = 3  # For each slot. A pipeline's steps take turns, and may each need a worker of their own.


def _kind(job: Job) -> Hashable:
    """Jobs of one kind can be run by one worker."""
    return frozenset(_variables(job).items()), _python(job), job.warm or job.imports, job.rank_info


def _variables(job: Job) -> dict[str, str]:
    if (gpus := job.place.gpus) is None:
        return job.how.variables
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus), **({} if gpus else _NO_TPUS), **job.how.variables}


def _devices(job: Job) -> frozenset[str]:
    return frozenset(job.place.gpus or ["all"] if job.how.resources.accelerator else ())


def _python(job: Job) -> str | None:
    return job.how.env.get("py_executable")


class _WorkerProcess:
    """A worker process, in its own process group together with its children."""

    def __init__(self, bundle: Bundle, job: Job) -> None:
        self.kind = _kind(job)
        self.devices = frozenset[str]()  # It may hold these until it exits.
        self.has_begun = self.has_notice = False
        self.oom_kills_before = 0
        self.connection, child_end = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - closed in `stop`.
        with child_end:
            self.process = subprocess.Popen(
                python_command(_SERVE.format(child_end.fileno()), _python(job)),
                # A fixed hash seed keeps the iteration order of sets the same after a resume.
                env={**_HUGE_PAGES, **os.environ, "PYTHONHASHSEED": "0", **_variables(job)},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[child_end.fileno()],
                process_group=0,
            )
        self._watchdog = subprocess.Popen(
            _WATCHDOG,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=self.process.pid,
        )
        self.send((bundle.without_libraries() if _python(job) else bundle, job))

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # The next poll reports a dead worker.
            self.connection.send_bytes(pickle.dumps(message))

    def kill(self) -> list[psutil.Process]:
        """Kill it and its children. Returns the children."""
        children = []
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):  # Include children that left the process group.
                children = psutil.Process(self.process.pid).children(recursive=True)
                for child in children:
                    child.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        return children

    def stop(self, timeout: float = 0) -> str:
        """Kill the process group after `timeout` seconds. Returns what it printed outside any step."""
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
        children, deadline = self.kill(), time.monotonic() + _RELEASE_SECONDS
        self.process.wait()
        while self.devices and any(map(_is_alive, children)) and time.monotonic() < deadline:
            time.sleep(0.01)  # A GPU's memory is free only once the process has gone.
        self._watchdog.communicate()
        with self._output as output:
            output.seek(0)
            return output.read()[-4000:].decode(errors="replace").strip()


class LocalBackend:
    def __init__(self, bundle: Bundle, max_idle: int, if_killed: Outcome = Outcome.FAILED) -> None:
        self.bundle, self._max_idle, self._if_killed = bundle, _IDLE_KINDS * max_idle, if_killed
        self._busy: dict[str, _WorkerProcess] = {}
        self._idle: list[_WorkerProcess] = []

    def submit(self, job: Job) -> None:
        worker = self._busy[job.claim.hash] = self._worker_for(job)
        worker.devices |= _devices(job)
        worker.has_begun = worker.has_notice = False
        worker.oom_kills_before = oom_kills()
        worker.send(job)

    def _worker_for(self, job: Job) -> _WorkerProcess:
        # A process holds its devices until it exits, so reuse that process or stop it.
        devices, kind = _devices(job), _kind(job)
        for worker in list(self._idle):
            blocks_devices = devices & worker.devices and worker.kind != kind
            if blocks_devices or worker.process.poll() is not None:
                self._stop_idle(worker)
        matching = [worker for worker in self._idle if worker.kind == kind]
        matching = [worker for worker in matching if devices or not worker.devices]
        if matching:
            chosen = max(reversed(matching), key=lambda worker: bool(worker.devices))
            self._idle.remove(chosen)
            return chosen
        spare = [worker for worker in self._idle if not worker.devices]
        if len(spare) >= self._max_idle:
            self._stop_idle(spare[0])
        return _WorkerProcess(self.bundle, job)

    def _stop_idle(self, worker: _WorkerProcess) -> None:
        self._idle.remove(worker)
        worker.stop()

    def poll(self, timeout: float) -> list[Event]:
        events = self._poll(timeout)
        if events and all(isinstance(event, Update) for event in events):
            events += self._poll(min(timeout, _BATCH_SECONDS))  # A short step's end follows at once.
        return events

    def _poll(self, timeout: float) -> list[Event]:
        poll = select.poll()
        for worker in self._busy.values():
            poll.register(worker.connection, select.POLLIN)
        ready = dict(poll.poll(1000 * timeout))
        events: list[Event] = []
        for hash, worker in list(self._busy.items()):
            # A forked child may keep a dead worker's connection open, so check the process too.
            if worker.connection.fileno() in ready:
                events.append(self._receive(hash, worker, has_message=True))
            elif worker.process.poll() is not None:
                events.append(self._receive(hash, worker, has_message=worker.connection.poll()))
        return events

    def _receive(self, hash: str, worker: _WorkerProcess, has_message: bool) -> Event:
        try:
            event = worker.connection.recv() if has_message else None
        except (EOFError, OSError):
            event = None
        if isinstance(event, Update):
            if worker.has_notice and not worker.has_begun:  # It may have gone to the previous job's fork.
                worker.process.terminate()
            worker.has_begun = True
            return event
        del self._busy[hash]
        if event is None:
            return _died_event(hash, worker, self._if_killed)
        if getattr(event, "discard_worker", True):
            worker.stop()
        else:
            self._idle.append(worker)
        return event

    def stop(self, hash: str, force: bool = False) -> None:
        worker = self._busy[hash]
        if force:
            worker.kill()
        else:
            worker.has_notice = True
            worker.process.terminate()

    def is_frozen(self, hash: str) -> bool:
        with contextlib.suppress(KeyError, psutil.Error):
            server = psutil.Process(self._busy[hash].process.pid)
            return any(each.status() == psutil.STATUS_STOPPED for each in [server, *server.children()])
        return False

    def close(self) -> None:
        for worker in self._idle:
            worker.connection.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        for worker in self._busy.values():
            worker.stop()
        for worker in self._idle:
            worker.stop(timeout=max(0, deadline - time.monotonic()))
        self._busy.clear()
        self._idle.clear()


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _died_event(hash: str, worker: _WorkerProcess, if_killed: Outcome) -> Died:
    output_tail = worker.stop(timeout=_EXIT_SECONDS)
    status = worker.process.returncode
    if status == -signal.SIGKILL and oom_kills() > worker.oom_kills_before:
        return Died(hash, "The system ran out of memory and killed its process.", Outcome.OUT_OF_MEMORY)
    outcome = if_killed if -status in (signal.SIGKILL, signal.SIGTERM) else Outcome.FAILED
    how = f"exited with status {status}" if status >= 0 else f"was killed by {_signal_name(-status)}"
    return Died(hash, "\n".join(filter(None, [output_tail, f"Its process {how}."])), outcome)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in signal.Signals else f"signal {number}"
