"""The numeric profile: every choice that changes a result by rounding only.

It is no part of a step's identity. It is saved with each checkpoint and reused on the same hardware, which
is what makes a resumed run bit-identical.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import jax

from executor import Context
from posttrain.config import Compute
from posttrain.data.cache import Examples
from posttrain.packing import Shape, choose_shape, longest

FILE = "profile.json"
SCORING_BATCH = 256
_LONGEST_EXPLICIT_MASK = 2048


@dataclass(frozen=True)
class Profile:
    devices: str
    oom_retries: int
    attention: str  # the name of one of Levanter's backends
    scoring: Shape
    training: Shape

    def save(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps(asdict(self), indent=2))

    @staticmethod
    def load(folder: Path) -> "Profile":
        fields = json.loads((folder / FILE).read_text())
        return Profile(**fields | {name: Shape(**fields[name]) for name in ("scoring", "training")})


def profile_for(
    ctx: Context, sets: list[Examples], compute: Compute, batch_size: int = SCORING_BATCH
) -> Profile:
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    saved = Profile.load(ctx.last_checkpoint.path) if ctx.last_checkpoint else None
    if saved and (saved.devices, saved.oom_retries) == (devices, ctx.oom_retries):
        profile = saved
    else:
        attention = choose_attention(jax.default_backend(), sets)
        shared = attention == "vanilla"
        limit = compute.micro_batch or (640 if shared else 4096)
        if shared:
            limit = min(limit, _LONGEST_EXPLICIT_MASK)
        scoring, training = (
            choose_shape(
                sets,
                size,
                rows=jax.device_count(),
                shared=shared,
                limit=limit >> ctx.oom_retries,
                multiple=32 if shared else 512,  # the blocks of the fused kernels
            )
            for size in (SCORING_BATCH, batch_size)
        )
        profile = Profile(devices, ctx.oom_retries, attention, scoring, training)
    print(profile)
    return profile


def choose_attention(platform: str, sets: list[Examples]) -> str:
    """Levanter raises when a kernel that was asked for by name cannot run, so none falls back in silence."""
    if platform == "tpu":
        return "splash"
    if platform == "cpu" and max(longest(examples, True) for examples in sets) <= _LONGEST_EXPLICIT_MASK:
        return "vanilla"
    # Not "nvte" on a GPU: Levanter calls Transformer Engine in its layout for one sequence to a row.
    return "jax_flash"
