"""Runs graphs in this process. Starting a worker that imports JAX costs more than training a tiny model."""

import contextlib
import shutil
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from executor import Artifact, Checkpoint, Hardware, Source, Step
from executor.identity.graph import Graph, map_steps


@dataclass
class Finished(Artifact):
    path: Path = None
    result: object = None
    hash: str = ""
    history: list = field(default_factory=list)
    attempts: int = 0

    @property
    def url(self):
        return str(self.path)


class Stopped(BaseException):
    pass


class Context:
    """With `restless`, a checkpoint is always due and ends the attempt.

    In a gang, `barrier` waits for all hosts. Unless `shared`, each host writes where the others cannot see,
    and the store gets the union, as a bucket does.
    """

    oom_retries, earlier = 0, None
    hardware = Hardware("cpu", "cpu", 1, 1, 16 * 10**9, 1e11, 1e11, cores=2)

    def __init__(self, folder, restless=False, rank=0, hosts=1, shared=True, barrier=None):
        self.folder, self.checkpoint_due, self.shared = folder, restless, shared
        self.rank, self.hosts, self.barrier = rank, hosts, barrier or (lambda name: None)
        self.history, self.kept, self.saves, self.last_checkpoint = [], {}, 0, None
        self.charges, self.memos = [], {}

    def run(self, function, arguments):
        for attempt in range(1, 100):
            self.out = self._own(f"out-{attempt}")
            with contextlib.suppress(Stopped):
                result = function.execute(self, arguments)
                for label, folder in self.kept.items() if self.rank == 0 else ():
                    shutil.copytree(folder, self.out / "checkpoints" / label)
                return Finished(self._publish(f"out-{attempt}"), result, "", self.history, attempt)
        raise AssertionError("it makes no progress")

    @contextlib.contextmanager
    def checkpoint(self, step, keep=None):
        self.saves += 1
        yield self._own(f"checkpoint-{self.saves}")
        self.last_checkpoint = Checkpoint(step, self._publish(f"checkpoint-{self.saves}"))
        if keep:
            self.kept[keep] = self.last_checkpoint.path
        if self.checkpoint_due:
            raise Stopped

    def write_in_background(self, path, write):
        (done := Future()).set_result(write(path))
        return done

    def log(self, metrics, step):
        self.history.append({"_step": step, **metrics})

    def progress(self, done, total):
        assert 0 <= done <= total

    def phase(self, name):
        pass

    def charge(self, usd):
        self.charges.append(usd)

    def memoize(self, key, compute):
        return self.memos[key] if key in self.memos else self.memos.setdefault(key, compute())

    def _own(self, name):
        folder = self.folder / (name if self.shared else f"{name}-of-{self.rank}")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _publish(self, name):
        if not self.shared:
            shutil.copytree(self._own(name), self.folder / name, dirs_exist_ok=True)
        self.barrier(name)
        return self.folder / name


class Bench:
    """Runs each step once, and gives back the shape that it was given, finished."""

    def __init__(self, folder):
        self.folder, self.finished = Path(folder), {}

    def __call__(self, steps):
        graph = Graph()
        return map_steps(steps, lambda step: self._finished(step, graph))

    def arguments(self, step):
        return self._resolved(dict(step.arguments), Graph())

    def _finished(self, step, graph):
        [hash] = graph.add([step])
        if hash not in self.finished:
            shutil.rmtree(self.folder / hash, ignore_errors=True)
            arguments = self._resolved(dict(step.arguments), graph)
            self.finished[hash] = Context(self.folder / hash).run(step.function, arguments)
            self.finished[hash].hash = hash
        return self.finished[hash]

    def _resolved(self, value, graph):
        if isinstance(value, dict):
            return {name: self._resolved(item, graph) for name, item in value.items()}
        if isinstance(value, list):
            return [self._resolved(item, graph) for item in value]
        if isinstance(value, Source):
            return value.pinned_to(value.pin())
        return self._finished(value, graph) if isinstance(value, Step) else value
