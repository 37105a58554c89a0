"""A worker process: it reads a bundle and then jobs from its connection, until that closes."""

import contextlib
import faulthandler
import os
import pickle
import signal
import sys
import threading
from multiprocessing.connection import Connection

from executor.worker.attempt import Worker
from executor.worker.jobs import Event


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    connection, sending = Connection(descriptor), threading.Lock()
    faulthandler.enable()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    def emit(event: Event) -> None:
        with sending, contextlib.suppress(OSError):
            connection.send_bytes(pickle.dumps(event))

    with contextlib.suppress(EOFError, ConnectionError):
        worker = Worker(connection.recv(), emit, abandon=lambda: os.killpg(0, signal.SIGKILL))
        pid = os.getpid()

        def on_notice(number: int, frame: object) -> None:
            if os.getpid() != pid:  # A child that the step forked, which must die of it as usual.
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            worker.notice.set()

        while True:
            signal.signal(signal.SIGTERM, on_notice)
            event = worker.attempt(connection.recv())
            worker.notice.clear()
            emit(event)
