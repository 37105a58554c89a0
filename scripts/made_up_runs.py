"""Archives for benchmarks. Every row has all 77 metrics at full precision, which is the worst case."""

import functools
import gzip
import json
import math
import random
from pathlib import Path

ROWS, SEEDS = 2000, 3
DPO = (
    "loss",
    "dpo_accuracy",
    "dpo_chosen_reward",
    "dpo_rejected_reward",
    "dpo_margin_policy",
    "dpo_margin_ref",
)
METRICS = [
    *(f"{prefix}/{name}" for prefix in ("train", "eval/val") for name in DPO),
    *(f"lm_eval/paloma/slice{i}/{kind}" for i in range(16) for kind in ("loss", "bpb")),
    *(f"lm_eval/other/slice{i}/{kind}" for i in range(7) for kind in ("loss", "bpb")),
    *(f"lm_eval/{suite}/macro_{kind}" for suite in ("paloma", "other") for kind in ("loss", "bpb")),
    *(f"{prefix}/m{i}" for prefix in ("time", "throughput", "system") for i in range(5)),
]


def rows(count: int, seed: int = 0) -> list[dict[str, float]]:
    noise = random.Random(seed)
    return [
        {"_step": step, "_runtime": 3.1 * step + noise.random()}
        | {name: 0.3 + 0.4 * math.exp(-step / 500) + 0.05 * noise.random() for name in METRICS}
        for step in range(count)
    ]


@functools.cache
def _history(count: int, seed: int) -> tuple[bytes, dict[str, float]]:
    logged = rows(count, seed)
    return gzip.compress("".join(json.dumps(row) + "\n" for row in logged).encode(), 1), logged[-1]


def write_archive(root: Path, runs: int, length: int = ROWS) -> None:
    for index in range(runs):
        folder = root / f"run{index}"
        folder.mkdir(parents=True)
        content, summary = _history(length, index % 7)
        (folder / "history.jsonl.gz").write_bytes(content)
        (folder / "summary.json").write_text(json.dumps(summary))
        (folder / "config.json").write_text(
            json.dumps({"lr": (index // SEEDS + 1) / 1e6, "seed": index % SEEDS})
        )
        (folder / "run_metadata.json").write_text(json.dumps({"id": folder.name, "state": "finished"}))
