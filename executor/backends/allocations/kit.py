"""The kit: the folder from which an agent starts, and the key that opens its config and its messages.

Configs and jobs hold secrets, and are pickles, so no file has them unencrypted or unsigned. The key is only
ever in an allocation's environment.
"""

import os
import pickle
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from cryptography.fernet import Fernet

from executor.backends.remote.messages import AgentConfig
from executor.backends.remote.package import Package
from executor.config.settings import Settings
from executor.store.files import Disk
from executor.store.records import new_id

KEY_VARIABLE = "STEPWELL_AGENT_KEY"
# The variables with which each kind of bucket is reached.
_STORE_VARIABLES = {
    ("s3://", "s3a://"): ("AWS_", "FSSPEC_S3"),
    ("gs://", "gcs://"): ("GCSFS_", "FSSPEC_GCS", "FSSPEC_GS", "STORAGE_EMULATOR_HOST"),
    ("az://", "abfs://"): ("AZURE_STORAGE_", "FSSPEC_ABFS"),
}


@dataclass(frozen=True)
class Kit:
    folder: Path  # Its parent is for the provider's own files.
    config: AgentConfig = field(repr=False)
    key: str = field(repr=False)

    @classmethod
    def make(cls, staging: Path, package: Package, config: AgentConfig) -> Self:
        kit = cls(staging / f"launch-{new_id()}" / "kit", config, Fernet.generate_key().decode())
        Disk(str(staging.parent)).make_folder(staging)  # In a shared store, other users make kits there too.
        kit.folder.parent.mkdir(0o700)
        kit.folder.mkdir()
        shutil.copyfile(Path(__file__).with_name("start.py"), kit.folder / "start.py")
        (kit.folder / "package.zip").write_bytes(package.data)
        sealed = Fernet(kit.key).encrypt(pickle.dumps((config, _credentials(config.settings))))
        (kit.folder / "config").write_bytes(sealed)
        return kit

    @classmethod
    def open(cls, folder: Path) -> Self:
        """In an agent: take the key out of the environment, and put the stores' credentials there."""
        key = os.environ.pop(KEY_VARIABLE)
        config, credentials = pickle.loads(Fernet(key).decrypt((folder / "config").read_bytes()))
        os.environ.update(credentials)
        return cls(folder, config, key)

    def remove(self) -> None:
        shutil.rmtree(self.folder.parent, ignore_errors=True)


def _credentials(settings: Settings) -> dict[str, str]:
    stores = [settings.store, *(region.store for region in settings.regions.values())]
    used = [names for kind, names in _STORE_VARIABLES.items() if any(url.startswith(kind) for url in stores)]
    wanted = {name: value for name, value in os.environ.items() if any(map(name.startswith, used))}
    return {name: value for name, value in wanted.items() if not name.endswith(("_FILE", "_BUNDLE"))}
