"""Detaching: letting a launch go on in the background after its command has returned.

A launch that may detach forks at the start. The child does the work, in a session of its own. The parent
stays in the terminal's foreground and stands for it: it passes on signals and the exit status, takes the
child with it if it is killed, and simply leaves when it is time to detach. So nothing is planned twice,
and the code that goes on running is the code that was hashed.
"""

import contextlib
import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

from executor.store.cache import cache_folder
from executor.store.files import Files
from stepwell_common.strict_json import strict_json
from stepwell_common.text import short_path


@dataclass
class _Parent:
    connection: Connection
    streams: list[os.stat_result]  # What standard output and error were at the start.
    detach_at_once: bool
    detach: Callable[[], None] | None = None


_parent: _Parent | None = None  # Like its standard streams, this belongs to the process.


def split(detach_at_once: bool, as_json: bool) -> None:
    """Fork into a foreground proxy and the process that does the work. Only the latter returns."""
    global _parent
    sys.stdout.flush()
    ours, theirs = Pipe()
    if child := os.fork():
        theirs.close()
        _proxy_for(child, ours, as_json)
    ours.close()
    os.setsid()
    _parent = _Parent(theirs, [os.fstat(1), os.fstat(2)], detach_at_once)
    threading.Thread(target=_listen, args=[_parent], daemon=True).start()


def is_wanted() -> bool:
    return _parent is not None and _parent.detach_at_once


def launched(name: str, files: Files, id: str, document: Callable[[], dict[str, Any]]) -> None:
    """Allow detaching from here on, now that the plan has passed every check."""
    if (parent := _parent) is None:
        return

    def detach() -> None:
        log = files.local(f"drivers/{id}.log") or cache_folder("drivers") / f"{id}.log"
        _detach(
            parent,
            log,
            _detached_message(name, files, f"as process {os.getpid()}, writing to {short_path(str(log))}"),
            document() | {"detached": {"pid": os.getpid(), "log": str(log)}},
        )

    parent.detach = detach
    if parent.detach_at_once:
        detach()


def hand_over(name: str, files: Files, where: str, document: dict[str, Any]) -> NoReturn:
    """Say where the launch goes on, and exit, once another machine has taken it over."""
    assert _parent
    _detach(
        _parent,
        Path(os.devnull),
        _detached_message(name, files, where),
        document | {"detached": {"where": where}},
    )
    os._exit(0)


def _detached_message(name: str, files: Files, where: str) -> str:
    store = f"--store {shlex.quote(short_path(files.root))}"
    return (
        f"Detached: the launch continues {where}.\n"
        f"  Follow it:  stepwell status {store}\n"
        f"              stepwell logs --follow STEP {store}\n"
        f"  Cancel it:  stepwell cancel {shlex.quote(name)} {store}"
    )


def _detach(parent: _Parent, log: Path, message: str, document: dict[str, Any]) -> None:
    """Let go of the caller's terminal or pipes, and tell the parent to exit."""
    sys.stdout.flush()
    target = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if any(os.path.samestat(os.fstat(descriptor), stream) for stream in parent.streams):
                os.dup2(target, descriptor)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    parent.streams = []
    parent.connection.send((message, document))


def _listen(parent: _Parent) -> None:
    with contextlib.suppress(EOFError, OSError):
        while parent.connection.recv() and parent.streams:
            if parent.detach:
                parent.detach()
            else:
                os.kill(os.getpid(), signal.SIGINT)
    if parent.streams:
        os.kill(os.getpid(), signal.SIGKILL)


def _proxy_for(child: int, connection: Connection, as_json: bool) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: connection.send("detach"))
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
    try:
        message, document = connection.recv()
    except (EOFError, OSError):
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(status if status >= 0 else 128 - status)
    with contextlib.suppress(OSError):
        show_cursor = "\x1b[?25h\n" if sys.stdout.isatty() else ""
        print(show_cursor + message, file=sys.stderr if as_json else sys.stdout, flush=True)
        if as_json:
            print(strict_json(document), flush=True)
    os._exit(0)
