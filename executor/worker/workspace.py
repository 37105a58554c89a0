"""An attempt's local folders: inside the store if that is on a disk, or else scratch folders to upload.

Outputs and checkpoints go to the store of the attempt's region. Logs and history go beside the records.
"""

import contextlib
import os
import shutil
import threading
from pathlib import Path

from executor.errors import StoreError, UsageError
from executor.store import fetched, space
from executor.store.cache import cache_folder
from executor.store.copies import Copier
from executor.store.files import Disk, damage, entries_in, sizes_in
from executor.store.ledger import Ledger
from executor.store.manifests import Manifest, backdate, describe, digest_files
from executor.store.records import Claim, SavedCheckpoint
from executor.worker.gang import Gang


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
        self._to_upload = {} if in_place else {self._log_key: self.log, claim.history: self.history}
        self._paths: dict[str, Path] = {}
        self._synced: dict[str, int] = {}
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

    def publish(self, key: str, durable: bool = True) -> dict[str, int]:
        """Flush or upload what every rank wrote in the folder `key`. Returns each file's size."""
        space.check_room(self.path(key))
        self._gang.gather(None)
        if self._gang.is_leader or not self._home.local(key):
            _settle_links(self.path(key))
            self._share(self.path(key))
        self._gang.gather(None)
        sizes = sizes_in(self.path(key))
        if durable or self._scratch:  # Otherwise the files were written in place, and that is all.
            self._home.publish(self.path(key), key, sizes, durable)
        return {name: size for part in self._gang.gather(sizes) for name, size in part.items()}

    def publish_output(self, durable: bool) -> Manifest:
        """Publish the output, and describe it. Only rank 0, which commits, gets the whole description."""
        key, local = self._claim.folder, self.path(self._claim.folder)
        if not (sizes := self.publish(key, durable)):
            return Manifest({})
        on_disk = sizes if self._gang.is_leader else {}  # There, every rank sees every file.
        ours = on_disk if self._home.local(key) else sizes_in(local)
        backdate(local, ours)
        parts = self._gang.gather(digest_files(local, ours))
        if not self._gang.is_leader:
            return Manifest(sizes)
        digests = {name: digest for part in parts for name, digest in part.items()}
        # Where ranks uploaded different files under one name, only the bucket knows which it kept.
        for name in {name for part in parts for name in part if part[name] != digests[name]}:
            digests[name] = self._home.sha256(f"{key}/{name}")
        self._manifest = describe(self._home, key, sizes, digests)
        return self._manifest

    def upload_partial_output(self) -> None:
        key, local = self._claim.folder, self.path(self._claim.folder)
        if not self._home.local(key):
            self._home.publish(local, key, [name for name, it in entries_in(local, False) if it.is_file()])

    def fetch_checkpoint(self, checkpoint: SavedCheckpoint) -> Path:
        """Return a local folder with the whole checkpoint, downloading it from its region if needed."""
        files, folder = self._ledger.home(checkpoint.store), checkpoint.folder
        if self.copier:
            name = f"{self._claim.name} checkpoint"
            folder = self.copier.folder(checkpoint.id, name, files, folder, checkpoint.files)
            files = self.copier.files
        if problem := damage(files, folder, checkpoint.files):
            url = files.url(folder)
            raise StoreError(f"The checkpoint {url} is damaged: {problem}. Run the command again.")
        local = files.local(folder) or self._scratch_path(checkpoint.folder)
        local.mkdir(parents=True, exist_ok=True)
        present = sizes_in(local)
        missing = [name for name, size in checkpoint.files.items() if present.get(name) != size]
        files.fetch(folder, missing, local)
        return local

    def remove_local_copy(self, checkpoint: SavedCheckpoint) -> None:
        if self._scratch:
            shutil.rmtree(self._scratch / checkpoint.folder, ignore_errors=True)

    def sync(self) -> None:
        """Upload the log and the history, if they have changed."""
        with self._syncing:
            for key, path in self._to_upload.items():
                if os.path.exists(path) and os.path.getsize(path) != self._synced.get(key):
                    data = Path(path).read_bytes()
                    self._ledger.files.write(key, data)
                    self._synced[key] = len(data)

    def close(self, committed: bool) -> None:
        if committed and self._manifest.files:  # The commit lists the files from now on.
            with contextlib.suppress(OSError):
                os.unlink(self.journal)
        if self._scratch:
            if committed and self._gang.hosts == 1:  # The next step here then need not download it.
                with contextlib.suppress(OSError):
                    fetched.adopt(
                        "outputs", self._claim.id, self._scratch / self._claim.folder, self._manifest
                    )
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
        self._scratch = self._scratch or cache_folder("scratch") / f"{self._claim.id}-{self._gang.rank}"
        return self._scratch / key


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
