"""What the callbacks share, driven by a trainer that needs no library."""

import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from tests.project import until
from tests.trainer_tests.conftest import finish, finished_step, history

TRAINER = """
    import os, time
    from pathlib import Path
    from stepwell_hooks import channel
    from stepwell_hooks.snapshots import Snapshot

    def train(name):
        stage, best = channel.Stage(name), Path(os.environ["STEPWELL_OUT"], name)
        if last := stage.resumes_from:
            last.put_back()
        stage.start(last.load_rank(0)["step"] if last else 0, 3, is_leader=True)
        for step in range(stage.step + 1, 4):
            if stage.is_new_step() and stage.wants_checkpoint(trainer_saved=False):
                (snapshot := Snapshot(channel.private(f"{name}-{step}"))).save_rank(0, {"step": stage.step})
                snapshot.complete(stage.labels, [str(best)], [str(best)])
                stage.report_checkpoint(snapshot.folder)
            print(name, step, os.getpid(), file=open("notes.txt", "a"))
            while (name, step) == ("dpo", 2) and not (last or stage.wants_checkpoint(trainer_saved=False)):
                time.sleep(0.02)
            if step == 1:
                best.write_text("the best")
            stage.advance(step)
            channel.log({"loss": 1 / step}, step=0)
        stage.finish(is_local_leader=True)

    train("sft")
    train("dpo")
"""


def test_a_sigterm_to_every_process_saves_and_the_second_stage_resumes(project):
    project.write("train.py", TRAINER)
    project.script("main(command([sys.executable, 'train.py']))")
    launch = project.start("experiment.py", "--json")
    program = psutil.Process(int(until(lambda: project.notes()[4:])[0].split()[2]))
    for pid in (program.pid, program.ppid()):
        os.kill(pid, signal.SIGTERM)
    step = finished_step(finish(launch))
    assert [note[:5] for note in project.notes()[5:]] == ["sft 1", "sft 2", "sft 3", "dpo 3"]
    assert history(step) == [{"_step": n + 1, "loss": 1 / (n % 3 + 1)} for n in range(6)]
    assert Path(step["path"], "dpo").read_text() == "the best"


def test_a_trainer_that_saves_and_is_never_stopped_finishes(project):
    project.write("train.py", TRAINER)
    project.script("main(command([sys.executable, 'train.py']))")
    launch = project.start("experiment.py", "--json", STEPWELL_CHECKPOINT_SECONDS="0.2")
    step = finished_step(finish(launch))
    assert step["attempts"] == 1 and len(history(step)) == 6


@pytest.mark.parametrize(
    ("calls", "error"),
    [
        ('train("sft")\n    again or train("dpo")', "without reaching the call of train or fit"),
        ('again or train("sft")\n    train("dpo")\n    train("kto")', "has skipped a call of train or fit"),
    ],
)
def test_a_program_that_skips_a_stage_on_resuming_fails_with_no_result(project, calls, error):
    start = TRAINER.partition('train("sft")')[0]
    project.write("train.py", f'{start}again = os.environ["STEPWELL_RESUME"]\n    {calls}\n')
    project.script("main(command([sys.executable, 'train.py']))")
    launch = project.start("experiment.py")
    program = psutil.Process(int(until(lambda: project.notes()[4:])[0].split()[2]))
    os.kill(program.ppid(), signal.SIGTERM)
    _, err = launch.communicate(timeout=120)
    assert launch.returncode == 1 and error in err


EARLY_STOP = """
    import sys
    from stepwell_hooks import channel

    stage = channel.Stage()
    stage.start(0, 8, is_leader=True)
    channel.hint("Mind the output folder.")
    for step, loss in enumerate({"a": [9, 1], "b": [2, 2, 2, 2, 2, 2, 2, 2]}[sys.argv[1]], 1):
        stage.advance(step)
        channel.log({"loss": loss}, step)
    stage.finish(is_local_leader=True)
"""


def test_an_early_stop_does_not_move_a_rung(project):
    project.write("train.py", EARLY_STOP)
    project.script("""
        @dataclass
        class Config:
            curve: str = "a"

        def build(config: Config):
            return command([sys.executable, "train.py", config.curve])
    """)
    halving = "select: {minimize: loss}\nhalving: {at: [25%], keep: 1/2}"
    project.write("s.yaml", f"experiment: experiment.py\nmatrix: {{curve: [a, b]}}\n{halving}")
    done = project.stepwell("sweep", "s.yaml")
    assert re.search(r"curve=a +1 +1 +continues", done.out)  # Its loss at step 2 of 8, not at 1 of 2.
    assert "Mind the output folder." in done.out + done.err
