"""An attempt's local folders: inside the store if that is on a disk, or else scratch folders to upload.

Outputs and checkpoints go to the store of the attempt's region. Logs and history go beside the records.
"""

import contextlib
import os
import shutil
import threading
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from executor.errors import StoreError, UsageError
from executor.store import cache, checkpoints, fetched, space
from executor.store.appended import Appender
from executor.store.copies import Copier
from executor.store.files import Disk, Files, damage, entries_in, sizes_in
from executor.store.ledger import Ledger
from executor.store.manifests import Manifest, backdate, describe, digest_files
from executor.store.records import Claim, SavedCheckpoint
from executor.worker.gang import Gang
from stepwell_common.text import size

if TYPE_CHECKING:
    from executor.worker.background import BackgroundFiles

_LARGE_SHARE = 0.05  # Of the disk. A larger checkpoint is removed from it once it is uploaded.


class Workspace:
    def __init__(self, ledger: Ledger, claim: Claim, gang: Gang | None = None) -> None:
        self._ledger, self._claim, self._gang = ledger, claim, gang or Gang(None)
        self._home = ledger.home(claim.store)
        self.copier = Copier(claim.store, claim.lease_seconds) if claim.store else None
        self._scratch: Path | None = None  # Created on first use, and only for a store in a bucket.
        self._log_key = claim.log_of(self._gang.rank)
        in_place = ledger.files.local(claim.work)
        work = in_place or self._scratch_path(claim.work)
        self._make_folder(work)
        self.journal = f"{work}/{os.path.basename(claim.journal)}"
        if (disk := self._disk(work)) and disk.is_shared:  # Or they would get this user's umask.
            for key in (self._log_key, claim.history, claim.journal):
                disk.mark(key)
        self._manifest = Manifest({})
        self.log, self.history = (f"{work}/{os.path.basename(key)}" for key in (self._log_key, claim.history))
        growing = {} if in_place else {self._log_key: self.log, claim.history: self.history}
        self._appenders = [Appender(ledger.files, key, path) for key, path in growing.items()]
        self._paths: dict[str, Path] = {}
        self._background: dict[str, BackgroundFiles] = {}
        self._copied = Manifest({})  # The output's files that the bucket has copied from checkpoints.
        self._verified: set[tuple[str, str]] = set()
        self._homes: dict[str, tuple[Files, str]] = {}
        self._syncing = threading.Lock()

    def path(self, key: str) -> Path:
        if key not in self._paths:
            self._paths[key] = self._home.local(key) or self._scratch_path(key)
        return self._paths[key]

    def fresh_folder(self, key: str) -> Path:
        """Create an empty folder. On a disk, all ranks share it."""
        folder = self.path(key)
        if self._gang.is_leader and folder.exists():
            shutil.rmtree(folder)
        self._gang.gather(None)
        self._make_folder(folder)
        return folder

    def reserve(self, requested: int, estimate: Mapping[str, Any]) -> None:
        """Make room for the step, and fail now, not hours in, if its disk is too small."""
        folder = self.path(self._claim.folder)
        expected = estimate.get("disk", 0) if self._scratch else 0
        if not (needed := max(requested, expected)):
            return
        if self._scratch:
            cache.make_room(needed)
        needed, disk = requested if estimate.get("rough") else needed, shutil.disk_usage(folder)
        # Inputs that are here already count as room. Some mounts report no size at all.
        if (
            disk.total
            and disk.free < needed
            and (not self._scratch or disk.free + cache.fetched_bytes() < needed)
        ):
            fix = "Set XDG_CACHE_HOME there to a folder on a larger disk" if self._scratch else "Make room"
            raise UsageError(
                f"This step needs {size(needed)} of disk, and the one that holds {folder} has "
                f"{size(disk.free)} free. {fix}, and run the command again."
            )

    def background(self, key: str) -> "BackgroundFiles":
        from executor.worker.background import BackgroundFiles  # Its imports would slow every worker's start.

        if key not in self._background:
            self._background[key] = BackgroundFiles(self._home, key, self.path(key))
        return self._background[key]

    def is_uploaded(self, key: str) -> bool:
        return key not in self._background or self._background[key].is_done

    @property
    def last_upload(self) -> float:
        return max((files.last_finished for files in list(self._background.values())), default=0)

    def await_background(self, key: str) -> Manifest:
        """Wait for the files that every rank is writing in the background in the folder `key`."""
        own = Manifest({})
        if files := self._background.get(key):
            own = files.manifest()
            files.close(wait=True)
        return self._joined(key, own)

    def discard(self, key: str) -> None:
        if files := self._background.pop(key, None):
            files.close(wait=True)
        shutil.rmtree(self.path(key), ignore_errors=True)

    def publish(self, key: str, durable: bool = True) -> Manifest:
        """Flush or upload what every rank wrote in the folder `key`, apart from its background files."""
        local, is_in_place = self.path(key), bool(self._home.local(key))
        space.check_room(local)
        own = self._background[key].names if key in self._background else set()
        later = set[str]().union(*self._gang.gather(own))
        is_ours = self._gang.is_leader or not is_in_place  # On a disk, every rank sees every file.
        if is_ours:
            _settle_links(local)
            self._share(local)
        self._gang.gather(None)
        sizes = {name: it.stat().st_size for name, it in entries_in(local, True) if name not in later}
        if durable or self._scratch:  # Otherwise the files were written in place, and that is all.
            self._home.publish(local, key, sizes, durable)
        if not is_ours:
            sizes = {}
        backdate(local, sizes)
        return self._joined(key, Manifest(sizes, digest_files(local, sizes)))

    def publish_output(self, durable: bool) -> Manifest:
        """Publish the output, and describe it. Only rank 0, which commits, gets the whole description."""
        key = self._claim.folder
        parts = [self.await_background(key), self._copied, self.publish(key, durable)]
        sizes = {name: size for part in parts for name, size in part.files.items()}
        if not (sizes and self._gang.is_leader):
            return Manifest(sizes)
        digests = {name: digest for part in parts for name, digest in part.digests.items()}
        self._manifest = describe(self._home, key, sizes, digests)
        return self._manifest

    def _joined(self, key: str, own: Manifest) -> Manifest:
        parts = self._gang.gather(own)
        sizes = {name: size for part in parts for name, size in part.files.items()}
        digests = {name: digest for part in parts for name, digest in part.digests.items()}
        # Where ranks uploaded different files under one name, only the bucket knows which it kept.
        for name in {name for part in parts for name in part.digests if part.digests[name] != digests[name]}:
            digests[name] = self._home.sha256(f"{key}/{name}")
        return Manifest(sizes, digests)

    def upload_partial_output(self) -> None:
        key, local = self._claim.folder, self.path(self._claim.folder)
        if not self._home.local(key):
            self._home.publish(local, key, [name for name, it in entries_in(local, False) if it.is_file()])

    def fetch_checkpoint(self, checkpoint: SavedCheckpoint, names: Collection[str] | None = None) -> Path:
        """Return a local folder with these files of a checkpoint, or all, checked by their digests."""
        files, folder = self._nearest(checkpoint)
        local = files.local(folder) or self._scratch_path(checkpoint.folder)
        local.mkdir(parents=True, exist_ok=True)
        wanted = checkpoint.files if names is None else {name: checkpoint.files[name] for name in names}
        present = sizes_in(local)
        if missing := [name for name in wanted if present.get(name) != wanted[name]]:
            cache.make_room(sum(wanted[name] for name in missing))
            self._verified -= {(folder, name) for name in missing}
            files.fetch(folder, missing, local)
        unsure = {
            n: wanted[n] for n in wanted if n in checkpoint.digests and (folder, n) not in self._verified
        }
        for name, found in digest_files(local, unsure).items():
            if found != checkpoint.digests[name] and not files.local(folder):
                files.fetch(folder, [name], local)  # It may only have been damaged on its way.
                found = digest_files(local, {name: wanted[name]})[name]
            if found != checkpoint.digests[name]:
                checkpoints.mark_damaged(
                    self._ledger, checkpoint, problem := f"{name} is not as it was saved"
                )
                raise _damaged(files.url(folder), problem)
            self._verified.add((folder, name))
        return local

    @contextlib.contextmanager
    def borrow(self, checkpoint: SavedCheckpoint, names: Collection[str]) -> Iterator[Path]:
        """Fetch some files of a checkpoint, and remove them afterwards unless they were here before."""
        if unknown := sorted(set(names) - checkpoint.files.keys()):
            raise UsageError(f"The checkpoint has no file {unknown[0]}. Its `names` lists those that it has.")
        files, folder = self._nearest(checkpoint)
        paths = (
            [] if files.local(folder) else [self._scratch_path(checkpoint.folder) / name for name in names]
        )
        borrowed = [path for path in paths if not path.exists()]
        try:
            yield self.fetch_checkpoint(checkpoint, names)
        finally:
            for path in borrowed:
                path.unlink(missing_ok=True)

    def _nearest(self, checkpoint: SavedCheckpoint) -> tuple[Files, str]:
        """Where a checkpoint is in this region, once it has been copied there if need be."""
        if checkpoint.id not in self._homes:
            files, folder = self._ledger.home(checkpoint.store), checkpoint.folder
            if self.copier:
                name, sizes = f"{self._claim.name} checkpoint", checkpoint.files
                folder = self.copier.folder(checkpoint.id, name, files, folder, sizes)
                files = self.copier.files
            if problem := damage(files, folder, checkpoint.files):
                raise _damaged(files.url(folder), problem)
            self._homes[checkpoint.id] = files, folder
        return self._homes[checkpoint.id]

    def copy_to_output(self, checkpoint: SavedCheckpoint, folder: str) -> None:
        """Put a checkpoint's files in a folder of the output. In a bucket, they bypass this machine."""
        home, into = self._ledger.home(checkpoint.store), f"{self._claim.folder}/{folder}"
        if checkpoint.digests and self._home.copy_on_server(home, checkpoint.folder, checkpoint.files, into):
            self._copied.files.update({f"{folder}/{name}": it for name, it in checkpoint.files.items()})
            self._copied.digests.update({f"{folder}/{name}": it for name, it in checkpoint.digests.items()})
        else:
            shutil.copytree(self.fetch_checkpoint(checkpoint), self.path(self._claim.folder) / folder)

    def remove_local_copy(self, checkpoint: SavedCheckpoint, only_if_large: bool) -> None:
        if self._scratch and (local := self._scratch / checkpoint.folder).exists():
            is_large = sum(sizes_in(local).values()) > _LARGE_SHARE * shutil.disk_usage(local).total
            if is_large or not only_if_large:
                shutil.rmtree(local, ignore_errors=True)

    def sync(self) -> None:
        """Upload what is new in the log and the history."""
        with self._syncing:
            for appender in self._appenders:
                appender.sync()

    def upload_logs(self) -> None:
        """Upload the log and the history whole, once the attempt has stopped writing to them."""
        with self._syncing:
            for appender in self._appenders:
                appender.finish()

    def close(self, committed: bool) -> None:
        for files in self._background.values():
            files.close(wait=False)
        if committed and self._manifest.files:  # The commit lists the files from now on.
            with contextlib.suppress(OSError):
                os.unlink(self.journal)
        if self._scratch:
            key = self._claim.folder
            is_whole = self._gang.hosts == 1 and key not in self._background and not self._copied.files
            if committed and is_whole:  # The next step here then need not download it.
                with contextlib.suppress(OSError):
                    fetched.adopt("outputs", self._claim.id, self._scratch / key, self._manifest)
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _disk(self, path: Path) -> Disk | None:
        """The store on a disk that `path` is in, if it is not scratch."""
        disks = (files for files in (self._home, self._ledger.files) if isinstance(files, Disk))
        return next((disk for disk in disks if str(path).startswith(f"{disk.root}/")), None)

    def _make_folder(self, path: Path) -> None:
        disk.make_folder(path) if (disk := self._disk(path)) else path.mkdir(parents=True, exist_ok=True)

    def _share(self, folder: Path) -> None:
        """Libraries often write files that only their owner can read."""
        if (disk := self._disk(folder)) and disk.is_shared:
            for parent, folders, files in folder.walk():
                for name in folders + files:
                    disk.share(parent / name)

    def _scratch_path(self, key: str) -> Path:
        if not self._scratch:
            self._scratch = cache.cache_folder("scratch") / f"{self._claim.id}-{self._gang.rank}"
            cache.use(self._scratch)
        return self._scratch / key


def _damaged(url: str, problem: str) -> StoreError:
    return StoreError(f"The checkpoint {url} is damaged: {problem}. Run the command again.")


def _settle_links(folder: Path) -> None:
    """Replace each link out of `folder` with a copy, since what it points to could change or go.

    The others become relative, so that the folder can move.
    """
    for link in [Path(entry) for _, entry in entries_in(folder, follow_links=False) if entry.is_symlink()]:
        target, parent = Path(os.path.realpath(link)), link.parent.resolve()
        if not target.exists():
            raise UsageError(f"{link} is a link to {target}, which does not exist. Remove it.")
        if parent.is_relative_to(target):
            raise UsageError(f"{link} is a link to {target}, a folder that holds it. Remove it.")
        link.unlink()
        if target.is_relative_to(folder.resolve()):
            link.symlink_to(os.path.relpath(target, parent))
        else:
            shutil.copytree(target, link) if target.is_dir() else shutil.copy(target, link)
