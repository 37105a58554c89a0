"""Times `stepwell report` on made-up archives, beside a plain pandas and Plotly script.

    scripts/run python scripts/bench_report.py [--runs 21 210] [--browser]

Every run has 2,000 rows, and every row all 77 metrics at full precision, which is the worst case: real
evaluations are logged far less often. The peer does what a one-off script would: it reads each history
with pandas, takes means over seeds and writes a Plotly figure for each metric. It runs at the first
size only. Each program is a process of its own, so its time includes starting Python.
"""

import argparse
import gzip
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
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
PEER = """
import json, sys, pathlib, pandas, plotly.graph_objects as go
runs = [
    pandas.read_json(run / "history.jsonl.gz", lines=True).assign(
        lr=json.loads((run / "config.json").read_text())["lr"])
    for run in pathlib.Path(sys.argv[1]).iterdir()
]
means = pandas.concat(runs).groupby(["lr", "_step"]).mean()
with open(sys.argv[2], "w") as page:
    for i, metric in enumerate(name for name in means if not name.startswith("_")):
        lines = [go.Scatter(x=m.index.get_level_values(1), y=m) for _, m in means[metric].groupby("lr")]
        page.write(go.Figure(lines).to_html(full_html=False, include_plotlyjs=i == 0))
"""


def history(seed: int) -> tuple[bytes, dict[str, float]]:
    noise = random.Random(seed)
    rows = [
        {"_step": step, "_runtime": 3.1 * step + noise.random()}
        | {name: 0.3 + 0.4 * math.exp(-step / 500) + 0.05 * noise.random() for name in METRICS}
        for step in range(ROWS)
    ]
    return gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode(), 1), rows[-1]


def write_archive(root: Path, runs: int, histories: list[tuple[bytes, dict[str, float]]]) -> None:
    for index in range(runs):
        folder = root / f"run{index}"
        folder.mkdir(parents=True)
        content, summary = histories[index % len(histories)]
        (folder / "history.jsonl.gz").write_bytes(content)
        (folder / "summary.json").write_text(json.dumps(summary))
        (folder / "config.json").write_text(
            json.dumps({"lr": (index // SEEDS + 1) / 1e6, "seed": index % SEEDS})
        )
        (folder / "run_metadata.json").write_text(json.dumps({"id": folder.name, "state": "finished"}))


def measure(label: str, command: list[str], page: Path) -> float:
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"{label} failed")
    print(
        f"{label:28} {seconds:6.1f} s  {usage.ru_utime + usage.ru_stime:6.1f} s of CPU  "
        f"{usage.ru_maxrss / 1e3:5.0f} MB of memory  {page.stat().st_size / 1e6:5.1f} MB page"
    )
    return seconds


def time_in_browser(page: Path) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.analysis_tests.browser import Page, chromium

    with chromium() as tab:
        start = time.perf_counter()
        opened = Page(tab, page)
        loaded = time.perf_counter()
        opened.click("paloma loss")
        switch = time.perf_counter() - loaded
        print(f"{'':28} first tab drawn in {loaded - start:.1f} s, a tab of 16 charts in {switch:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, nargs="+", default=[21, 210])
    parser.add_argument("--browser", action="store_true", help="also time the page in headless Chromium")
    args = parser.parse_args()
    histories = [history(seed) for seed in range(7)]
    print(f"{ROWS} rows, {len(METRICS)} metrics, load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    for runs in args.runs:
        with tempfile.TemporaryDirectory() as scratch:
            archive, page = Path(scratch, "archive"), Path(scratch, "report.html")
            write_archive(archive, runs, histories)
            command = ["stepwell", "report", str(archive), "--by", "lr", "--out", str(page)]
            ours = measure(f"stepwell report, {runs} runs", command, page)
            if args.browser:
                time_in_browser(page)
            if runs == args.runs[0]:
                peer = measure(
                    "pandas and Plotly", [sys.executable, "-c", PEER, str(archive), str(page)], page
                )
                print(f"{'':28} the peer takes {peer / ours:.1f} times as long")


if __name__ == "__main__":
    main()
