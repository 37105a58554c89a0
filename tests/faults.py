"""A seeded run of faults against real clusters, and the invariants that must survive it."""

import contextlib
import hashlib
import json
import random
import subprocess
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import psutil

from tests.cluster import CENTRAL, EAST, Cluster
from tests.flaky_fs import MOMENTS
from tests.project import is_gone, until

STEPS = 12
SETTINGS = "lease_seconds = 8\ncheckpoint_seconds = 0\ncooldown_seconds = 3\nstart_seconds = 45"
EXPERIMENT = f"""
import hashlib

@dataclass(frozen=True)
class Config:
    round: int = 0

@step
def produce(ctx, seed: str):
    (ctx.out / "data").write_text(seed * 1000)

@step
def train(ctx, data):
    last = ctx.last_checkpoint
    state = ((last.path / "state") if last else (data.path / "data")).read_text()
    for n in range(last.step + 1 if last else 1, {STEPS} + 1):
        state = hashlib.sha256(f"{{state}}{{n}}".encode()).hexdigest()
        time.sleep(0.25)
        ctx.log({{"n": n}}, step=n)
        ctx.progress(n, {STEPS})
        if ctx.checkpoint_due:
            with ctx.checkpoint(n) as folder:
                (folder / "state").write_text(state)
    (ctx.out / "state").write_text(state)

@step
def consume(ctx, trained):
    return (trained.path / "state").read_text()

def build(config):
    def chain(name, first, last):
        data = produce(name).options(resources=Resources(regions=first))
        return consume(train(data)).options(name=name, resources=Resources(regions=last))
    n = config.round
    return [chain(f"{{n}}a", "{CENTRAL}", "{EAST}"), chain(f"{{n}}b", "{EAST}", "{CENTRAL}")]

main(build, Config())
"""
# Starting a machine is what takes the time, so the faults that end one are the rarest.
WEIGHTS = {
    "kill a worker": 10,
    "freeze a worker": 4,
    "storage errors": 10,
    **{f"kill {moment}": 4 for moment in MOMENTS},
    "kill the coordinator": 2,
    "freeze the coordinator": 2,
    "kill a node": 1,
    "freeze a node": 1,
    "kill a head": 0.5,
    "freeze a head": 1,
}
SLURM_WEIGHTS = {
    **{fault: weight for fault, weight in WEIGHTS.items() if not fault.endswith(("node", "head"))},
    "preempt a batch job": 3,
    "requeue a batch job": 3,
    "cancel a batch job": 3,
    "kill an agent": 3,
    "freeze an agent": 2,
    "freeze slurmctld": 1,
}
# A word in the command of each kind of process.
COMMANDS = {"a worker": "local.serve", "an agent": "executor.backends.slurm", "slurmctld": "slurmctld"}


def expected(name):
    state = name * 1000
    for n in range(1, STEPS + 1):
        state = hashlib.sha256(f"{state}{n}".encode()).hexdigest()
    return state


@dataclass
class FaultRun:
    cluster: Cluster
    folder: object
    env: dict
    seed: int = 0
    made: Counter = field(default_factory=Counter)
    rounds: int = 0

    def __post_init__(self):
        self.rng = random.Random(self.seed)
        self.project = self.cluster.project(
            self.folder / "project", SETTINGS, f"flaky://{self.folder}/stores"
        )
        settings, _, region = (self.project.folder / "stepwell.toml").read_text().partition("[regions.slurm]")
        if region:  # Two regions share the one Slurm, each with its own store.
            both = [f"[regions.{name}]{region.replace('s/slurm', f's/{name}')}" for name in (CENTRAL, EAST)]
            self.project.write("stepwell.toml", settings + "".join(both))
        self.project.env = self.env
        self.project.script(EXPERIMENT)
        self.arms = type(self.folder)(self.env["FLAKY_FAULTS"])
        self.to_undo = []
        self.launch = None

    def run(self, faults, weights=WEIGHTS):
        """Make each kind of fault once and the rest at random, over as many rounds as that takes."""
        self.due = [
            *weights,
            *self.rng.choices(list(weights), list(weights.values()), k=max(0, faults - len(weights))),
        ]
        self.rng.shuffle(self.due)
        try:
            while self.due or self._armed():
                self._round()
                self.rounds += 1
                print(
                    f"round {self.rounds}: {self.made.total() - len(self._armed())} faults made", flush=True
                )
            self._undo(everything=True)
            until(lambda: not self._processes("local.serve", "ray.agent", COMMANDS["an agent"]), seconds=180)
        finally:
            self._undo(everything=True)
            self.project.close()
        self._check_records()

    def _round(self):
        self.launch = None
        while True:
            if self.launch is None:
                self.launch = self.project.start("experiment.py", "--json", f"round={self.rounds}")
            time.sleep(self.rng.uniform(0.5, 2))
            self._undo()
            if self.launch.poll() is not None:
                finished, self.launch = self.project.finish(self.launch, status=None), None
                if finished.status == 0:
                    break
                # A launch may die of a fault, or give up on a step that faults keep from getting anywhere.
                excused = (
                    finished.status in (-9, 137)
                    or "Gave up after" in finished.err
                    or "No region can" in finished.err
                )
                assert excused, finished.err
            elif self._processes("local.serve"):
                fault = next((fault for fault in self.due if self._make(fault)), None)
                if fault:
                    self.due.remove(fault)
                    self.made[fault] += 1
        for name in (f"{self.rounds}a", f"{self.rounds}b"):
            assert finished.steps[name]["result"] == expected(name)

    def _make(self, fault):
        """Returns whether the fault could be made just now."""
        action, _, what = fault.partition(" ")
        region = self.rng.choice([CENTRAL, EAST])
        if what in MOMENTS or fault == "storage errors":
            flag = self.arms / (f"kill-{what}" if what in MOMENTS else "outage")
            if flag.exists():
                return False
            flag.touch()
            if what not in MOMENTS:
                self._later(1.5, flag.unlink)
        elif what == "a batch job":
            is_frozen = any(is_machine for _, _, is_machine in self.to_undo)
            return not is_frozen and self._disturb_a_batch_job(action)
        elif what in (*COMMANDS, "the coordinator"):
            victims = (
                self._processes(COMMANDS[what])
                if what in COMMANDS
                else psutil.Process(self.launch.pid).children()
            )
            try:
                victim = self.rng.choice(victims)
                victim.kill() if action == "kill" else victim.suspend()
            except (IndexError, psutil.Error):
                return False
            self._later(self.rng.uniform(2, 14), victim.resume, what == "slurmctld")
        elif any(is_machine for _, _, is_machine in self.to_undo):
            return False
        else:
            node = "head" if what == "a head" else "H100"
            if action == "freeze":
                self.cluster.command("--freeze", region, "--node", node)
                self._later(self.rng.uniform(4, 14), lambda: self._thaw(region, node), True)
            else:
                self.cluster.command(
                    *(["--kill", region] if node == "head" else ["--preempt", region, "--node", node])
                )
                self._later(3, lambda: self.cluster.command("--revive", region), True)
        return True

    def _disturb_a_batch_job(self, action):
        jobs = self.cluster.slurm(
            "squeue", "--noheader", "--states=running", "--partition=main", "--format=%i"
        )
        if not jobs:
            return False
        if action == "preempt":
            self.cluster.preempt_slurm()
            return True
        command = ["scancel"] if action == "cancel" else ["scontrol", "requeue"]
        with contextlib.suppress(subprocess.CalledProcessError):  # It has just ended.
            self.cluster.slurm(*command, self.rng.choice(jobs))
            return True
        return False

    def _thaw(self, region, node):
        self.cluster.command("--thaw", region, "--node", node)
        self.cluster.command("--revive", region)

    def _later(self, seconds, undo, is_machine=False):
        self.to_undo.append((time.monotonic() + seconds, undo, is_machine))

    def _undo(self, everything=False):
        for item in [item for item in self.to_undo if everything or item[0] < time.monotonic()]:
            self.to_undo.remove(item)
            with contextlib.suppress(psutil.Error):
                item[1]()

    def _armed(self):
        return list(self.arms.glob("kill-*"))

    def _processes(self, *words):
        """Those of this run's clusters whose command holds one of `words`."""
        found = psutil.process_iter(["cmdline"])
        named = [p for p in found if any(word in " ".join(p.info["cmdline"] or ()) for word in words)]

        def is_ours(process):
            with contextlib.suppress(psutil.Error):
                return process.environ().get("FLAKY_FAULTS") == str(self.arms) and not is_gone(process)

        return list(filter(is_ours, named))

    def _check_records(self):
        stores, commits = self.folder / "stores", defaultdict(list)
        for path in [*stores.glob("records/records/*/*.end"), *stores.glob("*/copies/*/*.end")]:
            if (ending := json.loads(path.read_text()))["outcome"] == "done":
                commits[path.parents[2].name, ending["hash"]].append(ending)
        assert all(len(endings) == 1 for endings in commits.values()), (
            "something was committed or copied twice"
        )
        steps = [endings[0] for (store, _), endings in commits.items() if store == "records"]
        assert len(steps) == 6 * self.rounds
        for ending in (ending for ending in steps if ending["folder"].startswith("train")):
            rows = (stores / "records" / f"{ending['folder']}.work/history.jsonl").read_text().splitlines()
            assert [json.loads(row)["n"] for row in rows] == list(range(1, STEPS + 1))
