"""A worker: it sets up the project once, then runs each job in a fork, until the connection closes."""

import atexit
import contextlib
import dataclasses
import faulthandler
import os
import pickle
import signal
import sys
import threading
from multiprocessing.connection import Connection

from executor.backends.local.forking import ForkServer
from executor.worker.attempt import Worker
from executor.worker.jobs import Died, Event

_EXIT_HANDLER_SECONDS = 60


def serve(descriptor: int) -> None:
    """Receive a bundle with a sample of the jobs to come, and then those jobs."""
    os.set_inheritable(descriptor, False)
    connection, send_lock = Connection(descriptor), threading.Lock()
    faulthandler.enable()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    def emit(event: Event) -> None:
        with send_lock, contextlib.suppress(OSError):
            connection.send_bytes(pickle.dumps(event))

    def on_notice(number: int, frame: object) -> None:
        if os.getpid() != pid:  # In a child that the step forked, SIGTERM must still kill.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        worker.notice.set()

    is_fork = False
    with contextlib.suppress(EOFError, ConnectionError):
        bundle, sample = connection.recv()
        if "py_executable" in sample.how.env:
            bundle = dataclasses.replace(bundle, search_path=bundle.search_path + sys.path)
        worker, server = Worker(bundle, emit, die=lambda: os.killpg(0, signal.SIGKILL)), ForkServer()
        # A gang must join up before the project's imports can start JAX, so it prepares nothing.
        is_isolated = not (sample.warm or sample.rank_info)
        is_fork = not sample.rank_info and worker.prepare(sample) and is_isolated and server.can_fork()
        if is_fork:
            server.serve()
        pid = os.getpid()
        while True:
            signal.signal(signal.SIGTERM, on_notice)
            job = connection.recv()
            worker.notice.clear()
            event = worker.attempt(job)
            if is_isolated and not (isinstance(event, Died) or event.discard_worker):
                _run_exit_handlers()
                if is_fork and not _has_children():
                    emit(event)
                    server.next()
                event = dataclasses.replace(event, discard_worker=True)
            emit(event)
    if is_fork:
        os._exit(0)


def _run_exit_handlers() -> None:
    if atexit._ncallbacks():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_EXIT_HANDLER_SECONDS)  # The result is committed, and a handler must not hold it up.
        atexit._run_exitfuncs()


def _has_children() -> bool:
    """Whether the step left a process running, which only the end of the worker is sure to stop."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        return True
    return False
