"""The real driver, scheduler, fleet and commit protocol, run against pretend machines on a pretend clock.

Only the workers and the storage are stood in for. Each region's clock is wrong by up to a day. Machines are
preempted at random: some with notice, some at once, and some freeze and wake after their lease has expired.
"""

import dataclasses
import heapq
import itertools
import json
import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from executor import Resources, step
from executor.config.regions import Region
from executor.config.settings import Settings
from executor.cost.offers import Offers
from executor.driver.loop import Driver
from executor.identity.graph import Graph
from executor.plan.cutoff import EarlyCutoff
from executor.plan.planner import make_plan
from executor.plan.state import State, StepTable
from executor.plan.variants import ReadsChecker
from executor.schedule.capacity import Task
from executor.schedule.fleet import Fleet, HostSpec, InputData
from executor.schedule.scheduler import Scheduler
from executor.store import checkpoints
from executor.store.files import Files
from executor.store.heartbeat import Status
from executor.store.ledger import Ledger
from executor.store.records import Claim, Outcome, SavedCheckpoint, new_id
from executor.worker.jobs import ClaimLost, Died, Ended, Job, Queued, Update

HOUR = 3600


@dataclass(frozen=True)
class World:
    jobs: int = 10_000
    regions: int = 8
    slices_a_region: int = 16
    hours_between_preemptions: float = 2
    # The defaults are assumptions for all the weights of an 8B model on two hosts: 48 GB each, at 200 MB/s.
    start_up_seconds: float = 600  # Installing, fetching the model and compiling, on a billed machine.
    fetch_seconds: float = 240  # Fetching a checkpoint to resume from.
    pause_seconds: float = 24  # Training stands still while its state is copied to the hosts.
    upload_seconds: float = 240  # Training goes on meanwhile, and the checkpoint counts only afterwards.
    notice_seconds: float = 30
    checkpoint_seconds: float = 600
    preemptions: tuple = (("notice", 0.5), ("death", 0.45), ("freeze", 0.05))
    hours_between_driver_deaths: float = 24
    seed: int = 0

    def timeline(self, done, total, preempted_at, fate):
        """An attempt's checkpoints, as when each counts and the work in it; when it ends; and how."""
        setup = self.start_up_seconds + self.fetch_seconds * bool(done)
        interval, pause = max(self.checkpoint_seconds, self.upload_seconds), self.pause_seconds
        saving = pause + self.upload_seconds
        cycles = range(1, math.ceil((total - done) / interval))
        saves = [
            (setup + n * (interval + pause) + self.upload_seconds, int(done + n * interval)) for n in cycles
        ]
        finished = setup + total - done + len(saves) * pause + saving
        gone = preempted_at + self.notice_seconds * (fate == "notice")
        if finished <= gone:
            return saves, finished, "finished"
        if fate == "notice":
            saves = [save for save in saves if save[0] - saving <= preempted_at]  # One on its way goes first.
            whole, rest = divmod(preempted_at - setup, interval + pause)
            reached = int(done + whole * interval + min(rest, interval))
            saved_at = max([preempted_at, *(when for when, _ in saves)]) + saving
            if preempted_at > setup and reached < total and saved_at <= gone:
                return [*saves, (saved_at, reached)], saved_at, "notice"
            fate = "notice too short"
        return [save for save in saves if save[0] <= gone], gone, fate


# LoRA of the same model on one host: a checkpoint of 2 GB.
LORA = {"fetch_seconds": 10, "pause_seconds": 1, "upload_seconds": 10}


class Memory(Files):
    root = "memory"

    def __init__(self):
        self.folders = defaultdict(dict)

    def _at(self, key):
        folder, _, name = key.rpartition("/")
        return self.folders[folder], name

    def read(self, key):
        folder, name = self._at(key)
        return folder.get(name)

    def read_range(self, key, start, end):
        return None if (data := self.read(key)) is None else data[start:end]

    def write_blocks(self, key, blocks):
        self.write(key, b"".join(blocks))

    def exists(self, key):
        return self.read(key) is not None

    def write(self, key, data):
        folder, name = self._at(key)
        folder[name] = data

    def create(self, key, data, durable=False):
        folder, name = self._at(key)
        return folder.setdefault(name, data) is data

    def names(self, folder):
        return list(self.folders[folder])

    def sizes(self, folder):
        return {}

    def remove(self, key):
        folder, name = self._at(key)
        folder.pop(name, None)

    def versions(self, folder, names):
        return {}

    stats = unlink = sha256 = publish = fetch = None


def prices_alone(settings):
    """Quotes for steps that have no estimate and no history."""
    offers, resources = Offers(settings), Resources()
    return lambda hash, place: offers.at(place, resources).base


class Silence:
    changed = tick = say = close = lambda *_: None


@step(version="1")
def train(ctx, number: int, seconds: int, after: list):
    raise NotImplementedError("Simulated workers only count its seconds.")


@dataclass
class Machine:
    """One attempt on one slice. `life` yields the seconds until it next acts."""

    job: Job
    life: object = None
    killed: bool = False
    beating: bool = False
    claim: Claim | None = None


@dataclass
class Simulation:
    world: World
    now: float = 0
    held_seconds: float = 0
    counts: Counter = field(default_factory=Counter)

    def __post_init__(self):
        self.rng = random.Random(self.world.seed)
        regions = {
            f"region{n}": Region("http://head", f"store{n}", prices={"v5p-8": 5 + n % 3})
            for n in range(self.world.regions)
        }
        self.settings = Settings(
            regions=regions, max_transfer="1000TB", checkpoint_seconds=self.world.checkpoint_seconds
        )
        self.skew = {name: self.rng.uniform(-24, 24) * HOUR for name in regions}
        self.ledger, self.graph, steps = Ledger(Memory()), Graph(), []
        for number in range(self.world.jobs):
            after = [self.rng.choice(steps)] if steps and self.rng.random() < 0.3 else []
            steps.append(train(number, self.rng.randrange(HOUR, 4 * HOUR), after))
        self.targets = self.graph.add(steps)
        self.agenda, self.order = [], itertools.count()
        self.running, self.ours, self.heard = [], {}, []
        self.busy = Counter()
        self.made_in, self.saved_in = {}, {}

    def run(self):
        """Drive the graph to its end, replacing the driver from time to time. Returns the useful share."""
        while not self._drive(
            until=self.now + self.rng.expovariate(1 / self.world.hours_between_driver_deaths) * HOUR
        ):
            self.counts["drivers killed"] += 1
        while self.agenda:  # Frozen machines have yet to wake.
            self.poll(0)
        return sum(node.step.arguments["seconds"] for node in self.graph.nodes.values()) / self.held_seconds

    def _drive(self, until):
        checker = ReadsChecker(self.ledger)
        plan = make_plan(self.graph, self.targets, self.ledger, {}, checker)
        states = StepTable(self.graph, self.ledger)
        states.apply(plan)
        slice_ = Resources(accelerator="v5p-8")
        tasks = [
            Task(hash, tuple(i for i in states[hash].node.inputs if i in plan.why), slice_)
            for hash in plan.why
        ]
        fleet = self.fleet = Fleet(self.settings, self._cargo, prices_alone(self.settings), lambda: self.now)
        for name in self.settings.regions:
            fleet.observe(name, [HostSpec(8, 2**37, "v5p-8", 4)] * self.world.slices_a_region)
        self.ours, self.heard = {}, []
        scheduler = Scheduler(tasks, states, fleet)
        cutoff = EarlyCutoff(self.graph, self.ledger, states, checker, lambda _: None)
        driver = Driver(
            states, {}, checker, cutoff, scheduler, self.ledger, self, Silence(), self._job, lambda: self.now
        )
        while driver.start_ready():
            if self.now > until:
                return False
            driver.poll()
        assert {step.state for step in states.values()} <= {State.DONE, State.CACHED}
        return True

    def _cargo(self, hash):
        inputs = [
            InputData(other, 10**9, frozenset([self.made_in[other]]))
            for other in self.graph.nodes[hash].inputs
        ]
        return inputs + [
            InputData(saved.id, 10**8, frozenset([region]), True)
            for saved, region in self.saved_in.get(hash, ())
        ]

    def _job(self, hash, attempt, inputs, place):
        node, ids = self.graph.nodes[hash], {other: commit.id for other, commit in inputs.items()}
        claim = Claim(
            hash, attempt, new_id(), "train", "train", ids, self.settings.lease_seconds, region=place.region
        )
        return Job(claim, b"", inputs, (), node.step.how, self.settings, place)

    # The backend, as the driver sees it.

    def submit(self, job):
        machine = self.ours[job.claim.hash] = Machine(job)
        machine.life = self._life(machine)
        self._wake(machine, 0)

    def stop(self, hash, force):
        self.ours[hash].killed = True
        self._tell(self.ours[hash], Died(hash, "It was killed.", Outcome.LOST))

    def poll(self, timeout):
        self.now += 0 if self.heard else self.settings.lease_seconds / 3
        while self.agenda and self.agenda[0][0] <= self.now:
            when, _, machine = heapq.heappop(self.agenda)
            if (pause := next(machine.life, None)) is not None:
                heapq.heappush(self.agenda, (when + pause, next(self.order), machine))
        for machine in self.running:
            if machine.beating:
                self.ledger.files.write(
                    machine.claim.heartbeat, b'{"time": %d}' % (self.now + self.skew[machine.claim.region])
                )
        heard, self.heard = self.heard, []
        return heard

    def _wake(self, machine, after):
        heapq.heappush(self.agenda, (self.now + after, next(self.order), machine))

    def _tell(self, machine, event):
        if self.ours.get(event.hash) is machine:
            self.heard.append(event)
            if not isinstance(event, Update | Queued):
                del self.ours[event.hash]

    def _life(self, machine):
        region = machine.job.place.region
        if (
            self.busy[region] >= self.world.slices_a_region
            and self.ours.get(machine.job.claim.hash) is machine
        ):
            self.fleet.note_contention(machine.job.claim.hash)
            self._tell(machine, Queued(machine.job.claim.hash))
        while self.busy[region] >= self.world.slices_a_region:  # A new driver does not know of adopted jobs.
            yield 30
            if machine.killed or self.ours.get(machine.job.claim.hash) is not machine:
                return
        self.busy[region] += 1
        self.running.append(machine)
        is_held = True
        for pause in self._attempt(machine):
            if pause < 0:  # Frozen: the cluster replaces the machine, though it may yet wake.
                self.busy[region], is_held, pause = self.busy[region] - 1, False, -pause
            self.held_seconds += pause * is_held
            yield pause
        self.running.remove(machine)
        self.busy[region] -= is_held

    def _attempt(self, machine):
        ledger, claim, world = self.ledger, machine.job.claim, self.world
        before = checkpoints.resumable(ledger, claim.hash, claim.attempt - 1, claim.inputs)
        inherited = checkpoints.intact(ledger, before) if before else []
        claim = dataclasses.replace(claim, checkpoints=inherited, started=self.now + self.skew[claim.region])
        if not ledger.acquire(claim):
            self._tell(machine, ClaimLost(claim.hash))
            return
        machine.claim, machine.beating = claim, True
        self._tell(machine, Update(claim.hash, Status()))
        total = self.graph.nodes[claim.hash].step.arguments["seconds"]
        done, saved = inherited[-1].step if inherited else 0, list(inherited)
        left = self.rng.expovariate(1 / world.hours_between_preemptions) * HOUR
        fate = self.rng.choices(*zip(*world.preemptions, strict=True))[0]
        saves, ends, how = world.timeline(done, total, left, fate)
        elapsed = 0
        for when, done in saves:
            yield when - elapsed
            elapsed = when
            checkpoint = SavedCheckpoint(done, f"{claim.work}/checkpoints/{done:09}-{len(saved)}", {}, "", 0)
            earlier, saved = saved, checkpoints.retained([*saved, checkpoint])
            if not checkpoints.record(ledger, claim, checkpoint, [c for c in earlier if c not in saved]):
                self._tell(machine, ClaimLost(claim.hash, discard_worker=True))
                return
            self.saved_in[claim.hash] = [(checkpoint, claim.region)]
            status = Status(done=done, total=total, advanced=True, checkpointed=True)
            self._tell(machine, Update(claim.hash, status))
        yield ends - elapsed
        self.counts[how] += 1
        if how in ("death", "notice too short"):
            machine.beating = False
            yield 0
            self._tell(machine, Died(claim.hash, "Its host was lost.", Outcome.LOST))
            return
        if how == "freeze":  # It wakes, believes itself finished, and tries to commit.
            machine.beating = False
            yield -self.rng.uniform(3, 30) * claim.lease_seconds
        ending = (
            claim.ending(Outcome.STOPPED) if how == "notice" else claim.ending(Outcome.DONE, result=total)
        )
        winner = ledger.end(ending)
        is_ours = winner.nonce == ending.nonce
        if is_ours and how != "notice":
            self.made_in[claim.hash] = claim.region
        self.counts["late commits refused"] += not is_ours
        self._tell(machine, Ended(claim.hash, winner) if is_ours else ClaimLost(claim.hash))

    def check(self):
        """Every job is committed exactly once, whole, on its inputs' commits, and nothing runs on."""
        commits = defaultdict(list)
        for folder, files in self.ledger.files.folders.items():
            for name, data in files.items():
                if folder.startswith("records/") and name.endswith(".end"):
                    ending = json.loads(data)
                    self.counts["attempts"] += 1
                    commits[ending["hash"]] += [ending] if ending["outcome"] == "done" else []
        for hash, node in self.graph.nodes.items():
            (commit,) = commits[hash]
            assert commit["result"] == node.step.arguments["seconds"]
            assert commit["attempt"] == self.ledger.latest_attempt(hash)
            assert commit["inputs"] == {other: commits[other][0]["id"] for other in node.inputs}
        assert not self.running and not +self.busy
