"""The graphs that the GPU check launches, in a folder that `inputs.write` has filled."""

import os
import signal
from dataclasses import dataclass

from executor import Artifact, Context, Step, main, step
from posttrain import DpoConfig, Lora, SftConfig, Training, dpo, sft


@dataclass(frozen=True)
class Check:
    target: str = "speed"
    batch_size: int = 1
    steps: int = 1
    rank: int = 1
    new_tokens: int = 1
    deterministic: bool = True
    preempted: bool = False


@step(version="1", warm="posttrain")
def numerics(ctx: Context, model: Artifact, data: Artifact, rank: int) -> dict:
    from scripts.gpu_check import measures

    return measures.errors(model.path, data.path, rank)


@step(version="1", warm="posttrain")
def sample(
    ctx: Context, model: Artifact, runs: dict, reference: Artifact, training: Training, job: dict
) -> dict:
    """Time the sampler, and write down the runs' batches for the baseline."""
    from scripts.gpu_check import measures

    return measures.sample(ctx, model.path, runs, reference.path, training, job)


def preempt(pair) -> float:
    """Stand in for a metric, and signal the launch and this worker before the first step."""
    if (pair.chosen == pair.ref_chosen).all():
        os.kill(os.getppid(), signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)
    return pair.chosen


def build(check: Check) -> Step | list[Step]:
    def settings(method: str) -> dict:
        data = {"train_data": f"{method}_train.jsonl", "val_data": f"{method}_val.jsonl", "lm_eval": None}
        steps = {"batch_size": check.batch_size, "steps": check.steps, "eval_every": check.steps, "lr": 1e-4}
        how = {"precision": "bfloat16", "adapter": Lora(check.rank), "deterministic": check.deterministic}
        return {"model": "./model", **data, **steps, **how}

    pairs = dpo(DpoConfig(**settings("dpo"), metrics=[preempt] * check.preempted))
    texts = sft(SftConfig(**settings("sft")))
    model, devices = pairs.train.arguments["model"], DpoConfig.resources
    training = pairs.train.arguments["training"]
    runs = {"dpo": [pairs.tokenize, pairs.train], "sft": [texts.tokenize, texts.train]}
    job = {name: getattr(check, name) for name in ("rank", "new_tokens")}
    return {
        "data": [pairs.stats, texts.stats],
        "dpo": pairs.train,
        "numerics": numerics(model, pairs.tokenize, check.rank).options(resources=devices),
        "speed": sample(model, runs, pairs.reference, training, job).options(resources=devices),
    }[check.target]


if __name__ == "__main__":
    main(build, Check())
