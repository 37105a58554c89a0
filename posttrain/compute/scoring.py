"""Scores whole sets with a model that is not being trained, and can resume doing so."""

from pathlib import Path

import numpy as np

from executor import Context
from posttrain.compute import devices, models
from posttrain.compute.logprobs import score
from posttrain.compute.profile import SCORING_BATCH, profile_for
from posttrain.config import Compute
from posttrain.data.cache import Examples


def score_sets(
    ctx: Context, model: Path, sets: dict[str, Examples], compute: Compute, *, resumable: bool
) -> dict[str, np.ndarray]:
    """The log-probs of every answer, [examples, answers] for each set."""
    found = {name: np.zeros(examples.answer_lengths.shape, np.float32) for name, examples in sets.items()}
    resumed = 0
    if ctx.last_checkpoint:
        resumed = ctx.last_checkpoint.step
        found = {name: np.load(ctx.last_checkpoint.path / f"{name}.npy") for name in sets}

    with devices.on_devices():
        ctx.phase("loading")
        profile = profile_for(ctx, compute, list(sets.values()))
        print(profile)
        weights = models.resident(model, profile.attention, compute.precision)
        ctx.phase("scoring")
        done, total = 0, sum(map(len, sets.values()))
        for name, examples in sets.items():
            for first in range(0, len(examples), SCORING_BATCH):
                members = range(first, min(first + SCORING_BATCH, len(examples)))
                done += len(members)
                if done <= resumed:
                    continue
                batch = [examples[member] for member in members]
                found[name][members] = score(None, weights, batch, profile.scoring, compute.precision)
                if not np.isfinite(found[name][members]).all():
                    raise FloatingPointError(f"The model in {model} gives log-probs that are not finite.")
                ctx.progress(done, total)
                if resumable and done < total and ctx.checkpoint_due:
                    with ctx.checkpoint(done) as folder:
                        profile.save(folder)
                        for saved, logprobs in found.items():
                            np.save(folder / f"{saved}.npy", logprobs)
    return found
