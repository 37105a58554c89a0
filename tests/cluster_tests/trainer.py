"""A small step that checkpoints, and waits half way until the test lets it go."""

from tests.project import until

TRAINER = """
@step
def train(ctx, name: str = "train", data=None):
    last = ctx.last_checkpoint
    total = int((last.path / f"rank{ctx.rank}").read_text()) if last else 0
    note(name, "start", ctx.rank, last.step if last else 0, os.getpid(), data and data.path)
    for n in range(last.step + 1 if last else 1, 7):
        total += n * (ctx.rank + 1)
        ctx.log({"total": total}, step=n)
        ctx.progress(n, 6)
        if n == 3:
            note(name, "holding", ctx.rank)
            while not ctx.stopping and not any(ctx.gather(released())):
                time.sleep(0.1)
        if ctx.checkpoint_due or n == 2:
            with ctx.checkpoint(n) as folder:
                (folder / f"rank{ctx.rank}").write_text(str(total))
    (ctx.out / f"rank{ctx.rank}").write_text(str(total))
    return total

def released():
    return os.path.exists(FOLDER + "/go")

GPU = Resources(accelerator="H100:1")
"""


def trainer(project, ending):
    project.script(f"FOLDER = {str(project.folder)!r}\n{TRAINER}\n{ending}")
    return project


def notes(project, kind):
    return [note.split() for note in project.notes() if note.split()[1] == kind]


def holding(project, count=1):
    until(lambda: len(notes(project, "holding")) >= count, seconds=180)
