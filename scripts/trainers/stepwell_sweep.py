"""Runs a job with `stepwell sweep`, at its default settings, and reads what the store recorded."""

import json
import sys
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

import yaml

from scripts.trainers import Cost, Job, Member, measure
from tests.posttrain_tests.histories import history as read_history

LIBRARIES = ("stepwell", "jax")

type History = list[dict]


def run(job: Job, folder: Path) -> tuple[list[Member], Cost, dict]:
    matrix = {
        "experiment": f"posttrain:{job.method}",
        "base": {
            "model": job.model,
            "train_data": job.train,
            "val_data": job.held_out,
            "adapter": {"rank": job.rank, "target_modules": list(job.target_modules)},
            "batch_size": job.batch_size,
            "steps": job.steps,
            "precision": job.precision,
            **({"beta": job.beta} if job.method == "dpo" else {}),
            "weight_decay": job.weight_decay,
            "warmup": 0,
            "eval_every": job.steps,
            "lm_eval": None,
        },
        "matrix": {"lr": sorted({lr for lr, _ in job.members}), "seed": sorted({s for _, s in job.members})},
        "select": {"minimize": "eval/val/loss"},
    }
    (folder / "sweep.yaml").write_text(yaml.safe_dump(matrix))
    flags = ["--store", "store", "--local", "--json"]
    cost = measure([sys.executable, "-m", "stepwell", "sweep", "sweep.yaml", *flags], folder)

    sweep = json.loads((folder / "stdout").read_text())
    steps = {step["hash"]: step for step in sweep["steps"]}
    by_setting = {(each["config"]["lr"], each["config"]["seed"]): each for each in sweep["members"]}
    members, histories = [], []
    for setting in job.members:
        own = {steps[hash]["function"]: steps[hash] for hash in by_setting[setting]["steps"]}
        history = read_history(folder / "store", own[f"train_{job.method}"]["hash"])
        evaluated = own["evaluate"]["result"]
        histories.append(history)
        members.append(
            Member(
                losses=_curve(history, "train/loss"),
                seconds=_curve(history, "time/step"),
                held_out_loss=evaluated["eval/val/loss"],
                reference_margin=evaluated.get("eval/val/dpo_margin_ref"),
                exports=[str(folder / own["export"]["path"] / name) for name in ("adapter", "merged")],
                scored_tokens=own["cache_stats"]["result"]["sets"]["val"]["answer_tokens"],
            )
        )
    return members, cost, _figures(histories)


def _figures(histories: list[History]) -> dict:
    """What only Stepwell records. Lists are in the order in which the members ran."""
    histories = sorted(histories, key=lambda history: _updates(history)[0]["_timestamp"])
    updates = list(map(_updates, histories))
    steady = [row for rows in updates for row in rows[1:]]
    return {
        "flops_per_second": median(row["throughput/flops"] / row["time/step"] for row in steady),
        "padding": mean(row["throughput/padding"] for rows in updates for row in rows),
        "compilations": [max(_curve(history, "time/compilations")) for history in histories],
        "compile_seconds": [max(_curve(history, "time/compile")) for history in histories],
        # A step's row is stamped when the step ends.
        "gaps": [
            later[0]["_timestamp"] - later[0]["time/step"] - earlier[-1]["_timestamp"]
            for earlier, later in pairwise(updates)
        ],
        "evaluation_seconds": [_curve(history, "time/eval")[-1] for history in histories],
    }


def _updates(history: History) -> History:
    return [row for row in history if "time/step" in row]


def _curve(history: History, name: str) -> list[float]:
    return [row[name] for row in history if name in row]
