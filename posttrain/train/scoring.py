"""Scores whole datasets with a fixed model, with checkpoints if asked."""

from pathlib import Path

import numpy as np

from executor import Context
from posttrain.data.token_cache import TokenDataset
from posttrain.hf import folders, peft
from posttrain.nn import devices, models
from posttrain.nn.logprobs import UNSCORED, score_into, unscored
from posttrain.planning.cost_model import CostModel
from posttrain.planning.execution_plan import Workload
from posttrain.settings import Compute
from posttrain.train.plan_selection import select_plan


def score_sets(
    ctx: Context,
    model: Path,
    run: Path | None,
    sets: dict[str, TokenDataset],
    compute: Compute,
    resumable: bool = False,
) -> dict[str, np.ndarray]:
    """Return each set's log-probs, [examples, answers], under `model` or what `run` trained from it."""
    if ctx.last_checkpoint:
        scores = {name: np.load(ctx.last_checkpoint.path / f"{name}.npy") for name in sets}
    else:
        scores = {name: unscored(examples) for name, examples in sets.items()}
    total = sum(map(len, sets.values()))
    done = sum(int(np.count_nonzero(logprobs[:, 0] != UNSCORED)) for logprobs in scores.values())

    with devices.use_mesh():
        ctx.phase("loading")
        size = folders.read_architecture(folders.config_folder(model, run))
        costs = CostModel(size, compute.precision, adapter=peft.read_lora_config(run) if run else None)
        plan = select_plan(ctx, costs, Workload(tuple(sets.values())), compute.micro_batch)
        frozen, trained = models.load_policy(model, run, compute.precision)
        ctx.phase("scoring")
        for name, examples in sets.items():
            for scored in score_into(scores[name], frozen, trained, examples, plan):
                done += scored
                ctx.progress(done, total)
                if resumable and done < total and ctx.checkpoint_due:
                    with ctx.checkpoint(done) as folder:
                        if ctx.rank == 0:  # every host has all the scores
                            plan.save(folder)
                            for saved, logprobs in scores.items():
                                np.save(folder / f"{saved}.npy", logprobs)
            if not np.isfinite(scores[name]).all():
                raise FloatingPointError(f"The model in {run or model} gives log-probs that are not finite.")
    return scores
