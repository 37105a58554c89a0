"""Times every feature, at a usual size and at ten times that, beside a plain script that does the same job.

    scripts/run python scripts/bench_all.py
    scripts/run python scripts/bench_all.py --only status rank gc --size 30000 --before ../other --keep big

Times are CPU seconds of the whole process tree: the least of three runs, or one run that is long or changes
the store. Everything runs without a network, so this needs Linux. Models are tiny, so their rows show fixed
costs. For other tools on real sizes, see bench_executor.py, bench_sweep.py and bench_grpo.py.
"""

import argparse
import contextlib
import csv
import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import made_up_runs
import yaml
from measuring import CommandFailed, Cost, best, isolate

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

WORKLOADS = Path(__file__).with_name("workloads")
LINE = "{:<24}{:>18}{:>8}{:>6}{:>8}{:>6}{:>7}  {}"


class Row(NamedTuple):
    label: str
    cost: Cost
    baseline: str = ""  # A function of workloads/plain.py, and its arguments.
    note: str = ""


@dataclass
class Project:
    """A folder with the workloads, a store and a cache, for one checkout's Python and one size."""

    python: str
    folder: Path
    size: int
    env: dict[str, object]

    def __post_init__(self) -> None:
        shutil.copytree(WORKLOADS, self.folder, dirs_exist_ok=True)
        self.env = self.env | {"XDG_CACHE_HOME": self.folder / "cache"}

    def run(self, command: str, runs: int = 3, **env: object) -> Cost:
        """Time `python COMMAND`."""
        return best([self.python, *command.split()], self.folder, runs, limit=3600, **self.env | env)

    def stepwell(self, command: str, runs: int = 3, **env: object) -> Cost:
        return self.run(f"-m stepwell {command}", runs, **env)

    @contextlib.contextmanager
    def once(self) -> Iterator[bool]:
        """Whether the folder is still to be built. With --keep, an earlier run may have done that."""
        yield not (self.folder / "built").exists()
        (self.folder / "built").touch()

    def remove(self, name: str) -> None:
        shutil.rmtree(self.folder / name, ignore_errors=True)

    def write_sweep(self, **fields: object) -> None:
        (self.folder / "sweep.yaml").write_text(yaml.safe_dump(fields, default_flow_style=None))


class Feature(NamedTuple):
    rows: Callable[[Project], Iterator[Row]]
    usual: int
    unit: str
    folder: str  # Features with the same one share a project.


FEATURES: dict[str, Feature] = {}


def feature[F: Callable[[Project], Iterator[Row]]](
    usual: int, unit: str, folder: str = ""
) -> Callable[[F], F]:
    def register(rows: F) -> F:
        name = rows.__name__.rstrip("_")
        FEATURES[name] = Feature(rows, usual, unit, folder or name)
        return rows

    return register


on_a_store = feature(900, "steps", "script")


@feature(0, "")
def start(project: Project) -> Iterator[Row]:
    yield Row("import executor", project.run("-c __import__('executor')"), "nothing")
    yield Row("--help", project.stepwell("--help"), "nothing")
    yield Row("init", project.stepwell("init starter"), "nothing")
    yield Row("doctor", project.stepwell("doctor", 1), "libraries")


def filled_store(project: Project) -> Iterator[Row]:
    """Run the script, whose members have three warm steps each."""
    project.env["MEMBERS"] = project.size // 3
    with project.once() as is_new:
        if is_new:
            yield Row("script, cold", project.run("experiment.py", 1), f"steps {project.size}")
    for reader in ("sizes", "records", "rank"):  # Or a long command's only run would time the disk.
        project.run(f"plain.py {reader}", 1)


@on_a_store
def script(project: Project) -> Iterator[Row]:
    yield from filled_store(project)
    yield Row("script, cached", project.run("experiment.py"), plain := f"steps {project.size}")
    yield Row("script --dry-run", project.run("experiment.py --dry-run"), plain)
    yield Row("run(), cached", project.run("experiment.py", WITH_RUN=1), plain)
    project.run("experiment.py", 1)  # So that the script's own launch is the latest again.


@on_a_store
def status(project: Project) -> Iterator[Row]:
    yield from filled_store(project)
    project.remove("cache")
    yield Row("status, empty cache", project.stepwell("status", 1), "records")
    yield Row("status", project.stepwell("status"), "records")
    yield Row("status --json", project.stepwell("status --json"), "records")


@on_a_store
def rank(project: Project) -> Iterator[Row]:
    yield from filled_store(project)
    yield Row("rank", project.stepwell("rank outputs --minimize eval/loss"), "rank")


@on_a_store
def gc(project: Project) -> Iterator[Row]:
    yield from filled_store(project)
    yield Row("gc --dry-run", project.stepwell("gc --dry-run"), "sizes")


@on_a_store
def commands(project: Project) -> Iterator[Row]:
    yield from filled_store(project)
    for name in ("path", "show", "logs", "checkpoints", "why", "cancel"):
        yield Row(f"{name} STEP", project.stepwell(f"{name} prepare"), "nothing")
    for words in ("why experiment.py", "keep experiment.py", "gc --keep experiment.py"):
        yield Row(words, project.stepwell(words, 1), "records")
    yield Row("report on a store", project.stepwell("report outputs --minimize eval/loss", 1), "rank")


@feature(150, "members")
def sweep(project: Project) -> Iterator[Row]:
    matrix = {"lr": [(n + 1) / 1e4 for n in range(-(-project.size // 5))], "seed": list(range(5))}
    project.write_sweep(experiment="experiment.py", matrix=matrix, select={"minimize": "eval/loss"})
    with project.once() as is_new:
        if is_new:
            yield Row("sweep, cold", project.stepwell("sweep sweep.yaml", 1), f"steps {2 * project.size}")
    project.remove("cache")
    yield Row("sweep, empty cache", project.stepwell("sweep sweep.yaml", 1), "rank")
    yield Row("sweep, cached", project.stepwell("sweep sweep.yaml"), "rank")
    yield Row("sweep --dry-run", project.stepwell("sweep sweep.yaml --dry-run"), "rank")


@feature(25, "final steps")
def bucket(project: Project) -> Iterator[Row]:
    """Copy a finished store into moto, which notes each request, and each page of a listing."""
    from moto.s3.models import s3_backends
    from moto.server import ThreadedMotoServer

    project.env["MEMBERS"] = project.size
    project.run("experiment.py", 1)
    requests: list[logging.LogRecord] = []
    logging.getLogger("werkzeug").filters = [requests.append]
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    s3, store, name = s3_backends["123456789012"]["aws"], project.folder / "outputs", os.urandom(8).hex()
    s3.create_bucket(name, "us-east-1")
    for path in filter(Path.is_file, store.rglob("*")):
        s3.put_object(name, str(path.relative_to(store)), path.read_bytes())
    env = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "bench")
    env["AWS_ENDPOINT_URL"] = "http://{}:{}".format(*server.get_host_and_port())
    for label in ("bucket, just copied", "bucket, cached"):
        requests.clear()
        cost = project.run(f"experiment.py --store s3://{name}", 1, **env)
        assert f"{3 * project.size + 1:,} cached" in (project.folder / "output.txt").read_text()
        yield Row(label, cost, note=f"{len(requests)} requests")
    server.stop()


@feature(100_000, "rows")
def log(project: Project) -> Iterator[Row]:
    project.remove("outputs")
    yield Row("ctx.log", project.run("chatty.py", 1, ROWS=project.size), f"log {project.size}")


@feature(20, "MB")
def logs(project: Project) -> Iterator[Row]:
    project.run("chatty.py", 1, ROWS=0)
    [file] = project.folder.glob("outputs/chatty-*/1.work/log.txt")
    with file.open("w") as out:
        while (line := out.tell() // 100) < project.size * 10**4:
            text = "INFO step {0} of the run: loss={1:.6f} tokens_per_second={2:.1f} shard=data/{0}.jsonl\n"
            out.writelines(text.format(n, 1 / (n + 1), n % 977 * 1.5) for n in range(line, line + 1000))
    yield Row("logs", project.stepwell("logs chatty", 1), f"lines {file}")


@feature(21, "runs")
def report(project: Project) -> Iterator[Row]:
    with project.once() as is_new:
        if is_new:
            made_up_runs.write_archive(project.folder / "archive", project.size)
    cost, page = project.stepwell("report archive --by lr"), project.folder / "report.html"
    drawn = time_in_browser(page) if project.env.get("BROWSER") else ""
    yield Row("report", cost, "report archive", f"a page of {page.stat().st_size / 1e6:.1f} MB{drawn}")


def time_in_browser(page: Path) -> str:
    from tests.analysis_tests.browser import Page, chromium

    with chromium() as tab:
        start = time.perf_counter()
        opened, loaded = Page(tab, page), time.perf_counter()
        opened.click("paloma loss")
        return (
            f", drawn in {loaded - start:.1f} s, a tab of 16 charts in {time.perf_counter() - loaded:.1f} s"
        )


@feature(2000, "rows")
def compare(project: Project) -> Iterator[Row]:
    project.remove("archive")
    made_up_runs.write_archive(project.folder / "archive", 2, project.size)
    yield Row("compare", project.stepwell(words := "compare archive/run0 archive/run1"), words)


@feature(2000, "rows")
def import_(project: Project) -> Iterator[Row]:
    rows = made_up_runs.rows(project.size)
    with open(project.folder / "history.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    project.remove("archive")
    yield Row("import", project.stepwell("import history.csv --out archive", 1), "convert history.csv")


@feature(3, "runs")
def pull(project: Project) -> Iterator[Row]:
    from tests.wandb_server import WandbServer

    with WandbServer(page_size=50) as server:
        for run in range(project.size):
            server.add(f"run{run}", rows=made_up_runs.rows(200, run), config={"seed": run})
        project.env |= server.env(project.folder / "home") | {"WANDB_MODE": "online"}
        project.remove("archive")
        yield Row("pull", project.stepwell("pull lab/project --out archive", 1), "pull lab/project")


def train(project: Project, recipe: str, steps: int, layers: int = 2, **fields: object) -> Cost:
    """Train a tiny model in an empty store, on new rows for every training step."""
    from tests.posttrain_tests.tiny import build_tiny_model, tiny_pairs, write_rows

    rows = [{"prompt": it["prompt"], "completion": it["chosen"]} for it in tiny_pairs(4 * steps + 8)]
    rows = rows if recipe == "sft" else [{"prompt": row["prompt"]} for row in rows]
    base = {
        "model": build_tiny_model(project.folder / "model", num_hidden_layers=layers),
        "train_data": write_rows(project.folder / "train.jsonl", rows[8:]),
        "val_data": write_rows(project.folder / "val.jsonl", rows[:8]),
        "adapter": {"rank": 4},
    }
    base |= {"batch_size": 4, "steps": steps, "eval_every": steps, **fields}
    project.write_sweep(experiment=f"posttrain:{recipe}", base=base, matrix={"lr": [1e-3]})
    project.remove("outputs")
    project.remove("cache")
    return project.stepwell("sweep sweep.yaml", 1)


@feature(20, "updates")
def sft(project: Project) -> Iterator[Row]:
    yield Row("SFT", train(project, "sft", project.size), "libraries")
    yield Row("preview", project.stepwell("preview sweep.yaml", 1), "libraries")


@feature(4, "updates")
def grpo(project: Project) -> Iterator[Row]:
    fields = {"rewards": ["rewards:length"], "group_size": 4, "max_tokens": 8}
    yield Row("GRPO", train(project, "grpo", project.size, **fields), "libraries")


@feature(2, "layers")
def export(project: Project) -> Iterator[Row]:
    train(project, "sft", 1, layers=project.size)
    yield Row("export", project.stepwell("sweep sweep.yaml --force export --yes", 1), "copy model")
    (project.folder / "input.txt").write_text("red cat\n")
    yield Row("chat", project.stepwell("chat model --max-tokens 32", 1), "libraries")


def measure_feature(name: str, size: int, root: Path, args: argparse.Namespace) -> None:
    def project(side: str, python: str) -> Project:
        folder = root / side / f"{FEATURES[name].folder}-{size}"
        return Project(python, folder, size, {"BROWSER": 1} if args.browser else {})

    earlier: dict[str, Row] = {}
    with contextlib.suppress(CommandFailed):  # That checkout may lack the feature.
        for row in (
            FEATURES[name].rows(project("before", f"{args.before}/.venv/bin/python")) if args.before else ()
        ):
            earlier[row.label] = row
    ours = project("now", sys.executable)
    for label, cost, baseline, note in FEATURES[name].rows(ours):
        notes = [note]
        if baseline:
            plain = ours.run(f"plain.py {baseline}", 1)
            notes.append(f"plain.py {baseline.split()[0]}: {plain.cpu:.2f} s, {plain.cpu / cost.cpu:.2f}×")
        before = ["-"] * 3
        if old := earlier.get(label):
            before = [f"{old.cost.cpu:.2f}", f"{old.cost.megabytes:.0f}", f"{old.cost.cpu / cost.cpu:.1f}×"]
            notes.insert(1, old.note and f"before, {old.note}")
        amount = f"{size:,} {FEATURES[name].unit}" if size else ""
        cells = [f"{cost.cpu:.2f}", f"{cost.megabytes:.0f}", *before, "; ".join(filter(None, notes))]
        print(LINE.format(label, amount, *cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=FEATURES, default=FEATURES, metavar="FEATURE", help=", ".join(FEATURES))
    add(
        "--size",
        nargs="+",
        type=int,
        metavar="N",
        help="in each feature's own unit, in place of its two sizes",
    )
    add("--before", type=os.path.abspath, metavar="CHECKOUT", help="also time this checkout, with its .venv")
    add("--keep", type=os.path.abspath, metavar="FOLDER", help="build stores here, and use those that it has")
    add("--browser", action="store_true", help="also time the report in headless Chromium")
    args = parser.parse_args()
    if args.size and min(args.size) < 3:
        parser.error("--size must be 3 or more")
    if args.before and not os.path.exists(f"{args.before}/.venv/bin/python"):
        parser.error(f"{args.before} has no environment. Run its `scripts/run true` first.")
    isolate()
    print("A ratio over 1 is in favour of this checkout.")
    print(LINE.format("", "size", "CPU s", "MB", "before", "MB", "ratio", "").rstrip())
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.only:
            usual = FEATURES[name].usual
            for size in (args.size or [usual, 10 * usual]) if usual else [0]:
                measure_feature(name, size, Path(args.keep or scratch), args)


if __name__ == "__main__":
    main()
