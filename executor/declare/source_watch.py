"""Notice that a source has changed while a step ran, even if it has changed back."""

import os
import time
from typing import NamedTuple

from executor.declare.source_files import list_files
from executor.store.files import local_path, seconds_until_settled


class _State(NamedTuple):
    written: object
    changed: int = 0  # The ctime, which nothing can set back.
    harmless: object = None  # What else moves the ctime. If this differs, the ctime proves nothing.


class SourceWatch:
    def __init__(self, url: str) -> None:
        self._url = url
        self._before = _states(url)
        if wait := max(seconds_until_settled(each.changed) for each in self._before.values()):
            time.sleep(wait)

    def change(self) -> str | None:
        """The path or URL of something that has been written to since the watch began."""
        now = _states(self._url)
        for path in sorted(now.keys() | self._before.keys(), reverse=True):  # Files before their folders.
            old, new = self._before.get(path), now.get(path)
            if not (old and new) or old.written != new.written:
                return path
            if old.changed != new.changed and old.harmless == new.harmless:
                return path
        return None


def _states(url: str) -> dict[str, _State]:
    files = list_files(url)
    if not local_path(url):  # The servers behind one web address need not agree on a file's marker.
        return {file.url: _State(url.startswith("http") or file.marker) for file in files.values()}
    found = {file.url: _file_state(os.stat(file.url)) for file in files.values()}
    if os.path.isdir(url):
        found |= {folder: _folder_state(folder) for folder in {f"{url}/", *map(os.path.dirname, found)}}
    if os.path.islink(url):
        found[url] = _file_state(os.lstat(url))
    return found


def _file_state(it: os.stat_result) -> _State:
    return _State(
        (it.st_size, it.st_mtime_ns), it.st_ctime_ns, (it.st_nlink, it.st_mode, it.st_uid, it.st_gid)
    )


def _folder_state(folder: str) -> _State:
    """It shows a file that came and went. A mounted bucket makes up a folder's times anew with its inode."""
    it = os.stat(folder)
    return _State(
        None, it.st_ctime_ns, (it.st_ino, it.st_mode, it.st_uid, it.st_gid, set(os.listdir(folder)))
    )
