"""Launches in this process, for tests of many edits. Steps are committed, but their bodies do not run."""

import importlib.util
import sys
import textwrap
import time
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import pytest

from executor.config.settings import Settings
from executor.driver.dispatch import Dispatch
from executor.driver.reruns.prompt import RerunChoice
from executor.driver.session import Session
from executor.hardware.places import LOCAL, Place
from executor.identity.graph import Graph, steps_in
from executor.store.ledger import Commit
from executor.store.records import Outcome

PRELUDE = """\
import enum, functools, math, os
from collections import OrderedDict
from dataclasses import dataclass
from executor import *
"""
_numbers = count()


@dataclass
class Desk:
    folder: Path
    store: str
    text: str = ""

    def write(self, text):
        """An experiment that defines `steps`."""
        self.text = PRELUDE + textwrap.dedent(text)
        return self

    def edit(self, *changes):
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in self.text
            self.text = self.text.replace(old, new)
        return self

    def session(self, force=(), ask_seconds=600, **answer):
        name = f"desk_{next(_numbers)}"
        (path := self.folder / f"{name}.py").write_text(self.text)
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
            graph = Graph()
            targets = graph.add(steps_in(module.steps))
            settings = Settings(self.store, ask_seconds=ask_seconds)
            session = Session(graph, settings, force, answer=RerunChoice(in_code=True, **answer))
            session.plan(targets)
        finally:
            del sys.modules[name]
        return session

    def whys(self):
        return [row.why for row in self.session().steps.values()]

    def launch(self, seconds=0, only=None, **options):
        """Returns the names of the steps that had to run. Each is on record as having taken `seconds`."""
        with self.session(**options) as session:
            session.register("experiment", [])
            session._record_intent()
            plan, ledger = session.plan(list(session.steps)), session.ledger
            dispatch, ran = Dispatch(session.graph, session.settings, []), []
            for node in (session.graph.nodes[hash] for hash in plan.why):
                if only is None or node.name in only:
                    inputs = {other: plan.commits[other] for other in node.inputs}
                    attempt = session.steps[node.hash].attempts + 1
                    claim = dispatch.job(node.hash, attempt, inputs, Place(LOCAL)).claim
                    ledger.acquire(replace(claim, started=time.time() - seconds, origin=claim.id))
                    ledger.end(claim.ending(Outcome.DONE, result=claim.id))
                    plan.commits[node.hash] = Commit(attempt, claim.id)
                    ran.append(node.name)
            return ran


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The bodies never run, and their module is gone by the time that a job would be packed.
    monkeypatch.setattr("executor.driver.dispatch.CallPickler.pack", lambda *_: b"")
    # A step is not renamed if a loaded module has one of its old name and arguments, as other tests may.
    for name in [name for name in sys.modules if name.startswith("tests.")]:
        monkeypatch.delitem(sys.modules, name)
    return Desk(tmp_path, str(tmp_path / "store"))
