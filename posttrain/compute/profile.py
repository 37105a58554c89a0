"""The numeric profile: every choice that changes a result by rounding only.

It is no part of a step's identity. It is saved with each checkpoint and reused on the same hardware, which
is what makes a resumed run bit-identical.
"""

import json
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import jax

from executor import Context
from posttrain.config import Compute
from posttrain.data.cache import Examples
from posttrain.packing import Shape, choose_shape, longest

FILE = "profile.json"
SCORING_BATCH = 256
KERNEL_BLOCK = 512
_LONGEST_EXPLICIT_MASK = 2048


@dataclass(frozen=True)
class Profile:
    devices: str
    oom_retries: int
    attention: str  # the name of one of Levanter's backends
    scoring: Shape
    training: Shape | None

    def save(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps(asdict(self), indent=2))

    @staticmethod
    def load(folder: Path) -> "Profile":
        fields = json.loads((folder / FILE).read_text())
        return Profile(
            **fields | {name: Shape(**fields[name]) for name in ("scoring", "training") if fields[name]}
        )


def profile_for(
    ctx: Context,
    compute: Compute,
    scored: list[Examples],
    trained: Examples | None = None,
    batch_size: int = 1,
) -> Profile:
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    saved = Profile.load(ctx.last_checkpoint.path) if ctx.last_checkpoint else None
    if saved and (saved.devices, saved.oom_retries) == (devices, ctx.oom_retries):
        return saved

    attention = choose_attention(jax.default_backend(), [*scored, trained] if trained else scored)
    shared = attention == "vanilla"
    limit = min(compute.micro_batch or 640, _LONGEST_EXPLICIT_MASK) if shared else compute.micro_batch or 4096
    shape = partial(
        choose_shape,
        rows=jax.device_count(),
        shared=shared,
        limit=limit >> ctx.oom_retries,
        multiple=32 if shared else KERNEL_BLOCK,
    )
    scoring = shape(scored, min(SCORING_BATCH, max(map(len, scored))))
    return Profile(
        devices, ctx.oom_retries, attention, scoring, shape([trained], batch_size) if trained else None
    )


def choose_attention(platform: str, sets: list[Examples]) -> str:
    """Levanter raises when a kernel that was asked for by name cannot run, so none falls back in silence."""
    if platform == "tpu":
        return "splash"
    if platform == "cpu" and max(longest(examples, True) for examples in sets) <= _LONGEST_EXPLICIT_MASK:
        return "vanilla"
    # Not "nvte" on a GPU: Levanter calls Transformer Engine in its layout for one sequence to a row.
    return "jax_flash"
