from dataclasses import dataclass

import pytest

from tests.project import Project

EXPERIMENT = """
@dataclass(frozen=True)
class Adapter:
    rank: int = 4
    alpha: float = 1.0

@dataclass(frozen=True)
class Config:
    lr: float = 1.0
    seed: int = 0
    steps: int = 12
    size: int = 1
    label: str = ""
    adapter: Adapter | None = Adapter()
    unused: int = 0

    def __post_init__(self):
        if self.steps < self.size:
            raise UsageError("steps must be at least size.")

@step
def prepare(ctx, size: int):
    note("prepare", size)

@step
def train(ctx, data: Artifact, lr: float, seed: int, steps: int, label: str, adapter: Adapter | None):
    '''The score peaks at lr 5, and seed 2 adds a tilt that alone would pick another winner.'''
    if os.path.exists("broken"):
        note("crash", lr, seed)
        raise RuntimeError(f"cannot compile at {lr}")
    last = ctx.last_checkpoint
    weight = float((last.path / "weight").read_text()) if last else 0.0
    for n in range(last.step + 1 if last else 1, steps + 1):
        note("train", lr, seed, n)
        if os.path.exists(f"hang-at-{n}"):
            note("hanging")
            time.sleep(60)
        if n == 2 and os.path.exists(f"diverge-{lr}-{seed}"):
            raise FloatingPointError("the loss is nan")
        weight = weight * 0.9 + lr / n
        ctx.log({"score": n - abs(lr - 5.2) + (seed - 1) * lr, "loss": lr}, step=n)
        ctx.progress(n, steps)
        if n < steps and ctx.checkpoint_due:
            with ctx.checkpoint(n) as folder:
                (folder / "weight").write_text(repr(weight))
    return {"weight": weight}

@step
def export(ctx, run: Artifact):
    note("export")
    return {"exported": 1}

def build(config: Config):
    c = config
    return export(train(prepare(c.size), c.lr, c.seed, c.steps, c.label, c.adapter))

if __name__ == "__main__":
    main(build)
"""


@dataclass
class Lab:
    project: Project

    def write(self, text, name="sweep.yaml"):
        path = self.project.write(name, text)
        path.write_text("experiment: experiment.py:build\n" + path.read_text().lstrip("\n"))

    def start(self, *flags, file="sweep.yaml"):
        return self.project.start("-P", "-m", "stepwell", "sweep", file, "--json", *flags)

    def sweep(self, *flags, status=0, file="sweep.yaml"):
        return self.project.finish(self.start(*flags, file=file), status)

    def members(self, text, *flags):
        self.write(text)
        return members(self.sweep("--dry-run", *flags))

    def executed(self, function):
        return [note.split()[1:] for note in self.project.executed() if note.split()[0] == function]


def members(finished):
    return {member["name"]: member for member in finished.json["members"]}


def states(finished):
    return {name: member["state"] for name, member in members(finished).items()}


@pytest.fixture
def lab(project):
    project.script(EXPERIMENT)
    return Lab(project)
