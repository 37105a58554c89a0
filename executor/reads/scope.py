"""The folders whose files never count as reads: the system's, and libraries' with their caches."""

import os
import sys
from collections.abc import Iterable

from executor.identity.snapshot import OWN_PACKAGES

_SYSTEM = """/proc /sys /dev /etc /run /bin /sbin /lib /lib32 /lib64 /var/lib /var/run /var/cache /nix /snap
    /usr/bin /usr/sbin /usr/lib /usr/lib64 /usr/libexec /usr/include /usr/share /usr/local/bin /usr/local/lib
    /usr/local/include /usr/local/share /usr/local/cuda /opt/rocm /opt/homebrew /System /Library"""
_CACHE_VARIABLES = """XDG_CACHE_HOME XDG_CONFIG_HOME XDG_RUNTIME_DIR HF_HOME HF_HUB_CACHE HF_DATASETS_CACHE
    TRANSFORMERS_CACHE TORCH_HOME TORCH_EXTENSIONS_DIR TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR CUDA_HOME
    JAX_COMPILATION_CACHE_DIR NUMBA_CACHE_DIR TIKTOKEN_CACHE_DIR MPLCONFIGDIR WANDB_CACHE_DIR
    GOOGLE_APPLICATION_CREDENTIALS AWS_SHARED_CREDENTIALS_FILE AWS_CONFIG_FILE HF_TOKEN_PATH"""

OWN = tuple(f"{package}/" for package in OWN_PACKAGES)  # The executor comes first.
SYSTEM = (*(f"{folder}/" for folder in _SYSTEM.split()), os.path.expanduser("~/."))


def skipped(project: str, folders: Iterable[str]) -> tuple[str, ...]:
    """Return `folders`, this Python's own and the caches, as prefixes. None is above the project."""
    prefixes = dict.fromkeys([sys.prefix, sys.base_prefix])
    python = [f"{prefix}/{part}" for prefix in prefixes for part in ("bin", "lib", "lib64", "share", "ssl")]
    caches = filter(None, map(os.environ.get, _CACHE_VARIABLES.split()))
    found = (f"{os.path.abspath(folder)}/" for folder in [*folders, *caches])
    return (
        *OWN,
        *(f"{each}/" for each in python),
        *(each for each in found if not f"{project}/".startswith(each)),
    )


def project_root(folder: str) -> str:
    """Return the checkout that holds the working directory, its copy on a cluster, or else that directory."""
    above, unpacked, home = folder, str(OWN_PACKAGES[0].with_name("project")), os.path.expanduser("~")
    while above not in ("/", home):
        if above == unpacked or os.path.exists(f"{above}/.git"):
            return above
        above = os.path.dirname(above)
    return folder
