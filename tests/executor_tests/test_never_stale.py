"""A launch gives what plain Python gives, whatever was launched before it, and reruns nothing needlessly."""

import importlib.util
import itertools
import json
import random
import shutil
import sys
from pathlib import Path

import pytest

from tests.executor_tests.patterns import PATTERNS
from tests.project import Project

CASES = Path(__file__).parents[3] / "shared" / "cases" / "staleness.py"
IMPORTS = """\
import argparse, csv, enum, functools, glob, json, linecache, os, runpy, subprocess, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
"""
# What `executor` means in plain Python: each target is computed from nothing, in a process of its own.
PLAIN = """
import functools, json, os, pathlib, tempfile, types

def step(body):
    return lambda *arguments: functools.partial(call, body, arguments)

def call(body, arguments):
    inputs = [each() if isinstance(each, functools.partial) else each for each in arguments]
    out = pathlib.Path(tempfile.mkdtemp(dir=".."))
    return types.SimpleNamespace(path=out, result=body(types.SimpleNamespace(out=out), *inputs))

def main(targets):
    for target in targets:
        if not os.fork():
            print(json.dumps([target.args[0].__name__, target().result]), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
"""
# The ways to hand the value to the last step: none, a result, an output's file, a file outside the store.
CHAINS = [
    "@step\ndef last_N(ctx): return {value}\nTARGETS.append(last_N())",
    "@step\ndef first_N(ctx): return {value}\n"
    "@step\ndef last_N(ctx, first): return first.result\nTARGETS.append(last_N(first_N()))",
    "@step\ndef first_N(ctx): (ctx.out / 'v').write_text(repr(({value})))\n"
    "@step\ndef last_N(ctx, first): return (first.path / 'v').read_text()\nTARGETS.append(last_N(first_N()))",
    "@step\ndef first_N(ctx): return bool(Path('made_N').write_text(repr(({value}))))\n"
    "@step\ndef last_N(ctx, first): return Path('made_N').read_text()\nTARGETS.append(last_N(first_N()))",
]


class Generated:
    """A project with one chain of steps for each of some patterns."""

    def __init__(self, project, names, rng):
        self.project, self.rng = project, rng
        self.shapes = {name: (rng.choice(CHAINS), rng.random() < 0.5) for name in names}
        self.written = []

    def write(self, values, noise=""):
        files, env, script = {}, {}, f"{IMPORTS}from executor import main, step\nTARGETS = []\n"
        for name, (chain, is_in_a_module) in self.shapes.items():
            pattern = PATTERNS[name]

            def fill(text, name=name):
                return text.replace("_N", suffix(name)).replace("VALUE", str(values[name]))

            files |= {fill(file): fill(text) for file, text in pattern.files.items()}
            env |= {fill(variable): fill(text) for variable, text in pattern.env.items()}
            code = fill(f"{pattern.top}\ndef value_N(): return {pattern.expression}\n")
            if is_in_a_module:
                files[fill("part_N.py")], code = IMPORTS + code, fill("from part_N import value_N\n")
            script += f"{code}{fill(chain.format(value='value_N()'))}\n"
        files["experiment.py"] = f"{script}main(TARGETS)\n"
        for path in self.written:
            path.unlink()
        self.written = [
            self.project.write(file, noise + text if file.endswith(".py") else text)
            for file, text in files.items()
        ]
        self.project.env = env | {"PYTHONDONTWRITEBYTECODE": "1"}

    def make_harmless_edits(self, values):
        """Every file is written anew, too."""
        self.write(values, self.rng.choice(["# A comment.\n", "\n\n", "'''A docstring.'''\n"]))
        self.project.edit("experiment.py", "main(TARGETS)", "def unused(): ...\nmain(TARGETS)")
        self.project.edit("experiment.py", "TARGETS = []", "TARGETS = []\nprint('Hello', file=sys.stderr)")
        self.project.write("README.md", str(self.rng.random()))
        self.project.env |= {"UNREAD": str(self.rng.random()), "CUDA_VISIBLE_DEVICES": ""}

    def launch(self):
        """Check every result against plain Python's. Returns the patterns whose steps ran."""
        steps = self.project.run("--yes", "--workers", "2").steps
        assert {name: step["result"] for name, step in steps.items() if "last" in name} == self._plain()
        ran = {name.partition("_")[2] for name, step in steps.items() if step["state"] != "cached"}
        return {name for name in self.shapes if suffix(name)[1:] in ran}

    def _plain(self):
        copy = Project(self.project.folder.with_name("plain"), self.project.env)
        shutil.rmtree(copy.folder, ignore_errors=True)
        shutil.copytree(self.project.folder, copy.folder, ignore=shutil.ignore_patterns("outputs", "made_*"))
        copy.write("executor.py", PLAIN)
        return dict(map(json.loads, copy.run().out.splitlines()))


def suffix(name):
    return f"_{list(PATTERNS).index(name)}"


def hold_against_plain_python(project, names, rng, rounds):
    generated, history = Generated(project, names, rng), [dict.fromkeys(names, 1)]
    generated.write(history[0])
    assert generated.launch() == set(names)
    for value in range(2, 2 + rounds):
        edited = rng.sample(names, len(names) * 3 // 4)
        history.append(history[-1] | dict.fromkeys(edited, value))
        generated.write(history[-1])
        ran = generated.launch()
        assert ran == set(edited) or any(PATTERNS[name].is_shared for name in edited)
        generated.make_harmless_edits(history[-1])
        assert not generated.launch()
    generated.write(rng.choice(history[:-1]))
    assert not generated.launch()


@pytest.mark.parametrize("seed", range(3))
def test_every_pattern_gives_what_plain_python_gives(project, seed):
    hold_against_plain_python(project, list(PATTERNS)[seed::3], random.Random(seed), rounds=1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_random_projects_give_what_plain_python_gives(project, seed):
    rng = random.Random(seed)
    hold_against_plain_python(project, rng.sample(list(PATTERNS), 12), rng, rounds=3)


def shared_cases(before=None):
    if not CASES.exists():
        return [pytest.param(None, None, marks=pytest.mark.skip("../shared/cases is absent"))]
    spec = importlib.util.spec_from_file_location("staleness", CASES)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    cases = itertools.takewhile(lambda case: case.name != before, module.CASES)
    return [pytest.param(module.fault, case, id=case.name) for case in cases]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "case"), shared_cases())
def test_the_shared_cases(fault, case):
    assert fault(case) is None
