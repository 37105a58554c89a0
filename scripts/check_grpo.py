"""Trains a tiny random model with GRPO, replays its rollouts in TRL, and compares losses and gradients.

    scripts/run python scripts/check_grpo.py PEER_PYTHON

PEER_PYTHON is the interpreter of another environment, with torch, transformers, peft and trl. TRL gets the
starting adapter, the sampled tokens and their rewards, and computes advantages, masks and updates itself.
"""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from safetensors.numpy import load_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tests.conftest  # noqa: F401  (keeps this process and the peer away from outside hosts)
from posttrain import GrpoConfig, grpo
from scripts.trainers import measure
from tests.posttrain_tests import on_policy
from tests.posttrain_tests.histories import curve
from tests.posttrain_tests.stand_in import Bench

TOLERANCE, STEPS = 1e-3, 3
_REUSED = {"iterations": 2, "epsilon": 0.05, "epsilon_high": 0.1}
CASES = {
    "dapo": {},
    "dr_grpo": {"loss": "dr_grpo", "scale_rewards": "batch"},
    "grpo": {"loss": "grpo", "scale_rewards": "group"},
    "masked": {"mask_truncated": True},
    "clipped": _REUSED,
    "kl": {"beta": 0.3, "temperature": 0.7, "loss": "grpo", "mask_truncated": True, **_REUSED},
    "multi-turn": {"environment": on_policy.Echo, "max_turns": 2},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer_python")
    python = parser.parse_args().peer_python

    with tempfile.TemporaryDirectory() as scratch:
        bench, folder = Bench(scratch), Path(scratch)
        # With Adam's usual epsilon, the rounding of a tiny gradient would become a whole step.
        shared = {"steps": STEPS, "eval_every": STEPS, "max_grad_norm": None, "adam_epsilon": 1e-4}
        config = replace(on_policy.grpo_config(scratch), **shared)
        configs = {name: replace(config, **changes) for name, changes in CASES.items()}
        runs = {name: record(bench, each) for name, each in configs.items()}
        job = {
            "model": config.model,
            # A run with no learning rate ends with the adapter that it started with.
            "adapter": str(bench(grpo(replace(config, lr=0, steps=1)).export).path / "adapter"),
            "settings": {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 2},
            "cases": {name: (trl_settings(configs[name]), runs[name][0]) for name in CASES},
        }
        (folder / "grpo.json").write_text(json.dumps(job))
        peer = Path(__file__).resolve().with_name("trainers") / "trl_grpo.py"
        measure([os.path.abspath(python) if os.sep in python else python, str(peer)], folder)

        worst = 0.0
        print(f"{'case':<12}{'last loss':>10}  largest gap to TRL: loss, and gradient over its largest entry")
        for name, their_losses in json.loads((folder / "result.json").read_text()).items():
            _, losses, gradients = runs[name]
            loss_gap = np.abs(np.reshape(their_losses, (STEPS, -1)).mean(axis=1) - losses).max()
            theirs = (load_file(folder / f"{name}-{n}.safetensors") for n in range(len(gradients)))
            gap = max(map(relative_gap, gradients, theirs))
            print(f"{name:<12}{losses[-1]:10.4f}  {loss_gap:.1e}  {gap:.1e}")
            worst = np.max([worst, loss_gap, gap])
    return 0 if worst < TOLERANCE else 1


def record(bench: Bench, config: GrpoConfig) -> tuple[list[dict], list[float], list[dict]]:
    """Train, and return each step's rollouts and loss, and each update's gradient."""
    from posttrain.nn.models import to_hf_weights
    from posttrain.rollouts.feedback import RewardCritic
    from posttrain.train import update

    rollouts, gradients, judge, accumulate = [], [], RewardCritic.feedback, update.accumulate_gradients

    def feedback(critic, episodes, *rest):
        found, examples = judge(critic, episodes, *rest), [episode.example() for episode in episodes]
        rollout = {
            "prompt_ids": [each.prompt.tolist() for each in examples],
            "completion_ids": [each.answers[0].tolist() for each in examples],
            "env_mask": [each.is_scored.astype(int).tolist() for each in examples],
            "logprobs": None,
            "recorded_reward": found.scores.ravel().tolist(),
        }
        rollouts.append(rollout)
        return found

    def accumulate_gradients(*arguments):
        weights = to_hf_weights((gradient := accumulate(*arguments)).grads)
        gradients.append({name: np.array(weights.read(name)) for name in weights.shapes})
        return gradient

    with (
        mock.patch.object(RewardCritic, "feedback", feedback),
        mock.patch.object(update, "accumulate_gradients", accumulate_gradients),
    ):
        history = bench(grpo(config).train).history
    trained_on = rollouts[1:-1]  # The first and the last are evaluations.
    return trained_on, [loss for _, loss in curve(history, "train/loss")], gradients


def trl_settings(config: GrpoConfig) -> dict:
    same = ("beta", "temperature", "epsilon", "epsilon_high", "scale_rewards", "adam_epsilon")
    return {name: getattr(config, name) for name in same} | {
        "learning_rate": config.lr,
        "max_grad_norm": 0,
        "max_steps": STEPS * config.iterations,
        "num_iterations": config.iterations,
        "num_generations": config.group_size,
        "max_completion_length": config.max_tokens,
        "loss_type": config.loss,
        "mask_truncated_completions": config.mask_truncated,
    }


def relative_gap(ours: dict, theirs: dict) -> float:
    largest = max(np.abs(each).max() for each in theirs.values())
    return max(np.abs(ours[name] - theirs[name]).max() for name in ours | theirs) / largest


if __name__ == "__main__":
    sys.exit(main())
