"""Files in a bucket, or on any other fsspec file system. Transient errors are retried."""

import base64
import contextlib
import datetime
import hashlib
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from executor.errors import StoreError, UsageError, require
from executor.store import space
from executor.store.cache import cache_root
from executor.store.files import Disk, Files, Stat, Version, local_path, native, portable

_RETRY_SECONDS = 900
_SILENCE_SECONDS = 60  # On a socket. s3fs has such a limit of its own, and gcsfs has none.
_PARALLEL_REQUESTS = 16
_LARGEST_WRITE_BYTES = 2**24  # From memory.
_MIN_FOLDERS_A_PAGE = 8  # With fewer, one page after another is slower than a listing of each.
_MAX_SHARD_LISTINGS = 11  # Of the 16 that share a first digit.
# Checksums come first, since a copy to another bucket keeps them.
_STAMPS = ("md5Hash", "crc32c", "ETag", "etag", "generation", "LastModified", "mtime")
_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, NotImplementedError, TypeError, UnicodeError)
_EXTRAS = {"gs": ("gcs", "gcsfs"), "gcs": ("gcs", "gcsfs"), "s3": ("s3", "s3fs"), "s3a": ("s3", "s3fs")}
_RETAINS = "The bucket {} has {}, so each discarded checkpoint is billed {}. To turn that off: {}"


def open_files(url: str) -> Files:
    """Open a local folder or a bucket."""
    return Disk(path) if (path := local_path(url)) else Bucket(url)


def import_filesystem(url: str) -> None:
    """Import the libraries for a bucket, without connecting to it."""
    import fsspec

    fsspec.get_filesystem_class(url.partition("://")[0])


def filesystem(url: str) -> tuple[Any, str]:
    import fsspec  # A tenth of a second, which a local run need not pay.

    if (protocol := url.partition("://")[0]) in _EXTRAS:
        require(*_EXTRAS[protocol])
    try:
        # Cached listings go stale, and gcsfs then returns cut-off data without an error.
        options: dict[str, Any] = {} if protocol.startswith("http") else {"use_listings_cache": False}
        if _service(url) == "gcs":
            from aiohttp import ClientTimeout

            options["requests_timeout"] = ClientTimeout(
                sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS
            )
        return fsspec.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot open {url}: {error}") from None


class Bucket(Files):
    def __init__(self, url: str) -> None:
        if url.startswith("memory://"):
            raise UsageError(
                "Workers are other processes, so they cannot see a memory:// store. Use a folder."
            )
        self.root = url.rstrip("/")
        self._fs, self._prefix = filesystem(self.root)
        self._service = _service(self.root)
        self._is_flat = bool(self._service)  # It has keys, and no folders.
        self.checks_uploads = self._service == "gcs"

    def each[T, R](self, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            return list(pool.map(request, items))

    def read(self, key: str) -> bytes | None:
        return self._request(lambda: self._fs.cat_file(self._path(key)), if_missing=None)

    def read_range(self, key: str, start: int, end: int) -> bytes | None:
        def read() -> bytes:
            try:
                return self._fs.cat_file(self._path(key), start=start, end=end)
            except Exception as error:  # A range that starts at a file's end is an error in HTTP.
                if getattr(error, "code", None) == 416 or "not satisfiable" in str(error).lower():
                    return b""
                raise

        return self._request(read, if_missing=None)

    def exists(self, key: str) -> bool:
        # `fs.exists` answers False for some errors.
        return self.read(key) is not None

    def sha256(self, key: str) -> str:
        def read() -> str:
            with self._fs.open(self._path(key), "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

        return self._request(read)

    def write(self, key: str, data: bytes) -> None:
        self._request(lambda: self._fs.pipe_file(self._new_path(key), data))

    def write_blocks(self, key: str, blocks: Iterable[bytes]) -> None:
        start, rest = bytearray(), iter(blocks)
        for block in rest:
            start += block
            if len(start) > _LARGEST_WRITE_BYTES:
                break
        else:  # A small file needs no disk, which may be full.
            return self.write(key, bytes(start))
        with tempfile.NamedTemporaryFile(dir=cache_root()) as file:
            file.writelines(itertools.chain([start], rest))
            file.flush()
            return self._request(lambda: self._fs.put_file(file.name, self._new_path(key)))

    def create(self, key: str, data: bytes, durable: bool = False) -> bool:
        def attempt() -> bool:
            try:
                self._fs.pipe_file(self._new_path(key), data, mode="create")
                return True
            except Exception:
                # The create may have landed and lost its reply, so only the content tells who won.
                if (found := self.read(key)) is None:
                    raise
                return found == data

        return self._request(attempt)

    def names(self, folder: str) -> list[str]:
        paths = self._request(lambda: self._fs.ls(self._path(folder), detail=False), if_missing=[])
        return [name for path in paths if (name := path.removeprefix(self._path(folder)).strip("/"))]

    def sharded_names(self, folder: str, hashes: Collection[str]) -> Iterable[str]:
        def find(prefix: str) -> list[str]:
            return self._request(lambda: self._fs.find(self._path(folder), prefix=prefix), if_missing=[])

        if not self._is_flat:
            return super().sharded_names(folder, hashes)
        return [path.rpartition("/")[2] for paths in self.each(find, _prefixes(hashes)) for path in paths]

    def sizes(self, folder: str) -> dict[str, int]:
        return {name: info["size"] for name, info in self._find(folder).items()}

    def stats(self, folder: str) -> dict[str, Stat]:
        return {name: _stat(info) for name, info in self._find(folder).items()}

    def versions(self, folder: str, names: Collection[str]) -> dict[str, Version]:
        found = self._find(folder) if names else {}
        return {name: _version(found[name]) for name in names if name in found}

    def neighbouring_versions(self, wanted: Mapping[str, Collection[str]]) -> dict[str, dict[str, Version]]:
        listed: dict[str, dict[str, Version]] = {}
        left = sorted(wanted, key=lambda folder: self._path(f"{folder}/")) if self._is_flat else []
        while len(left) >= _MIN_FOLDERS_A_PAGE:
            paths = [self._path(f"{folder}/") for folder in left]
            prefix = os.path.commonprefix(paths)  # noqa: RUF071
            page, is_last = self._request(partial(self._page, prefix, paths[0][:-1]))
            end = max(page, default="")
            count = len(left) if is_last else sum(path < end and not end.startswith(path) for path in paths)
            for folder in left[:count]:
                infos = {name: page.get(self._path(f"{folder}/{name}")) for name in wanted[folder]}
                listed[folder] = {name: _version(info) for name, info in infos.items() if info}
            left = left[count:] if count >= _MIN_FOLDERS_A_PAGE else []
        return listed

    def _page(self, prefix: str, start: str) -> tuple[dict[str, dict[str, Any]], bool]:
        """One page of the listing of `prefix`, from `start`, and whether it is the last. fsspec lists all."""
        (name, _, prefix), start = prefix.partition("/"), start.partition("/")[2]
        if self._service == "gcs":
            page = self._fs.call("GET", "b/{}/o", name, prefix=prefix, startOffset=start, json_out=True)
            infos = {
                it["name"]: it
                | {"size": int(it["size"]), "mtime": datetime.datetime.fromisoformat(it["updated"])}
                for it in page.get("items", ())
            }
        else:
            payer = self._fs.req_kw
            page = self._fs.call_s3("list_objects_v2", Bucket=name, Prefix=prefix, StartAfter=start, **payer)
            infos = {it["Key"]: it | {"size": it["Size"]} for it in page.get("Contents", ())}
        is_last = not (page.get("nextPageToken") or page.get("IsTruncated"))
        return {f"{name}/{key}": info for key, info in infos.items()}, is_last

    def unlink(self, key: str) -> None:
        self._request(lambda: self._fs.rm_file(self._path(key)), if_missing=None)

    def remove(self, key: str) -> None:
        def remove_file(path: str) -> None:
            self._request(lambda: self._fs.rm_file(path), if_missing=None)

        # File by file, because `fs.rm` would read its argument as a glob.
        self.each(remove_file, self._request(lambda: self._fs.find(self._path(key)), if_missing=[]))

    def publish(self, source: Path, folder: str, names: Iterable[str], durable: bool = True) -> None:
        def upload(name: str) -> None:
            self._fs.put_file(str(source / name), path := self._new_path(f"{folder}/{name}"))
            if self.checks_uploads and self._fs.info(path)["crc32c"] != _crc32c(source / name):
                raise OSError(f"{path} was damaged on its way")

        self.each(lambda name: self._request(lambda: upload(name)), names)

    def copy_on_server(self, home: Files, folder: str, names: Collection[str], into: str) -> bool:
        if not (self._service and isinstance(home, Bucket) and home._service == self._service):
            return False

        def copy(name: str) -> None:
            paths = home._path(f"{folder}/{name}"), self._path(f"{into}/{name}")
            self._fs.cp_file(*paths)
            if len({(info["size"], info.get("crc32c")) for info in map(self._fs.info, paths)}) > 1:
                raise OSError(f"{paths[1]} differs from what was copied")

        self.each(lambda name: self._request(lambda: copy(name)), names)
        return True

    def retention_warning(self) -> str | None:
        name = self._prefix.partition("/")[0]
        with contextlib.suppress(Exception):  # Using a bucket takes no permission to read its settings.
            if self._service == "gcs":
                found = self._fs.call("GET", "b/{}", name, json_out=True)
                update = f"gcloud storage buckets update gs://{name}"
                if days := int(found.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)) / 86400:
                    return _RETAINS.format(
                        name, "soft delete", f"for {days:g} days", f"{update} --clear-soft-delete"
                    )
                if found.get("versioning", {}).get("enabled"):
                    return _RETAINS.format(
                        name, "versioning", "while it is kept", f"{update} --no-versioning"
                    )
            elif (
                self._service
                and self._fs.call_s3("get_bucket_versioning", Bucket=name)["Status"] == "Enabled"
            ):
                update = f"aws s3api put-bucket-versioning --bucket {name} --versioning-configuration"
                return _RETAINS.format(name, "versioning", "while it is kept", f"{update} Status=Suspended")
        return None

    def fetch(self, folder: str, names: Iterable[str], target: Path) -> None:
        def download(name: str) -> None:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            self._request(lambda: self._fs.get_file(self._path(f"{folder}/{name}"), str(target / name)))

        self.each(download, names)

    def _find(self, folder: str) -> dict[str, dict[str, Any]]:
        found = self._request(lambda: self._fs.find(self._path(folder), detail=True), if_missing={})
        return {native(path.removeprefix(f"{self._path(folder)}/")): info for path, info in found.items()}

    def _path(self, key: str) -> str:
        return f"{self._prefix}/{portable(key)}"

    def _new_path(self, key: str) -> str:
        """The path of `key`, with its folder made on file systems that have folders."""
        if not self._is_flat:
            self._fs.makedirs(self._path(key).rpartition("/")[0], exist_ok=True)
        return self._path(key)

    def _request(self, call: Callable[[], Any], if_missing: Any = ...) -> Any:
        """Make a request, retrying transient errors with backoff."""
        deadline, pause = None, 0.25
        while True:
            try:
                return call()
            except StoreError:
                raise
            except Exception as error:
                if isinstance(error, FileNotFoundError) and if_missing is not ...:
                    return if_missing
                if space.is_full(error):
                    raise
                problem = f"Cannot use the store {self.root}: {type(error).__name__}: {error}."
                deadline = deadline or time.monotonic() + _RETRY_SECONDS  # A long transfer is retried too.
                if _is_permanent(error) or time.monotonic() > deadline:
                    raise StoreError(f"{problem} {_advice(error)}") from error
                if pause == 2:
                    print(f"{problem} Waiting for it.", file=sys.stderr)
            time.sleep(pause)
            pause = min(2 * pause, 16)


def _service(url: str) -> str | None:
    """Which of "gcs" and "s3" holds `url`, if either does."""
    return _EXTRAS.get(url.partition("://")[0], [None])[0]


def _crc32c(path: Path) -> str:
    """A file's checksum, as GCS reports it."""
    import google_crc32c  # It comes with gcsfs.

    checksum = google_crc32c.Checksum()
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            checksum.update(chunk)
    return base64.b64encode(checksum.digest()).decode()


def _prefixes(hashes: Iterable[str]) -> Iterator[str]:
    """The key prefixes to list: wide for many hashes, and narrow for few, so store size does not matter."""
    for digit, group in itertools.groupby(sorted(hashes), lambda hash: hash[0]):
        shards = [list(shard) for _, shard in itertools.groupby(group, lambda hash: hash[1])]
        if len(shards) > _MAX_SHARD_LISTINGS:
            yield digit
        else:
            yield from (f"{shard[0][:2]}/{shard[0] if len(shard) == 1 else ''}" for shard in shards)


def _modified(info: dict[str, Any]) -> float:
    written = info.get("mtime") or info.get("LastModified") or 0
    return written.timestamp() if isinstance(written, datetime.datetime) else written


def _stat(info: dict[str, Any]) -> Stat:
    seconds = _modified(info) or time.time()
    return Stat(info["size"], seconds, seconds, bool(info.get("islink")))


def _version(info: dict[str, Any]) -> Version:
    stamp = next((str(info[key]) for key in _STAMPS if info.get(key)), "")
    return Version(info["size"], stamp, int(_modified(info) * 1e9))


def _is_permanent(error: Exception) -> bool:
    refused = getattr(error, "code", None) in (400, 401, 403) or "Credentials" in type(error).__name__
    # gcsfs gives these no code. GCS answers 403 to some floods of requests too, and those pass.
    text = str(error).lower()
    refused |= text.startswith(("forbidden", "bad request", "bucket is requester pays"))
    return (refused and "rate limit" not in text) or isinstance(error, _PERMANENT_ERRORS)


def _advice(error: Exception) -> str:
    if "requester pays" in str(error).lower():
        return """Set FSSPEC_GCS='{"requester_pays": "YOUR_PROJECT"}' here and on every node."""
    if str(error).startswith("Forbidden"):
        return "Give this machine's account the role roles/storage.objectAdmin on the bucket."
    return "Check its name, your credentials and the network."
