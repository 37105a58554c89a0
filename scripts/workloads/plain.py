"""What a one-off script would do in place of each feature: `plain.py FUNCTION [ARGUMENT...]`."""

import json
import os
import shutil
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path


def steps(count: str) -> None:
    """Write a file for each step, unless it exists."""
    for step in range(int(count)):
        if not (file := Path(f"plain/{step}/out.txt")).exists():
            file.parent.mkdir(parents=True)
            file.write_text("out")


def records() -> None:
    """Parse every record of the store."""
    for file in Path("outputs/records").glob("*/*"):
        if file.suffix in (".claim", ".end"):
            json.loads(file.read_bytes())


def sizes() -> None:
    """Add up the sizes of the store's files."""
    print(sum(os.lstat(f"{at}/{name}").st_size for at, _, names in os.walk("outputs") for name in names))


def rank() -> None:
    """Average each run's final loss by its settings."""
    losses = defaultdict(list)
    for run in Path("outputs/runs").iterdir():
        config, summary = (json.loads((run / f"{name}.json").read_bytes()) for name in ("config", "summary"))
        losses[config.get("train", {"config": config})["config"]["lr"]].append(summary["eval/loss"])
    print(sorted((statistics.fmean(each), lr) for lr, each in losses.items()))


def log(rows: str) -> None:
    """Write JSON Lines, each as soon as it is logged."""
    with open("plain.jsonl", "w", buffering=1) as file:
        for row in range(int(rows)):
            metrics = {"train/loss": 1 / (row + 1), "train/lr": 1e-4, "train/tokens": 4096 * row}
            file.write(json.dumps({"step": row, "time": time.time()} | metrics) + "\n")


def lines(path: str) -> None:
    with open(path) as file:
        sys.stdout.writelines(file)


def report(archive: str) -> None:
    """Draw the mean over seeds of each metric."""
    import pandas
    import plotly.graph_objects as go

    runs = [
        pandas.read_json(run / "history.jsonl.gz", lines=True).assign(
            lr=json.loads((run / "config.json").read_text())["lr"]
        )
        for run in Path(archive).iterdir()
    ]
    means = pandas.concat(runs).groupby(["lr", "_step"]).mean()
    with open("plain.html", "w") as page:
        for index, metric in enumerate(name for name in means if not name.startswith("_")):
            curves = [go.Scatter(x=m.index.get_level_values(1), y=m) for _, m in means[metric].groupby("lr")]
            page.write(go.Figure(curves).to_html(full_html=False, include_plotlyjs=index == 0))


def compare(*runs: str) -> None:
    import pandas

    a, b = (pandas.read_json(f"{run}/history.jsonl.gz", lines=True) for run in runs)
    print((a - b).abs().max())


def convert(table: str) -> None:
    import pandas

    pandas.read_csv(table).to_json("plain.jsonl.gz", orient="records", lines=True, double_precision=15)


def pull(project: str) -> None:
    import wandb

    for run in wandb.Api().runs(project):
        Path(f"{run.id}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in run.scan_history()))


def libraries() -> None:
    """Import what any training needs."""
    import jax  # noqa: F401
    import tokenizers  # noqa: F401


def copy(model: str) -> None:
    shutil.copytree(model, "plain", dirs_exist_ok=True)


def nothing() -> None:
    pass


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
