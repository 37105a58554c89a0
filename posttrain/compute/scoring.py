"""Scores whole sets with a model that is not being trained, and can resume doing so."""

from pathlib import Path

import numpy as np

from executor import Context
from posttrain.compute import devices, models
from posttrain.compute.logprobs import UNSCORED, score_into, unscored
from posttrain.compute.profile import profile_for
from posttrain.config import Compute
from posttrain.data.cache import Examples


def score_sets(
    ctx: Context, model: Path, sets: dict[str, Examples], compute: Compute, *, resumable: bool
) -> dict[str, np.ndarray]:
    """The log-probs of every answer, [examples, answers] for each set."""
    if ctx.last_checkpoint:
        found = {name: np.load(ctx.last_checkpoint.path / f"{name}.npy") for name in sets}
    else:
        found = {name: unscored(examples) for name, examples in sets.items()}
    total = sum(map(len, sets.values()))

    with devices.on_devices():
        ctx.phase("loading")
        profile = profile_for(ctx, compute, list(sets.values()))
        print(profile)
        weights = models.resident(model, profile.attention, compute.precision)
        ctx.phase("scoring")
        for name, examples in sets.items():
            for _ in score_into(found[name], None, weights, examples, profile.scoring, compute.precision):
                done = sum(np.count_nonzero(logprobs[:, 0] != UNSCORED) for logprobs in found.values())
                ctx.progress(int(done), total)
                if resumable and done < total and ctx.checkpoint_due:
                    with ctx.checkpoint(int(done)) as folder:
                        if ctx.rank == 0:  # every host has all the scores
                            profile.save(folder)
                            for saved, logprobs in found.items():
                                np.save(folder / f"{saved}.npy", logprobs)
            if not np.isfinite(found[name]).all():
                raise FloatingPointError(f"The model in {model} gives log-probs that are not finite.")
    return found
