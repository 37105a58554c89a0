"""The folders whose files never count as reads: the system's, and libraries' with their caches."""

import functools
import os
import re
import sys

from executor.config.settings import Settings
from executor.identity.snapshot import OWN_PACKAGES
from executor.reads.observer.events import Config
from executor.store.cache import cache_root
from executor.store.files import local_path

_SYSTEM = """/proc /sys /dev /etc /run /bin /sbin /lib /lib32 /lib64 /var/lib /var/run /var/cache /nix /snap
    /usr/bin /usr/sbin /usr/lib /usr/lib64 /usr/libexec /usr/include /usr/share /usr/local/bin /usr/local/lib
    /usr/local/include /usr/local/share /usr/local/cuda /opt/rocm /opt/homebrew /System /Library"""
_CACHE_VARIABLES = """XDG_CACHE_HOME XDG_CONFIG_HOME XDG_RUNTIME_DIR HF_HOME HF_HUB_CACHE HF_DATASETS_CACHE
    TRANSFORMERS_CACHE TORCH_HOME TORCH_EXTENSIONS_DIR TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR CUDA_HOME
    JAX_COMPILATION_CACHE_DIR NUMBA_CACHE_DIR TIKTOKEN_CACHE_DIR MPLCONFIGDIR WANDB_CACHE_DIR
    GOOGLE_APPLICATION_CREDENTIALS AWS_SHARED_CREDENTIALS_FILE AWS_CONFIG_FILE HF_TOKEN_PATH"""
_PYTHON_FOLDERS = ("bin", "lib", "lib64", "share", "ssl")
_OWN = tuple(f"{package}/" for package in OWN_PACKAGES)  # The executor comes first.


def observer_config(folder: str, settings: Settings) -> Config:
    """Return what the configs of all attempts in a working directory have in common."""
    stores = [settings.store, *(region.store for region in settings.regions.values())]
    return _observer_config(folder, *stores, *settings.token_files)


@functools.cache
def _observer_config(folder: str, *private: str) -> Config:
    project = f"{_project_root(folder).rstrip('/')}/"
    on_disk = (re.sub(r"^\w+://(?=/)", "", url) for url in private)  # fsspec can wrap a folder too.
    folders = [*filter(None, map(local_path, on_disk)), str(cache_root())]
    folders += filter(None, map(os.environ.get, _CACHE_VARIABLES.split()))
    folders += [f"{prefix}/{part}" for prefix in {sys.prefix, sys.base_prefix} for part in _PYTHON_FOLDERS]
    prefixes = {f"{resolve(each)}/" for each in folders for resolve in (os.path.abspath, os.path.realpath)}
    return Config(
        file="",
        project=project,
        skipped=(*_OWN, *(prefix for prefix in prefixes if not project.startswith(prefix))),
        system=(*(f"{each}/" for each in _SYSTEM.split()), os.path.expanduser("~/.")),
        own=_OWN,
        built_in=False,
        declared=(),
        salt=os.urandom(16).hex(),
    )


def _project_root(folder: str) -> str:
    """Return the checkout that holds the working directory, its copy on a cluster, or else that directory."""
    above, unpacked, home = folder, str(OWN_PACKAGES[0].with_name("project")), os.path.expanduser("~")
    while above not in ("/", home):
        if above == unpacked or os.path.exists(f"{above}/.git"):
            return above
        above = os.path.dirname(above)
    return folder
