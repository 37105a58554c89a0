"""Files under one root, on a disk or in a bucket, with create-if-absent as the only atomic operation.

A missing file is None or an empty listing. A file that cannot be reached is never taken for missing.
"""

import contextlib
import errno
import functools
import hashlib
import io
import itertools
import os
import shutil
import stat
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from executor.errors import NoAccess

_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.05, 2.0
_STALE_TRIES = 5
_SMALL_BYTES = 2**15


class Stat(NamedTuple):
    size: int
    modified: float
    changed: float  # Unlike `modified`, a move or a copy does not keep this.
    is_link: bool = False


class Version(NamedTuple):
    size: int
    stamp: str  # Metadata that every write changes.
    written: int  # Nanoseconds. Unlike the stamp, a new link or mode leaves this alone.


def local_path(url: str) -> str | None:
    """The absolute path that `url` names on this machine, or None if it is remote."""
    path = url.removeprefix("file://")
    return None if "://" in path else os.path.abspath(os.path.expanduser(path))


def seconds_until_settled(nanoseconds: int) -> float:
    """How long a file with this time could still be written to and keep it, since file times are coarse."""
    tick = _TICK_SECONDS if nanoseconds % 10**9 else _COARSE_TICK_SECONDS
    age = time.time() - nanoseconds / 1e9
    return min(tick, tick - age) if abs(age) < tick else 0


def portable(name: str) -> str:
    """A file's name as other machines know it. In an ASCII locale, Python has escaped its UTF-8 bytes."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="surrogateescape")


def native(name: str) -> str:
    """A file's name as this process must spell it."""
    if name.isascii() or sys.getfilesystemencoding() != "ascii":
        return portable(name)
    return os.fsdecode(name.encode(errors="surrogateescape"))


def sizes_in(folder: str | Path) -> dict[str, int]:
    """The size of each file below `folder`, by relative path. Links are followed."""
    return {name: entry.stat().st_size for name, entry in entries_in(folder, follow_links=True)}


def entries_in(
    folder: str | Path, follow_links: bool, lenient: bool = False
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Everything below `folder` that is not itself a folder, with its relative path.

    With `lenient`, a folder that cannot be read counts as empty.
    """
    prefixes, skipped = [""], OSError if lenient else (FileNotFoundError, NotADirectoryError)
    for prefix in prefixes:
        try:
            entries = list(os.scandir(f"{folder}/{prefix}"))
        except skipped:
            continue
        for entry in entries:
            if entry.is_dir(follow_symlinks=follow_links):
                prefixes.append(f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name, entry


def damage(files: "Files", folder: str, recorded: dict[str, int]) -> str | None:
    """What is wrong with a folder's files, judging by their sizes alone."""
    found = files.versions(folder, recorded)
    for name, size in recorded.items():
        if name not in found:
            return f"{name} is missing"
        if found[name].size != size:
            return f"{name} has {found[name].size} bytes in place of {size}"
    return None


class Files(ABC):
    root: str
    checks_uploads = False  # Whether `publish` compares checksums, so that nothing need be read back.

    def url(self, key: str) -> str:
        return f"{self.root}/{key}"

    def local(self, key: str) -> Path | None:
        """The path of `key`, if it can be used in place."""
        return None

    def each[T, R](self, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Map `request` over `items`, in parallel where that helps."""
        return list(map(request, items))

    def sharded_names(self, folder: str, hashes: Collection[str]) -> Iterable[str]:
        """The names that start with one of `hashes`, and maybe others, in `folder`/<first two digits>."""
        listings = self.each(self.names, {f"{folder}/{hash[:2]}" for hash in hashes})
        return itertools.chain.from_iterable(listings)

    def neighbouring_versions(self, wanted: Mapping[str, Collection[str]]) -> dict[str, dict[str, Version]]:
        """Like `versions`, by folder, for those of these folders that a few requests can list together."""
        return {}

    def copy_on_server(self, home: "Files", folder: str, names: Collection[str], into: str) -> bool:
        """Copy files from `home` without passing them through this machine. False if that is impossible."""
        return False

    def retention_warning(self) -> str | None:
        """What to tell the user if files are still billed after they are deleted."""
        return None

    @abstractmethod
    def read(self, key: str) -> bytes | None: ...

    @abstractmethod
    def read_range(self, key: str, start: int, end: int) -> bytes | None:
        """Those bytes of a file that it has. `start` must not lie beyond its end."""

    @abstractmethod
    def exists(self, key: str) -> bool: ...

    @abstractmethod
    def sha256(self, key: str) -> str: ...

    @abstractmethod
    def write(self, key: str, data: bytes) -> None:
        """Replace a file. Readers see the old content or the new."""

    @abstractmethod
    def write_blocks(self, key: str, blocks: Iterable[bytes]) -> None:
        """Like `write`, for a file that need not fit in memory."""

    def mark(self, key: str) -> None:
        """Create an empty marker file."""
        self.write(key, b"")

    @abstractmethod
    def create(self, key: str, data: bytes, durable: bool = False) -> bool:
        """Write a file unless it exists, and say whether it is ours. `data` must be unique to the caller."""

    @abstractmethod
    def names(self, folder: str) -> list[str]: ...

    @abstractmethod
    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each file below `folder`, by relative path."""

    @abstractmethod
    def stats(self, folder: str) -> dict[str, Stat]:
        """The size and times of each file below `folder`. No link is followed."""

    @abstractmethod
    def versions(self, folder: str, names: Collection[str]) -> dict[str, Version]:
        """The size and stamp of those of these files that exist."""

    @abstractmethod
    def unlink(self, key: str) -> None:
        """Remove one file or link, if it is there."""

    @abstractmethod
    def remove(self, key: str) -> None:
        """Remove a file or folder, if it is there."""

    @abstractmethod
    def publish(self, source: Path, folder: str, names: Iterable[str], durable: bool = True) -> None:
        """Put these files of `source` into `folder`. With `durable`, they survive a power cut."""

    @abstractmethod
    def fetch(self, folder: str, names: Iterable[str], target: Path) -> None: ...


def _read(path: str) -> bytes:
    """Read a file, with half the system calls of `open` if it is as small as a record."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if len(data := os.read(descriptor, _SMALL_BYTES)) < _SMALL_BYTES and not os.read(descriptor, 1):
            return data
        os.lseek(descriptor, 0, os.SEEK_SET)
        return io.FileIO(descriptor, closefd=False).readall()
    finally:
        os.close(descriptor)


def _revalidate(folder: str) -> bool:
    """Open a folder, which makes NFS ask its server what has changed there. Returns whether it exists."""
    for is_last_try in (False, True):
        try:
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            return True
        except FileNotFoundError:
            if is_last_try or not _revalidate(os.path.dirname(folder) or "."):
                break
        except OSError:
            break
    return False


class Disk(Files):
    """Files in a local folder. If other users may write to that, they get its access to all below it."""

    def __init__(self, root: str) -> None:
        self.root = root

    def local(self, key: str) -> Path:
        return Path(self.url(key))

    def read(self, key: str) -> bytes | None:
        return self._look_up(key, _read)

    def read_range(self, key: str, start: int, end: int) -> bytes | None:
        def read(path: str) -> bytes:
            with open(path, "rb") as file:
                file.seek(start)
                return file.read(end - start)

        return self._look_up(key, read)

    def exists(self, key: str) -> bool:
        return self._look_up(key, os.stat) is not None

    def _look_up[T](self, key: str, call: Callable[[str], T]) -> T | None:
        """Call with the path of `key`. Returns None if it is missing, and never on the word of a cache.

        NFS remembers for up to a minute that a name was missing, which would expire a lease that is being
        renewed. It also fails on a file that was replaced while it was being read.
        """
        path, is_fresh = self.url(key), False
        for _ in range(_STALE_TRIES):
            try:
                return call(path)
            except PermissionError as error:
                raise NoAccess(error, self.root) from None
            except FileNotFoundError:
                if is_fresh or not (is_fresh := _revalidate(os.path.dirname(path))):
                    return None
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
        return call(path)

    def sha256(self, key: str) -> str:
        with open(self.url(key), "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def write(self, key: str, data: bytes) -> None:
        os.replace(self._draft(key, data, durable=False), self.url(key))

    def write_blocks(self, key: str, blocks: Iterable[bytes]) -> None:
        draft = self._draft(key, b"", durable=False)
        try:
            with open(draft, "ab") as file:
                file.writelines(blocks)
        except BaseException:
            os.unlink(draft)
            raise
        os.replace(draft, self.url(key))

    def mark(self, key: str) -> None:
        os.close(self._open_new(self.url(key), os.O_RDONLY))  # Another user may have made it already.

    def make_folder(self, path: str | Path) -> None:
        """Make a folder and its parents, unless they exist."""
        try:
            os.mkdir(path)
        except FileExistsError:
            return
        except FileNotFoundError:
            self.make_folder(os.path.dirname(path))
            Path(path).mkdir(exist_ok=True)
        except PermissionError as error:
            raise NoAccess(error, self.root) from None
        if str(path).startswith(f"{self.root}/"):
            self.share(path)

    def share(self, path: str | Path) -> None:
        """In a shared store, let its other users read a new file, or write in a new folder."""
        if self.is_shared:
            root = self._root_stat
            with contextlib.suppress(OSError):  # Some mounts have fixed modes.
                mode = (it := os.stat(path)).st_mode
                wanted = 0o077 if stat.S_ISDIR(mode) else 0o055 if mode & stat.S_IXUSR else 0o044
                if missing := root.st_mode & wanted & ~mode:
                    os.chmod(path, stat.S_IMODE(mode) | missing)
                if it.st_gid != root.st_gid:
                    os.chown(path, -1, root.st_gid)

    @functools.cached_property
    def _root_stat(self) -> os.stat_result:
        return os.stat(self.root)

    @property
    def is_shared(self) -> bool:
        return bool(self._root_stat.st_mode & 0o022)

    def _open_new(self, path: str, flags: int) -> int:
        try:
            descriptor = os.open(path, flags | os.O_CREAT, 0o666)
        except FileNotFoundError:
            self.make_folder(os.path.dirname(path))
            descriptor = os.open(path, flags | os.O_CREAT, 0o666)
        except PermissionError as error:
            raise NoAccess(error, self.root) from None
        self.share(path)
        return descriptor

    def create(self, key: str, data: bytes, durable: bool = False) -> bool:
        draft = self._draft(key, data, durable)
        try:
            os.link(draft, self.url(key))
            return True
        except FileExistsError:
            return self.read(key) == data  # NFS can repeat a link that has already succeeded.
        finally:
            os.unlink(draft)

    def _draft(self, key: str, data: bytes, durable: bool) -> str:
        draft = f"{self.url(key).rpartition('/')[0]}/.draft-{os.urandom(8).hex()}"
        descriptor = self._open_new(draft, os.O_WRONLY)
        try:
            while data:
                data = data[os.write(descriptor, data) :]
            if durable:
                os.fsync(descriptor)
        except OSError as error:
            os.unlink(draft)
            raise OSError(error.errno, error.strerror, self.url(key)) from None
        finally:
            os.close(descriptor)
        return draft

    def names(self, folder: str) -> list[str]:
        try:
            return [name for name in os.listdir(self.url(folder)) if not name.startswith(".")]
        except FileNotFoundError:
            return []

    def sizes(self, folder: str) -> dict[str, int]:
        try:
            return sizes_in(self.url(folder))
        except FileNotFoundError:
            return {}

    def stats(self, folder: str) -> dict[str, Stat]:
        found, top = {}, self.url(folder)
        for name, entry in () if os.path.islink(top) else entries_in(top, follow_links=False, lenient=True):
            try:
                it = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            found[name] = Stat(it.st_size, it.st_mtime, it.st_ctime, entry.is_symlink())
        return found

    def versions(self, folder: str, names: Collection[str]) -> dict[str, Version]:
        found = {}
        for name in names:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                it = os.stat(f"{self.root}/{folder}/{name}")
                found[name] = Version(it.st_size, f"{it.st_mtime_ns}/{it.st_ctime_ns}", it.st_mtime_ns)
        return found

    def unlink(self, key: str) -> None:
        self.local(key).unlink(missing_ok=True)

    def remove(self, key: str) -> None:
        path = self.local(key)
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def publish(self, source: Path, folder: str, names: Iterable[str], durable: bool = True) -> None:
        target = self.local(folder)
        for name in names:
            if source != target:
                self.make_folder((target / name).parent)
                shutil.copyfile(source / name, target / name)
                self.share(target / name)
            if durable:
                with open(target / name, "rb") as file:
                    os.fsync(file.fileno())

    def fetch(self, folder: str, names: Iterable[str], target: Path) -> None:
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.local(folder) / name, target / name)
