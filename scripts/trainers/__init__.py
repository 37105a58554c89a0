"""Gives one training job to any of three trainers.

A peer is a program in this folder that imports nothing of Stepwell's. It runs in an empty folder that holds
`job.json`, trains every member in one process, and leaves `members.json`: the fields of a `Member` for each.
With `--versions` it only imports its libraries and names them.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

# Stepwell asks for huge pages itself, so the peers get them too.
FOR_ALL = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "WANDB_MODE": "disabled"}
# In a clone with edits to posttrain, a launch with an empty cache takes seconds to hash them.
FOR_ALL |= {"STEPWELL_IGNORE_EDITS": "1"}
SAMPLE_SECONDS = 0.1
ALL_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, kw_only=True)
class Job:
    """AdamW on a cosine from `lr` to 0, with gradients clipped to a norm of 1."""

    model: str  # a folder
    train: str  # JSON lines with prompt, then chosen and rejected or completion, each a list of turns
    held_out: str | None = None  # the same, scored after the last step
    members: list[tuple[float, int]]  # learning rate and seed
    batch_size: int
    steps: int
    method: str = "dpo"  # or "sft"
    precision: str = "float32"  # or "bfloat16"
    beta: float = 0.1
    weight_decay: float = 0.0
    rank: int | None = None  # None trains all the weights
    target_modules: tuple[str, ...] = ALL_PROJECTIONS
    shuffle: bool = True
    export: bool = False  # the adapter and the merged model

    # How a peer goes about it
    micro_batch: int  # examples in one pass
    recompute: bool = False  # gradient checkpointing
    compile: bool = False  # TRL: torch.compile each layer
    adapter: str | None = None  # TRL: a PEFT folder to start from
    length: int  # Levanter: that of every row
    template: str  # Levanter: see `marked_template`


@dataclass(frozen=True)
class Member:
    losses: list[float]
    seconds: list[float]  # of each step
    held_out_loss: float | None
    reference_margin: float | None  # its mean log-prob of chosen less rejected, on the held-out pairs
    exports: list[str]
    scored_tokens: int | None = None  # SFT: of the held-out examples


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int


def marked_template(tokenizer) -> str:
    """The tokenizer's ChatML with generation markers, by which alone Levanter finds the answer to score."""
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tokenize=False)
    opening, found, _ = chat.partition("<|im_start|>user\n")
    if not found:
        sys.exit("The model's chat template must be ChatML.")
    return (
        f"{{{{ {json.dumps(opening)} }}}}"
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
        "{% set said = m.content + '<|im_end|>\\n' %}"
        "{% if loop.last %}{% generation %}{{ said }}{% endgeneration %}{% else %}{{ said }}{% endif %}"
        "{% endfor %}"
    )


def peer_command(name: str, python: str) -> list[str]:
    # Not `resolve`, which would follow the link out of a virtual environment.
    python = os.path.abspath(python) if os.sep in python else python
    return [python, str(Path(__file__).with_name(f"{name.lower()}_sweep.py"))]


def with_fast_mkl(command: list[str], folder: Path) -> list[str]:
    """PyTorch multiplies with MKL, which runs at under half its speed unless it takes the CPU for Intel's."""
    if "AuthenticAMD" not in Path("/proc/cpuinfo").read_text():
        return command
    library, source = folder / "as_intel.so", b"int mkl_serv_intel_cpu_true(void) { return 1; }"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, "-x", "c", "-"], input=source, check=True)
    return ["env", f"LD_PRELOAD={library}", *command]


def run_peer(command: list[str], job: Job, folder: Path) -> tuple[list[Member], Cost]:
    (folder / "job.json").write_text(json.dumps(asdict(job)))
    cost = measure(command, folder)
    return [Member(**each) for each in json.loads((folder / "members.json").read_text())], cost


def measure(command: list[str], folder: Path) -> Cost:
    """Runs `command` in `folder`, with empty caches. Its standard output is left in `folder / "stdout"`."""
    private = {
        name: str(folder / "cache")
        for name in ("XDG_CACHE_HOME", "HF_HOME", "MARIN_PREFIX", "TORCHINDUCTOR_CACHE_DIR")
    }
    env = os.environ | private | FOR_ALL
    with open(folder / "stdout", "w") as out, open(folder / "stderr", "w") as errors:
        began, peak = time.perf_counter(), 0
        with psutil.Popen(command, cwd=folder, env=env, stdout=out, stderr=errors) as process:
            while process.poll() is None:
                peak = max(peak, _resident_bytes(process))
                time.sleep(SAMPLE_SECONDS)
        seconds = time.perf_counter() - began
    if process.returncode:
        said = (folder / "stderr").read_text()[-5000:]
        sys.exit(f"{said}\n{' '.join(command)} ended with status {process.returncode}.")
    return Cost(seconds, peak)


def _resident_bytes(root: psutil.Process) -> int:
    """RSS counts a shared page once in each process. PSS would not, but reading it stalls the process."""
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total
