#!/usr/bin/env python
"""Make faults on real clusters. Check that no commit is lost, doubled or wrong, and no process left."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import tests.conftest  # noqa: F401 - it takes this process off the network.
from tests import flaky_fs
from tests.cluster import running_cluster
from tests.faults import SLURM_WEIGHTS, WEIGHTS, FaultRun


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--slurm", action="store_true", help="use Slurm in place of Ray")
    args = parser.parse_args()
    folder, started = Path(tempfile.mkdtemp(prefix="stepwell-faults-")), time.monotonic()
    print(f"Working in {folder}", flush=True)
    env = flaky_fs.install(folder / "faults")
    flags, weights = (["--slurm"], SLURM_WEIGHTS) if args.slurm else ([], WEIGHTS)
    with running_cluster(folder / "cluster", "H100", env=env, flags=flags) as cluster:
        run = FaultRun(cluster, folder, env, args.seed)
        run.run(args.faults, weights)
    print(*(f"{count:4}  {fault}" for fault, count in run.made.most_common()), sep="\n")
    minutes = (time.monotonic() - started) / 60
    print(
        f"{run.made.total()} faults over {run.rounds} rounds in {minutes:.0f} minutes. Every invariant held."
    )


if __name__ == "__main__":
    main()
