"""Our reading of W&B sweep files, beside W&B's own `sweeps` library."""

import json
import subprocess

import pytest
import yaml

from executor import UsageError
from stepwell.sweep.driver import SweepDriver
from stepwell.sweep.readers.wandb_file import read_wandb
from stepwell_common.yaml_file import read_yaml

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("trainer_env")]

THEIRS = """
import json, sys
from sweeps import RunState, SweepRun, next_runs, stop_runs

def run(n, length):
    return SweepRun(name=str(n), state=RunState.running, sampledHistory=[{"loss": n}] * length)

for config in json.load(sys.stdin):
    runs = filter(None, next_runs(config, [], n=999))
    grid = [{key: it["value"] for key, it in each.config.items()} for each in runs]
    stop_runs(config, [one := run(0, 2)])
    bands = one.early_terminate_info["bands"]
    runs = [run(n, bands[0] + 1) for n in range(12)]
    kept = [count - len(stop_runs(config, runs[:count])) for count in range(1, 13)]
    print(json.dumps([grid, bands[:8], kept]))
"""
CASES = [
    ({"distribution": "q_uniform", "min": 1, "max": 10, "q": 3}, {"min_iter": 3}),
    ({"distribution": "q_uniform", "min": 0, "max": 1, "q": 0.25}, {"min_iter": 1, "eta": 2}),
    ({"distribution": "q_uniform", "min": 0.1, "max": 0.4, "q": 0.1}, {"min_iter": 2, "eta": 2.5}),
    ({"distribution": "q_uniform", "min": -0.3, "max": 0.35, "q": 0.1}, {"max_iter": 27, "s": 2}),
    ({"distribution": "q_uniform", "min": 2, "max": 5}, {"max_iter": 10, "s": 5, "eta": 2}),
    ({"min": -1, "max": 2}, {"max_iter": 100, "s": 3, "eta": 4}),
]


def test_grids_brackets_and_survivors_are_those_of_wandb(project):
    configs = [
        {
            "method": "grid",
            "command": ["true"],
            "metric": {"name": "loss", "goal": "minimize"},
            "early_terminate": {"type": "hyperband", **hyperband},
            "parameters": {"a": parameter, "b": {"values": [5, 6]}, "c": {"value": 7}},
        }
        for parameter, hyperband in CASES
    ]
    lines = subprocess.check_output(
        ["python", "-c", THEIRS], input=json.dumps(configs), env=project.env, text=True
    )
    for config, line in zip(configs, lines.splitlines(), strict=True):
        grid, brackets, kept = json.loads(line)
        file = project.write("sweep.yaml", yaml.safe_dump(config))
        sweep = read_wandb(read_yaml(file, UsageError), {}, [], dry_run=True)
        assert [member.config for member in SweepDriver(sweep).members.all] == list(map(pytest.approx, grid))
        assert [rung.iteration for rung in sweep.halving.rungs[:8]] == brackets
        assert [sweep.halving.num_kept(count) for count in range(1, 13)] == kept
