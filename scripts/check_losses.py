"""Trains a tiny random model for 10 steps with each loss, here and with TRL, and compares the curves.

    scripts/run python scripts/check_losses.py PEER_PYTHON

PEER_PYTHON is the interpreter of another environment, with torch, transformers, peft and trl. TRL gets
Stepwell's starting adapter and its order of batches, and tokenizes the chats itself.
"""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tests.conftest  # noqa: F401  (keeps this process and the peer away from outside hosts)
from posttrain import dpo
from posttrain.planning.schedule import Schedule
from scripts.trainers import measure
from tests.posttrain_tests import tiny
from tests.posttrain_tests.histories import curve
from tests.posttrain_tests.stand_in import Bench

TOLERANCE, STEPS = 1e-3, 10
_SIMPO = {"beta": 2.5, "simpo_gamma": 1.375, "label_smoothing": 0.1}
_ADAM = {"adam_beta1": 0.8, "adam_beta2": 0.95, "adam_epsilon": 1e-4}
# Stepwell's settings, TRL's trainer, and its settings.
CASES = {
    **{
        name: ({"loss": name}, "dpo", {"loss_type": [name]})
        for name in ("sigmoid", "hinge", "ipo", "sigmoid_norm", "apo_zero", "sft")
    },
    "robust": (
        {"loss": "robust", "label_smoothing": 0.2},
        "dpo",
        {"loss_type": ["robust"], "label_smoothing": 0.2},
    ),
    "sigmoid + sft": (
        {"loss": {"sigmoid": 1, "sft": 0.5}},
        "dpo",
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]},
    ),
    # TRL's sigmoid ignores label_smoothing, and its robust loss is the same mix with the other sign:
    # smoothing by e is 2(1 - e) sigmoid - (1 - 2e) robust.
    "smoothed sigmoid": (
        {"label_smoothing": 0.2},
        "dpo",
        {"loss_type": ["sigmoid", "robust"], "loss_weights": [1.6, -0.6], "label_smoothing": 0.2},
    ),
    "simpo": ({"loss": "simpo", **_SIMPO}, "cpo", {"loss_type": "simpo", "cpo_alpha": 0, **_SIMPO}),
    "orpo": ({"loss": "orpo"}, "orpo on answers", {}),
    "orpo, TRL unchanged": ({"loss": "orpo"}, "orpo", {}),
    "Adam's settings": (_ADAM, "dpo", _ADAM),
}
EXPECTED_TO_DIFFER = {"orpo, TRL unchanged"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer_python")
    python = parser.parse_args().peer_python

    with tempfile.TemporaryDirectory() as scratch:
        bench, folder, pairs = Bench(scratch), Path(scratch), tiny.tiny_pairs()
        validation = tiny.write_rows(folder / "val.jsonl", tiny.tiny_pairs(4, seed=1))
        config = replace(tiny.tiny_config(scratch), val_data=validation, lm_eval=None, steps=STEPS, warmup=0)
        schedule = Schedule(dpo(config).train.arguments["training"], len(pairs))
        job = {
            "model": config.model,
            # A run with no learning rate ends with the adapter that it started with.
            "adapter": str(bench(dpo(replace(config, lr=0, steps=1)).export).path / "adapter"),
            "rows": [as_chat(pairs[n]) for step in range(1, STEPS + 1) for n in schedule.batch(step)],
            "shared": {
                "learning_rate": config.lr,
                "max_steps": STEPS,
                "per_device_train_batch_size": config.batch_size,
            },
            "cases": {name: theirs for name, (_, *theirs) in CASES.items()},
        }
        (folder / "losses.json").write_text(json.dumps(job))
        peer = Path(__file__).with_name("trainers") / "trl_losses.py"
        measure([os.path.abspath(python) if os.sep in python else python, str(peer.resolve())], folder)

        agreed = True
        print(f"{'loss':<22}{'first':>10}{'last':>10}  largest difference from TRL")
        for name, theirs in json.loads((folder / "curves.json").read_text()).items():
            history = bench(dpo(replace(config, **CASES[name][0])).train).history
            ours = [loss for _, loss in curve(history, "train/loss")]
            gap = max(abs(our - their) for our, their in zip(ours, theirs, strict=True))
            print(f"{name:<22}{ours[0]:10.4f}{ours[-1]:10.4f}  {gap:.1e}")
            agreed &= (gap < TOLERANCE) != (name in EXPECTED_TO_DIFFER)
    return 0 if agreed else 1


def as_chat(pair: dict[str, str]) -> dict:
    return {
        part: [{"role": "user" if part == "prompt" else "assistant", "content": text}]
        for part, text in pair.items()
    }


if __name__ == "__main__":
    sys.exit(main())
