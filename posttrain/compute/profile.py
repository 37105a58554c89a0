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
from posttrain.data.cache import Examples
from posttrain.packing import Shape, choose_shape, fits, longest
from posttrain.scores import PROFILE
from posttrain.settings import Compute

SCORING_BATCH = 256
KERNEL_BLOCK = 512
_LONGEST_EXPLICIT_MASK = 2048
_ROWS_WORTH_A_COMPILATION = 16


@dataclass(frozen=True)
class Profile:
    devices: str
    oom_retries: int
    precision: str
    attention: str  # the name of one of Levanter's backends
    scoring: Shape
    text: Shape  # for scoring plain text
    training: Shape | None

    def shape_for(self, examples: Examples) -> Shape:
        return self.text if examples.text_bytes else self.scoring

    def save(self, folder: Path) -> None:
        (folder / PROFILE).write_text(json.dumps(asdict(self), indent=2))

    @staticmethod
    def load(folder: Path) -> "Profile":
        fields = json.loads((folder / PROFILE).read_text())
        return Profile(
            **fields
            | {name: Shape(**fields[name]) for name in ("scoring", "text", "training") if fields[name]}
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

    def for_scoring(sets: list[Examples]) -> Shape:
        return shape(sets, min(SCORING_BATCH, max(map(len, sets))))

    suites = [examples for examples in scored if examples.text_bytes]
    scoring = for_scoring([examples for examples in scored if not examples.text_bytes] or suites)
    text = scoring if _can_borrow(suites, scoring) else for_scoring(suites)
    training = shape([trained], batch_size) if trained else None
    return Profile(devices, ctx.oom_retries, compute.precision, attention, scoring, text, training)


def _can_borrow(suites: list[Examples], shape: Shape) -> bool:
    """A few rows of a shape that suits them badly cost less than compiling another."""
    tokens = sum(int(examples.answer_lengths.sum()) for examples in suites)
    few = tokens <= _ROWS_WORTH_A_COMPILATION * shape.rows * shape.scored
    return few and all(fits(examples, shape) for examples in suites)


def choose_attention(platform: str, sets: list[Examples]) -> str:
    """Levanter raises when a kernel that was asked for by name cannot run, so none falls back in silence."""
    if platform == "tpu":
        return "splash"
    if platform == "cpu" and max(longest(examples, True) for examples in sets) <= _LONGEST_EXPLICIT_MASK:
        return "vanilla"
    # Not "nvte" on a GPU: Levanter calls Transformer Engine in its layout for one sequence to a row.
    return "jax_flash"
