"""A worker process's main loop: receive a bundle, then run jobs until the connection closes."""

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
    connection, send_lock = Connection(descriptor), threading.Lock()
    faulthandler.enable()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    def emit(event: Event) -> None:
        with send_lock, contextlib.suppress(OSError):
            connection.send_bytes(pickle.dumps(event))

    with contextlib.suppress(EOFError, ConnectionError):
        worker = Worker(connection.recv(), emit, die=lambda: os.killpg(0, signal.SIGKILL))
        pid = os.getpid()

        def on_notice(number: int, frame: object) -> None:
            if os.getpid() != pid:  # In a child that the step forked, SIGTERM must still kill.
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            worker.notice.set()

        while True:
            signal.signal(signal.SIGTERM, on_notice)
            event = worker.attempt(connection.recv())
            worker.notice.clear()
            emit(event)
