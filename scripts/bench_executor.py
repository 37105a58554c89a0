"""Measures what the executor itself costs, beside Snakemake, Luigi and Marin's executor.

    uv venv --python 3.12 PEERS
    V=0.2.227.dev40316220070
    uv pip install --python PEERS --compile-bytecode snakemake luigi marin-fray==$V marin-iris==$V jax
    uv pip install --python PEERS --compile-bytecode --no-deps marin-core==$V
    scripts/run python scripts/bench_executor.py --peers PEERS [--members 1000] [--only PART...]

The graph has two shared steps and, for each member, three more in a row. Each writes one small file. Every
tool runs it from nothing (cold) and then again (cached; the best of several), as a program of its own. CPU is
that of the whole process tree, and memory is the tree's largest total, with shared pages counted once (PSS).
All of it runs in a network namespace that has only loopback, so it needs Linux. Marin's own requirements
include a model server, which its executor never imports; hence --no-deps.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from measuring import best, isolate, measure

from stepwell_common.text import table

PROGRAMS = Path(__file__).with_name("executor_workloads")
STEPWELL = [sys.executable, "with_stepwell.py"]
WARM = "Stepwell, warm=True"
HEADINGS = ["cold CPU s", "kernel s", "wall s", "MB", "cached CPU s", "kernel s", "wall s", "MB"]


@contextlib.contextmanager
def new_project() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(shutil.copytree(PROGRAMS, f"{scratch}/project"))


def beside_peers(args: argparse.Namespace) -> None:
    python = f"{args.peers}/bin/python"
    # Left to itself, Snakemake starts another Snakemake for each job, and solves a linear program each round.
    snakemake = "-m snakemake --cores all --force-use-threads --scheduler greedy --quiet all"
    tools = {
        "Stepwell": ("stepwell", sys.executable, "with_stepwell.py"),
        WARM: ("stepwell", sys.executable, "with_stepwell.py"),
        "Luigi": ("luigi", python, "with_luigi.py"),
        "Marin": ("marin-core", python, "with_marin.py"),
        "Snakemake": ("snakemake", python, *snakemake.split()),
    }
    rows, colds, cacheds = [], {}, {}
    for name, (package, *command) in tools.items():
        ask = f"import importlib.metadata as m; print(m.version({package!r}))"
        version = subprocess.check_output([command[0], "-c", ask], text=True).strip()
        with new_project() as folder:
            env = {"MEMBERS": args.members, "MARIN_PREFIX": folder / "outputs"}
            env |= {"WARM": 1} if name == WARM else {}
            cold = colds[name] = measure(command, folder, args.limit, **env)
            if cold.finished:
                made = sum(1 for _ in folder.glob("outputs/**/export.txt"))
                assert made == args.members, f"{name} finished {made} members"
                cacheds[name] = best(command, folder, **env)
        rows.append([name, version, *cold.cells(), *(cacheds[name].cells() if cold.finished else ["-"] * 4)])
    print(f"{args.members:,} members, {3 * args.members + 2:,} steps")
    print(table([["tool", "version", *HEADINGS], *rows]))
    for kind, costs in (("Cold", colds), ("Cached", cacheds)):
        ours, warm = costs.pop("Stepwell"), costs.pop(WARM)
        peer = min(costs, key=costs.__getitem__)
        ratio = f"{'' if costs[peer].finished else 'over '}{costs[peer].cpu / ours.cpu:.2f}"
        print(f"{kind}: the best peer, {peer}, takes {ratio} times Stepwell's CPU.")
        print(f"With warm=True, {costs[peer].cpu / warm.cpu:.2f} times.")


def growth(args: argparse.Namespace) -> None:
    rows = []
    for shape in ("MEMBERS", "DEPTH"):
        for size in (args.members, 10 * args.members):
            steps = 3 * size + 2 if shape == "MEMBERS" else size
            with new_project() as folder:
                cold = measure(STEPWELL, folder, **{shape: size})
                cached = best(STEPWELL, folder, 2, **{shape: size})
            name = f"{size:,} members" if shape == "MEMBERS" else f"a chain of {size:,}"
            each = [f"{1000 * cost.cpu / steps:.2f}" for cost in (cold, cached)]
            rows.append([name, *cold.cells(), *cached.cells(), *each])
    print(table([["graph", *HEADINGS, "cold ms a step", "cached ms a step"], *rows]))


def crowded_store(args: argparse.Namespace) -> None:
    """Five steps of our own, alone and then among others' records and launches."""
    from executor.store.launches import Launch

    commands = {
        "cached run": STEPWELL,
        "stepwell path": [sys.executable, "-m", "stepwell", "path", "tokenize"],
        "stepwell show": [sys.executable, "-m", "stepwell", "show", "tokenize"],
    }
    others, launches = 100 * args.members, 10 * args.members
    with new_project() as folder:
        measure(STEPWELL, folder, MEMBERS=1)
        alone = [best(command, folder, MEMBERS=1) for command in commands.values()]
        alone.append(measure(STEPWELL, folder, MEMBERS=1, FIRST_SEED=1))
        for shard in range(256):
            (records := folder / f"outputs/records/{shard:02x}").mkdir(exist_ok=True)
            (blank := records / ".blank").touch()  # Only their names are ever read.
            for hash in (records.name + os.urandom(31).hex() for _ in range(-(-others // 256))):
                for kind in ("claim", "end", f"made.{hash[:16]}.{hash[-16:]}"):
                    os.link(blank, f"{records}/{hash}.1.{kind}")
        for number in range(launches):
            launch = Launch("other", {os.urandom(32).hex(): ["other", "other"] for _ in range(10)}, [])
            (folder / f"outputs/launches/{10**18 + number}-{number:016}.json").write_bytes(launch.to_bytes())
        crowded = [best(command, folder, MEMBERS=1) for command in commands.values()]
        crowded.append(measure(STEPWELL, folder, MEMBERS=1, FIRST_SEED=2))
    headings = ["5 steps, CPU s", "alone", f"among {others:,} steps of {launches:,} launches"]
    rows = [
        [name, f"{a.cpu:.2f}", f"{b.cpu:.2f}"]
        for name, a, b in zip([*commands, "run with a new seed"], alone, crowded, strict=True)
    ]
    print(table([headings, *rows]))


PARTS = {"peers": beside_peers, "growth": growth, "crowd": crowded_store}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peers", type=os.path.abspath, help="the environment that holds the peers")
    parser.add_argument("--members", type=int, default=1000)
    parser.add_argument("--limit", type=float, default=120, help="seconds that a peer's cold run may take")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    if "peers" in args.only and not args.peers:
        parser.error("name the peers' environment with --peers, or leave them out with --only")
    isolate()
    for part in args.only:
        PARTS[part](args)
        print(flush=True)


if __name__ == "__main__":
    main()
