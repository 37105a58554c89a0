"""Measures how much of an SFT stage's gain a DPO stage in bfloat16 starts with, on the default model.

    scripts/run python scripts/check_stages.py

The gain is the fall in held-out cross-entropy. The second stage's is read from the log-probs that its policy
and its reference give to the same answers, which are the chosen ones.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from executor import Source
from posttrain import Compute, DpoConfig, Holdout, SftConfig, dpo, evaluate, sft
from posttrain.data.token_cache import open_datasets
from posttrain.objectives import scores
from tests.posttrain_tests.stand_in import Bench

DATA = str(Path(__file__).parents[1] / "experiments/tune_lora/friendly_answers.jsonl")
SHARED = {"train_data": DATA, "holdout": Holdout(fraction=0.2), "lm_eval": None, "eval_every": 1000}
LEAST_KEPT = 0.9


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        bench, first = Bench(scratch), sft(SftConfig(**SHARED, steps=6))
        exported, result = bench(first.export), bench(first.eval).result
        gain = result["before"]["eval/val/loss"] - result["eval/val/loss"]
        print(f"SFT in float32 gains {gain:.4f} nats per token. Its export says {exported.result}.")

        def cast_loss(model) -> float:
            return bench(evaluate(model, first.tokenize, compute=Compute("bfloat16"))).result["eval/val/loss"]

        base = cast_loss(first.train.arguments["model"])
        skipped = shutil.ignore_patterns("all_adapters")
        merged = shutil.copytree(exported.path / "merged", Path(scratch, "weights"), ignore=skipped)
        print(f"Its merged weights, cast to bfloat16, keep {(base - cast_loss(Source(merged))) / gain:.0%}.")

        # With no learning rate, the stage's own evaluation scores the policy that it starts from.
        config = DpoConfig(**SHARED, model=first.export, precision="bfloat16", lr=0, steps=1)
        second = bench(dpo(config))
        sets = {"val": open_datasets(second.tokenize.path)["val"]}
        kept = []
        for name, step, label in [
            ("reference", second.reference, scores.REFERENCE),
            ("policy", second.train, scores.AFTER),
        ]:
            chosen = scores.find([step.path], label, sets)["val"][:, 0]
            kept.append((base + chosen.sum(dtype=np.float64) / sets["val"].answer_lengths[:, 0].sum()) / gain)
            print(f"The {name} of DPO in bfloat16 keeps {kept[-1]:.0%}.")
    return 0 if min(kept) > LEAST_KEPT else 1


if __name__ == "__main__":
    sys.exit(main())
