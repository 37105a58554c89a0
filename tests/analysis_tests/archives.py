"""Made-up runs, written as archives."""

import gzip
import json
import math
import random


def write_run(root, name, rows=(), config=None, summary=None, **metadata):
    """The summary is the last value of each metric, with `summary` on top."""
    folder = root / metadata.pop("folder", name)
    folder.mkdir(parents=True)
    last = {key: value for row in rows for key, value in row.items()}
    about = {"id": folder.name, "name": name, "state": "finished"} | metadata
    (folder / "run_metadata.json").write_text(json.dumps(about))
    (folder / "config.json").write_text(json.dumps(config or {}))
    (folder / "summary.json").write_text(json.dumps(last | (summary or {})))
    if rows:
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / "history.jsonl.gz").write_bytes(gzip.compress(lines.encode(), 1))
    return folder


def history(values, metric="train/loss", steps=None):
    steps = steps or range(len(values))
    return [{"_step": step, "_runtime": 2.0 * step, metric: v} for step, v in zip(steps, values, strict=True)]


def dpo_history(lr, seed, steps=16, pairs=30, evaluations=4):
    """Curves shaped like those of a DPO run whose best learning rate is near 6e-6."""
    noise = random.Random(f"{lr}/{seed}")
    ceiling = 0.9 - 0.09 * math.log(lr / 6e-6) ** 2
    rows = []
    for step in range(steps + 1):
        progress = 1 - math.exp(-4 * step / steps * (lr / 6e-6) ** 0.5)
        loss = math.log(2) * (1 - 0.8 * progress * ceiling)
        accuracy = 0.5 + (ceiling - 0.5) * progress
        row = {"_step": step, "_runtime": 9 + 5.2 * step, "_timestamp": 1.8e9 + 5.2 * step}
        if step:
            row |= {
                "train/loss": loss * math.exp(noise.gauss(0, 0.07)),
                "train/dpo_accuracy": min(1, round(8 * noise.gauss(accuracy, 0.1)) / 8),
                "train/dpo_margin_policy": 20 * progress + noise.gauss(0, 1.5),
                "train/learning_rate": lr * min(4 * step / steps, 1),
                "time/step": noise.gauss(5.2, 0.2),
                "throughput/tokens_per_second": noise.gauss(190, 8),
                "system/peak_memory": 3.1e9 + 2e6 * min(step, 9),
            }
        if step % (steps // evaluations) == 0:
            right = accuracy + (noise.gauss(0, 0.02) if step else 0)
            row |= {
                "eval/val/loss": loss * (1 + 0.02 * progress * noise.gauss(2, 1)),
                "eval/val/loss_stderr": 0.3 * progress / pairs**0.5,
                "eval/val/dpo_accuracy": round(pairs * right) / pairs,
                "eval/val/dpo_chosen_reward": -0.4 * progress + noise.gauss(0, 0.01),
                "eval/val/dpo_rejected_reward": -2.2 * progress,
                "eval/val/pairs": pairs,
                "lm_eval/prose/loss": 2.9 + 1e4 * lr * progress,
                "lm_eval/prose/bpb": 1.02 + 3e3 * lr * progress,
            }
        rows.append(row)
    return rows


def write_sweep(root, rates=(1e-6, 2.5e-6, 5e-6, 1e-5), seeds=(0, 2), **shape):
    for lr in rates:
        for seed in seeds:
            config = {"lr": lr, "seed": seed, "beta": 0.1, "batch_size": 8, "adapter": {"rank": 64}}
            summary = {"fingerprints/val": "9f2c41d07ab3", "before/eval/val/dpo_accuracy": 0.5}
            write_run(
                root, f"lr{lr}_seed{seed}", dpo_history(lr, seed, **shape), config, summary, group="tune_lora"
            )
    return root
