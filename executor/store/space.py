"""Detect and report a full disk."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_FULL = (errno.ENOSPC, errno.EDQUOT)
_LOW_SPACE_BYTES = 2**20
_PROBE_BYTES = 8192  # More than one block.


def is_full(error: BaseException) -> bool:
    # Libraries that write in native code pass on the text and lose the number.
    return getattr(error, "errno", None) in _FULL or any(os.strerror(code) in str(error) for code in _FULL)


def full_message(place: object = None) -> str:
    disk = f"The disk that holds {place}" if place else "The disk"
    return f"{disk} is full. Make room (`stepwell gc` shows what can go), and run the command again."


def check_room(folder: Path) -> None:
    """Raise if nothing more can be written beside `folder`.

    A write that failed there may have told nobody: Python drops the error of a file that is never closed.
    """
    # The figure is only a hint: root has a reserve, and some mounts report nothing.
    if shutil.disk_usage(folder.parent).free < _LOW_SPACE_BYTES:
        with tempfile.TemporaryFile(dir=folder.parent) as probe:
            probe.write(bytes(_PROBE_BYTES))


def has_room(folder: Path) -> bool:
    try:
        check_room(folder)
    except OSError as error:
        return not is_full(error)
    return True


@contextlib.contextmanager
def unless_full() -> Iterator[None]:
    """Ignore a full disk, for writes that are optional."""
    try:
        yield
    except OSError as error:
        if not is_full(error):
            raise
