"""Samples a model's answers before and after training, with checkpoints.

Both get the same random numbers, so where their answers diverge, training is the cause.
"""

import json
from collections.abc import Callable
from itertools import batched
from pathlib import Path

import jax
import jax.numpy as jnp

from executor import Context
from posttrain.hf import folders, peft
from posttrain.nn import devices, models
from posttrain.sampling.programs import Policy
from posttrain.sampling.sampler import Prompt, Sampler
from posttrain.settings import Compute, Sampling

_ANSWERS = "answers.json"
_BATCHES_PER_CALL = 4  # A checkpoint falls between calls, each of which ends with rows standing idle.


def answers_before_and_after(
    ctx: Context,
    base: Path,
    run: Path | None,
    prompts: list[list[int]],
    stops: list[int],
    decode: Callable[[list[int]], str],
    sampling: Sampling,
    compute: Compute,
) -> tuple[list[str], list[str]]:
    """Return the answers of the base model, and those of the run."""
    texts = json.loads((ctx.last_checkpoint.path / _ANSWERS).read_bytes()) if ctx.last_checkpoint else []
    count = len(prompts)
    with devices.use_mesh():
        for side, trained in enumerate((None, run)):
            if not (pending := range(len(texts) - side * count, count)):
                continue
            ctx.phase("loading")
            sampler = Sampler(
                folders.config_folder(base, trained),
                sampling,
                compute.precision,
                stops,
                decode,
                longest_prompt=max(map(len, prompts)),
                prompts=count,
                hardware=ctx.hardware,
                oom_retries=ctx.oom_retries,
                heartbeat=lambda: ctx.phase("sampling"),
            )
            policy = (models.load_policy if side else _before)(base, run, compute.precision)
            ctx.phase("sampling")
            for numbers in batched(pending, _BATCHES_PER_CALL * sampler.plan.rows):
                seeded = [Prompt(prompts[n], [(sampling.seed, n)]) for n in numbers]
                texts += [sampler.text(answer) for [answer] in sampler.sample(policy, seeded)]
                ctx.progress(len(texts), 2 * count)
                if len(texts) < 2 * count and ctx.checkpoint_due:
                    with ctx.checkpoint(len(texts)) as folder:
                        if ctx.rank == 0:  # every host has all the answers
                            (folder / _ANSWERS).write_text(json.dumps(texts))
            del policy  # so that two whole models are never held at once
    return texts[:count], texts[count:]


def _before(base: Path, run: Path | None, dtype: str) -> Policy:
    if not (run and peft.read_lora_config(run)):
        return models.load_policy(base, None, dtype)
    frozen, adapters = models.load_policy(base, run, dtype)
    return frozen, jax.tree.map(jnp.zeros_like, adapters)  # the base model, with no second compilation
