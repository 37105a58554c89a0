"""Times GRPO's updates here and in TRL's GRPOTrainer, one after the other, with the same rewards.

    scripts/run python scripts/bench_grpo.py PEER_PYTHON [--task capitals|long]

PEER_PYTHON is the interpreter of another environment, with torch, transformers, peft and trl. An update is
sampling, rewards, the gradient and the optimizer's step. The first may compile, and is not in the mean.
Each trainer samples its own answers, so their lengths are shown. Memory is the peak of all processes.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import mean

import yaml

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tests.conftest  # noqa: F401  (keeps this process and the peer away from outside hosts)
from scripts.trainers import Cost, measure, with_fast_mkl
from tests.posttrain_tests.histories import curve, history
from tests.posttrain_tests.tiny import write_rows
from tests.project import ROOT

PROMPTS, GROUP_SIZE, RANK, LR = 4, 8, 16, 2e-4
TASKS = {
    "capitals": {"rewards": ["correct", "stops"], "max_tokens": 24, "steps": 20},
    "long": {"rewards": ["varied"], "max_tokens": 128, "steps": 3},
}
_REWARDS = ROOT / "scripts/trainers/grpo_rewards.py"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer_python")
    parser.add_argument("--task", choices=TASKS, default="capitals")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder"
    )
    parser.add_argument("--steps", type=int, help="20 for capitals, and 3 for long")
    parser.add_argument("--trl-micro-batch", type=int, default=8, help="answers in one of TRL's passes")
    args = parser.parse_args()

    task = TASKS[args.task] | ({"steps": args.steps} if args.steps else {})
    model, rows = model_folder(args.model), prompts(args.task)
    python = os.path.abspath(args.peer_python) if os.sep in args.peer_python else args.peer_python
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        runs = {
            "Stepwell": run_stepwell(model, task, rows, Path(ours)),
            "TRL": run_trl(model, task, rows[:-2], Path(theirs), python, args.trl_micro_batch),
        }
    print(f"{'':<10}{'update':>10}{'first':>10}{'whole run':>12}{'memory':>10}{'length':>8}  reward")
    for name, (curves, cost) in runs.items():
        first, *rest = curves["seconds"]
        gigabytes = cost.peak_bytes / 1e9
        print(
            f"{name:<10}{mean(rest):8.2f} s{first:8.2f} s{cost.seconds:10.0f} s{gigabytes:7.2f} GB"
            f"{mean(curves['lengths']):8.1f}  {curves['rewards'][0]:.2f} to {curves['rewards'][-1]:.2f}"
        )
    ours_seconds, their_seconds = (mean(curves["seconds"][1:]) for curves, _ in runs.values())
    print(f"An update is {their_seconds / ours_seconds:.1f} times as fast. Only Stepwell evaluates.")
    return 0


def model_folder(model: str) -> str:
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return os.path.abspath(model)
    return snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"], ignore_patterns="*/*")


def prompts(task: str) -> list[dict]:
    """Return the capitals, or prompts of about 300 tokens that share only the template's preamble."""
    rows = list(map(json.loads, (ROOT / "experiments/capitals.jsonl").read_text().splitlines()))
    if task == "capitals":
        return rows
    facts = [f"{row['prompt']} {row['answer']}." for row in rows] * 2
    request = "\n\nWrite a long story about a traveller who visits every one of these cities."
    return [{"prompt": " ".join(facts[n : n + 28]) + request} for n in range(len(rows))]


def run_stepwell(model: str, task: dict, rows: list[dict], folder: Path) -> tuple[dict, Cost]:
    (folder / _REWARDS.name).write_text(_REWARDS.read_text())
    base = task | {
        "model": model,
        "train_data": write_rows(folder / "train.jsonl", rows[:-2]),
        "val_data": write_rows(folder / "val.jsonl", rows[-2:]),
        "rewards": [f"{_REWARDS.stem}:{name}" for name in task["rewards"]],
        "batch_size": PROMPTS,
        "group_size": GROUP_SIZE,
        "adapter": {"rank": RANK},
        "eval_every": task["steps"],
        "eval_samples": 1,
        "lm_eval": None,
    }
    matrix = {"experiment": "posttrain:grpo", "base": base, "matrix": {"lr": [LR]}}
    (folder / "sweep.yaml").write_text(yaml.safe_dump(matrix | {"select": {"maximize": "eval/val/reward"}}))
    flags = ["--store", "store", "--local", "--json"]
    cost = measure([sys.executable, "-m", "stepwell", "sweep", "sweep.yaml", *flags], folder)
    [train] = [
        s for s in json.loads((folder / "stdout").read_text())["steps"] if s["function"] == "train_grpo"
    ]
    logged = history(folder / "store", train["hash"])
    names = {"seconds": "time/step", "rewards": "train/reward", "lengths": "train/completions/mean_length"}
    return {key: [value for _, value in curve(logged, name)] for key, name in names.items()}, cost


def run_trl(
    model: str, task: dict, rows: list[dict], folder: Path, python: str, micro_batch: int
) -> tuple[dict, Cost]:
    settings = {
        "learning_rate": LR,
        "max_steps": task["steps"],
        "max_completion_length": task["max_tokens"],
        "num_generations": GROUP_SIZE,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": PROMPTS * GROUP_SIZE // micro_batch,
        "scale_rewards": "none",
    }
    job = {"model": model, "rank": RANK, "rows": rows, "settings": settings, "rewards": task["rewards"]}
    (folder / "grpo.json").write_text(json.dumps(job | {"rewards_file": str(_REWARDS)}))
    cost = measure(with_fast_mkl([python, str(_REWARDS.with_name("trl_grpo.py"))], folder), folder)
    return json.loads((folder / "result.json").read_text()), cost


if __name__ == "__main__":
    sys.exit(main())
