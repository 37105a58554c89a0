"""A user's project in a temporary folder, driven through real processes."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
PRELUDE = '''\
import os, signal, sys, time
from dataclasses import dataclass
from pathlib import Path
from executor import *

def note(*words):
    """Tells the test what really executed."""
    with open("notes.txt", "a") as notes:
        notes.write(" ".join(map(str, words)) + "\\n")

def wait_for(name):
    deadline = time.time() + 60
    while not os.path.exists(name) and time.time() < deadline:
        time.sleep(0.02)
'''


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def steps(self):
        return {step["name"]: step for step in self.json["steps"]}

    def column(self, key):
        return {name: step.get(key) for name, step in self.steps.items()}


@dataclass
class Project:
    folder: Path
    env: dict = field(default_factory=dict)
    prelude: str = PRELUDE
    started: list = field(default_factory=list)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def script(self, body, name="experiment.py"):
        return self.write(name, self.prelude + textwrap.dedent(body))

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new))

    def start(self, *argv, **env):
        """Start `python ARGV`."""
        process = subprocess.Popen(
            [sys.executable, *map(str, argv)],
            cwd=self.folder,
            env=os.environ | self.env | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.started.append(process)
        return process

    def finish(self, process, status=0):
        out, err = process.communicate(timeout=300)
        assert status is None or process.returncode == status, f"{out}\n{err}"
        return Finished(process.returncode, out, err)

    def run(self, *flags, script="experiment.py", status=0, **env):
        return self.finish(self.start(script, "--json", *flags, **env), status)

    def stepwell(self, *argv, status=0, **env):
        return self.finish(self.start("-P", "-m", "stepwell", *argv, **env), status)

    def notes(self):
        path = self.folder / "notes.txt"
        return path.read_text().splitlines() if path.exists() else []

    def executed(self):
        """The notes since the last call."""
        notes = self.notes()
        (self.folder / "notes.txt").unlink(missing_ok=True)
        return notes

    def close(self):
        for process in self.started:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            process.communicate()
