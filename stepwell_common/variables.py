"""Decides which environment variables never count in a result: secrets, and those that place a job."""

import os
import re
from collections.abc import Mapping

from stepwell_common.secret_patterns import is_named_secret, secret_spans

# A name that is wrongly listed here gives stale results, and one that is missing only reruns a step. So a
# prefix stands alone only where a scheduler or the system owns all of it.
_PLACEMENT = {
    "devices": r"\w+_VISIBLE_(DEVICES|CHIPS|CORES)|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL|JAX_PLATFORMS?"
    r"|JAX_PLATFORM_NAME|XLA_PYTHON_CLIENT_\w+|PYTORCH_(CUDA_)?ALLOC_CONF|(TPU|MEGASCALE|NCCL|GLOO|UCX)_\w+",
    "ranks": r"((LOCAL|GLOBAL|NODE|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|NNODES|NPROC_PER_NODE"
    r"|JAX_(PROCESS_ID|NUM_PROCESSES|LOCAL_DEVICE_IDS)|(OMPI|PMI|PMIX|TORCHELASTIC|PET)_\w+",
    "addresses": r"((MASTER|MAIN_PROCESS|HEAD|HEAD_NODE|NODE|HOST|POD|(JAX_)?COORDINATOR)_)"
    r"(ADDR|ADDRESS|IP|PORT)|PORT|\w+_SERVICE_(HOST|PORT\w*)|\w+_PORT_\d+_(TCP|UDP)\w*",
    "schedulers": r"(SLURM|SLURMD|SRUN|SBATCH|PBS|LSB|SGE|RAY|KUBERNETES|SKYPILOT)_\w+|JOB_?ID"
    r"|JOB_COMPLETION_INDEX|POD_(NAME|NAMESPACE|UID)|NODE_NAME",
    "host and user": r"HOST|HOSTNAME|USER|USERNAME|LOGNAME|LNAME|UID|MAIL|(SSH|SUDO|DBUS)_\w+",
    "folders": r"HOME|USERPROFILE|PWD|OLDPWD|TMP|TEMP|TMPDIR|TEMPDIR|SCRATCH|XDG_\w+"
    r"|(\w+_)?CACHE_(DIR|HOME|PATH)"
    r"|(HF|TORCH|CUDA|ROCM|JAVA|KERAS)_HOME|(HF_\w+|HUGGINGFACE_HUB|TRANSFORMERS)_CACHE|MPLCONFIGDIR"
    r"|WANDB_((CONFIG|DATA|ARTIFACT)_)?DIR|PYTHONPYCACHEPREFIX",
    "search paths": r"(LD_LIBRARY_|DYLD_LIBRARY_|LIBRARY_|PKG_CONFIG_|CUDA_|PYTHON|MAN|C)?PATH|PYTHONHOME"
    r"|VIRTUAL_ENV\w*|(CONDA|MAMBA|PYENV|UV)_\w+",
    "credential files": r"GOOGLE_APPLICATION_CREDENTIALS|AWS_(SHARED_CREDENTIALS|CONFIG)_FILE|NETRC"
    r"|KUBECONFIG|\w+_TOKEN_(PATH|FILE)|SSL_CERT_(FILE|DIR)|\w+_CA_BUNDLE",
    "the terminal": r"_|TERM|TERM_(PROGRAM\w*|SESSION_ID)|TERMINFO|COLORTERM|(NO|FORCE|LS)_COLORS?"
    r"|COLUMNS|LINES|CLICOLOR\w*|SHELL|SHLVL|PS[1-4]|DISPLAY|TMUX\w*|STY|PAGER|EDITOR|VISUAL|PYTHONUNBUFFERED",
    "threads": r"\w+_(NUM|MAX|MAXIMUM)_THREADS|TOKENIZERS_PARALLELISM",
    "proxies": r"(?i:(HTTPS?|FTP|GRPC|ALL|NO)_PROXY)",
    "tracking": r"WANDB_(PROJECT|ENTITY|MODE|BASE_URL|NAME|NOTES|TAGS|RUN_GROUP|JOB_TYPE|SILENT)",
    "Stepwell": r"STEPWELL_\w+",
}
_PLACEMENT_NAME = re.compile("|".join(_PLACEMENT.values()))
# Programs choose their seed or their shard of the data by a job array's index.
_ARRAY_INDEX = re.compile(r"SLURM_ARRAY_TASK_\w+|PBS_ARRAY_?(ID|INDEX)|LSB_JOBINDEX|SGE_TASK_ID")
# These are as often a LoRA rank, a temperature, a switch or a table's columns. Their values tell which.
AMBIGUOUS = ("RANK", "TEMP", "TMP", "SCRATCH", "COLUMNS")


def is_secret_variable(name: str, value: str | None) -> bool:
    """Whether a variable is a secret, by its name or its value's shape. None means that it is unset.

    A value that only holds one, such as a signed URL, is not: the rest of it may change a result.
    """
    return is_named_secret(name, value or "") or (0, len(value or "")) in secret_spans(value or "")


def is_placement_variable(name: str, environment: Mapping[str, str] = os.environ) -> bool:
    """Whether a variable only says where or how a job runs: its devices, rank, job id, folders and so on."""
    if name in AMBIGUOUS and (value := environment.get(name)):
        if name == "RANK":
            return "WORLD_SIZE" in environment or "LOCAL_RANK" in environment
        return value.isdigit() if name == "COLUMNS" else value.startswith("/")
    return bool(_PLACEMENT_NAME.fullmatch(name)) and not _ARRAY_INDEX.fullmatch(name)
