import random
from types import SimpleNamespace

import pytest

from executor import Resources
from executor.plan.planner import NEW, Plan
from executor.plan.state import State, StepTable
from executor.schedule.capacity import Task
from executor.schedule.machine import Machine
from executor.schedule.scheduler import Scheduler
from executor.store.records import Outcome


class Standalone(Scheduler):
    """A scheduler with a table of its own, for tasks that belong to no graph."""

    def __init__(self, tasks, capacity):
        self.steps = StepTable(SimpleNamespace(nodes={task.hash: task for task in tasks}), ledger=None)
        self.steps.apply(Plan({}, why={task.hash: NEW for task in tasks}))
        super().__init__(tasks, self.steps, capacity)


def starts(scheduler):
    return [hash for hash, _ in iter(scheduler.next_start, None)]


@pytest.mark.parametrize("seed", range(20))
def test_any_history_respects_inputs_and_capacity_and_settles_every_task(seed):
    rng = random.Random(seed)
    tasks = {}
    for hash in map(str, range(200)):
        inputs = rng.sample(list(tasks), min(len(tasks), rng.randrange(3)))
        resources = Resources(cpus=rng.choice([0.5, 1, 4, 99]), accelerator=rng.choice([None, None, "any"]))
        tasks[hash] = Task(hash, tuple(inputs), resources, retries=rng.randrange(2))
    scheduler, running = Standalone(tasks.values(), Machine(slots=6, cpus=8, memory=2**30)), []
    while running := running + starts(scheduler):
        wanted = [tasks[hash].resources for hash in running]
        assert len(running) <= 6 and sum(min(each.cpus, 8) for each in wanted) <= 8
        assert sum(bool(each.accelerator) for each in wanted) <= 1
        assert all(
            scheduler.steps[other].state is State.DONE for hash in running for other in tasks[hash].inputs
        )
        outcome = rng.choices([Outcome.DONE, Outcome.FAILED, Outcome.LOST, Outcome.STOPPED], [20, 1, 4, 2])[0]
        scheduler.ended(running.pop(rng.randrange(len(running))), outcome)
    for hash, task in tasks.items():
        blocked = any(scheduler.steps[other].state is not State.DONE for other in task.inputs)
        assert scheduler.steps[hash].state in ([State.SKIPPED] if blocked else [State.DONE, State.FAILED])


def test_losses_are_forgiven_while_work_gets_done_and_not_otherwise():
    scheduler = Standalone([Task("a", ())], Machine(1, 1, 1))
    for _ in range(100):
        assert starts(scheduler) == ["a"]
        scheduler.advanced("a")
        scheduler.ended("a", Outcome.LOST)
    while starts(scheduler):
        scheduler.ended("a", Outcome.LOST)
    assert scheduler.steps["a"].state is State.FAILED


def siblings():
    return Standalone([Task(hash, (), siblings="train") for hash in "abcd"], Machine(4, 4, 1))


def test_siblings_wait_until_their_canary_has_advanced():
    scheduler = siblings()
    assert starts(scheduler) == ["a"]
    scheduler.advanced("a")
    assert starts(scheduler) == ["b", "c", "d"]
    for hash in "bc":
        scheduler.ended(hash, Outcome.FAILED, "diverged")
    assert not scheduler.halted


def test_the_same_error_from_two_canaries_halts_the_launch():
    scheduler = siblings()
    for hash, error in [("a", "one"), ("b", "another"), ("c", "one")]:
        assert starts(scheduler) == [hash]
        scheduler.ended(hash, Outcome.FAILED, error)
    assert scheduler.halted and not starts(scheduler)
