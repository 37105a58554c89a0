"""Capturing a step's stdout and stderr in its log, with secrets masked.

A step prints to a pipe, so no secret touches the disk. At the other end is a process that is neither a child
of the worker nor in its group: whatever kills the worker, its last words still reach the log.
"""

import contextlib
import fcntl
import json
import os
import select
import selectors
import signal
import socket
import sys
import time
from collections.abc import Collection, Iterator
from typing import Any

from stepwell_common import secrets
from stepwell_common.secret_patterns import UNFINISHED_KEY

_CHUNK_BYTES = 2**20  # The most that a pipe holds, and the most that is held back for want of a line's end.
_FLUSH_SECONDS = 10
_DEAD_WORKER_SECONDS = 2


class LogWriter:
    """Starts the process that writes logs. Forks of this process share it, and it ends after the last."""

    def __init__(self) -> None:
        secrets.remember_environment()
        self._requests, theirs = socket.socketpair()
        with theirs:
            if child := os.fork():
                os.waitpid(child, 0)
                return
            try:
                os.setsid()
                if not os.fork():
                    _serve(theirs)
            finally:
                os._exit(0)

    @contextlib.contextmanager
    def capture(self, path: str, masked: Collection[str]) -> Iterator[None]:
        """Send all that this process and its children print to `path`. It is all there afterwards."""
        log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        with contextlib.suppress(OSError):  # For `wait_for_log`. Not every file system has locks.
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        source, sink = os.pipe()
        control, theirs = socket.socketpair()
        saved = os.dup(1), os.dup(2)
        try:
            socket.send_fds(self._requests, [b"\0"], [source, log, theirs.fileno()])
            theirs.close()
            os.close(log)
            control.sendall(json.dumps(list(masked)).encode() + b"\n")
            _redirect(sink, sink)
            with _reporting_new_secrets(control):
                yield
        finally:
            _redirect(*saved)
            has_printed = _is_readable(source) or _is_readable(control.fileno())  # In this order.
            for descriptor in (*saved, source, sink):
                os.close(descriptor)
            with control, contextlib.suppress(OSError):
                control.shutdown(socket.SHUT_WR)
                control.settimeout(_FLUSH_SECONDS)
                while has_printed and control.recv(1):
                    pass


@contextlib.contextmanager
def _reporting_new_secrets(control: socket.socket) -> Iterator[None]:
    """Have a secret masked from the moment that the step puts it in the environment, as dotenv does."""
    original = os.putenv

    def putenv(name: Any, value: Any, /) -> None:
        original(name, value)
        if found := list(secrets.find({os.fsdecode(name): os.fsdecode(value)})):
            secrets.remember_values(found)
            with contextlib.suppress(OSError):
                control.sendall(json.dumps(found).encode() + b"\n")

    os.putenv = putenv
    try:
        yield
    finally:
        os.putenv = original


def wait_for_log(path: str) -> None:
    """Wait until all that a dead worker printed is in its log."""
    deadline = time.monotonic() + _DEAD_WORKER_SECONDS
    with contextlib.suppress(OSError), open(path, "rb") as log:
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return
            time.sleep(0.005)


def _is_readable(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))


def _redirect(out: int, err: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os.dup2(out, 1)
    os.dup2(err, 2)


def _serve(requests: socket.socket) -> None:
    """Write logs until no worker is left to ask for one, and nothing can print to one."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # A scheduler warns every process of a job.
        signal.signal(number, signal.SIG_IGN)
    # Whoever waits for the end of the worker's pipes and sockets must not wait for this process.
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {requests.fileno()}:
        with contextlib.suppress(OSError):
            os.close(descriptor)
    selector = selectors.DefaultSelector()

    def accept() -> None:
        if descriptors := socket.recv_fds(requests, 1, 3)[1]:
            _Log(selector, *descriptors)
        else:
            selector.unregister(requests)

    selector.register(requests, selectors.EVENT_READ, accept)
    while selector.get_map():
        for key, _ in selector.select():
            if selector.get_map().get(key.fd) is key:
                key.data()


class _Log:
    """Copies one attempt's pipe to its log.

    On `control`, the worker lists secrets as it learns them, and hangs up when the attempt ends or dies. We
    send a byte before we first read the pipe, so that a silent step need not wait, and hang up once the log
    is whole.
    The pipe may stay open for longer, in a child that the step left running.
    """

    def __init__(self, selector: selectors.BaseSelector, source: int, log: int, control: int) -> None:
        self._selector, self._source, self._log, self._control = selector, source, log, control
        self._held = b""
        self._is_open, self._has_read = True, False
        self._masked, self._listed, self._has_hung_up = secrets.known_values(), b"", False
        os.set_blocking(source, False)
        os.set_blocking(control, False)
        selector.register(source, selectors.EVENT_READ, self._copy)
        selector.register(control, selectors.EVENT_READ, self._on_control)

    def _read_secrets(self) -> None:
        while not self._has_hung_up:
            try:
                data = os.read(self._control, _CHUNK_BYTES)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            *lines, self._listed = (self._listed + data).split(b"\n")
            self._masked, self._has_hung_up = self._masked.union(*map(json.loads, lines)), not data

    def _copy(self) -> None:
        if not self._has_read:
            self._has_read = True
            with contextlib.suppress(OSError):
                os.write(self._control, b"\0")
        try:
            data = os.read(self._source, _CHUNK_BYTES)
        except BlockingIOError:
            return
        self._held += data
        if data:
            self._write(_safe_length(self._held))
            return
        self._write(len(self._held))
        self._is_open = False
        self._selector.unregister(self._source)
        os.close(self._source)
        os.close(self._log)

    def _on_control(self) -> None:
        self._read_secrets()
        if not self._has_hung_up:
            return
        if self._is_open:
            self._copy()
        if self._is_open:
            self._write(len(self._held))
            with contextlib.suppress(OSError):
                fcntl.flock(self._log, fcntl.LOCK_UN)
        self._selector.unregister(self._control)
        os.close(self._control)

    def _write(self, length: int) -> None:
        if length:
            self._read_secrets()  # Each was sent before any text that holds it.
            text, self._held = self._held[:length].decode(errors="surrogateescape"), self._held[length:]
            with contextlib.suppress(OSError):
                os.write(self._log, secrets.mask_text(text, self._masked).encode(errors="surrogateescape"))


def _safe_length(data: bytes) -> int:
    """How much can be written without cutting a secret in two: whole lines, and no part of a private key."""
    if len(data) > _CHUNK_BYTES:
        return max(map(data.rfind, b"\r\n ")) + 1 or len(data)
    key = UNFINISHED_KEY.search(data)
    return max(data.rfind(end, 0, key.start() if key else None) for end in b"\r\n") + 1
