"""Capturing a step's stdout and stderr in its log, with secrets masked."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from stepwell_common.secrets import MASK


@contextlib.contextmanager
def capture_output(path: str, secrets: list[str]) -> Iterator[None]:
    """Send all that this process and its children print to `path`."""
    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    with _masking(log, secrets) if secrets else contextlib.nullcontext(log) as sink:
        saved = os.dup(1), os.dup(2)
        try:
            _redirect(sink, sink)
            yield
        finally:
            _redirect(*saved)
            for descriptor in (*saved, sink):
                os.close(descriptor)


def _redirect(out: int, err: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os.dup2(out, 1)
    os.dup2(err, 2)


@contextlib.contextmanager
def _masking(log: int, secrets: list[str]) -> Iterator[int]:
    """Yield a file descriptor whose data is copied to `log` with the secrets masked."""
    # A secret of several lines is masked line by line, since that is how it is read.
    patterns = [line.encode() for secret in secrets for line in secret.splitlines() if line.strip()]
    source, sink = os.pipe()

    def copy() -> None:
        with open(source, "rb") as lines, open(log, "ab", buffering=0) as target:
            for line in lines:
                for pattern in patterns:
                    line = line.replace(pattern, MASK.encode())
                with contextlib.suppress(OSError):
                    target.write(line)

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    try:
        yield sink
    finally:
        thread.join(timeout=2)  # A child that the step left running may still hold the pipe.
