import json
import re
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from executor import Source, UsageError, command
from executor.identity.graph import Graph
from tests.project import is_gone, until
from tests.sweep_tests.conftest import Lab, states

TRAINER = """
    import json, os, signal, sys, time
    from pathlib import Path
    from model import update

    def report(**values):
        with open(os.environ["STEPWELL_METRICS"], "a") as file:
            print(json.dumps(values), file=file)

    def save(step):
        folder = Path(os.environ["STEPWELL_CHECKPOINTS"], f"step-{step}")
        folder.mkdir()
        (folder / "weight").write_text(repr(weight))
        report(step=step, checkpoint=folder.name)

    lr, out, resume = float(sys.argv[1]), Path(sys.argv[2]), os.environ["STEPWELL_RESUME"]
    weight = float(Path(resume, "weight").read_text()) if resume else 0.0
    noticed = []
    signal.signal(signal.SIGTERM, lambda *_: noticed.append(True))
    for step in range(int(os.environ["STEPWELL_RESUME_STEP"] or 0) + 1, 9):
        with open("notes.txt", "a") as notes:
            print("train", lr, step, os.getpid(), file=notes)
        while step == 3 and os.path.exists("hold") and not noticed:
            time.sleep(0.02)
        weight = update(weight, lr)
        report(step=step, total=8, loss=abs(weight - 1), **({"early": 1} if step == 1 else {}))
        if noticed or step % 2 == 0:
            save(step)
        if noticed:
            sys.exit(0)
    (out / "weight").write_text(repr(weight))
"""


@pytest.fixture
def trainer(project):
    project.write("train.py", TRAINER)
    project.write("model.py", "def update(weight, lr):\n    return weight + lr * (1 - weight)\n")
    project.script("main(command([sys.executable, 'train.py', 0.1, '{out}']))")
    return project


@pytest.fixture
def here(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return project


def hash_of(*argv, **options):
    return Graph().add([command(argv, **options)])[0]


def steps_run(project):
    return [int(note.split()[2]) for note in project.executed()]


FILES = {
    "train.py": "import helper\ndef main():\n    from pkg.late import thing\n",
    "helper.py": "import importlib\nimportlib.import_module('plugin')\nopen('defaults.toml')\n",
    "plugin.py": "",
    "defaults.toml": "",
    "pkg/__init__.py": "",
    "pkg/late.py": "from .deep import thing\n",
    "pkg/deep.py": "thing = 1\n",
    "pkg/run.py": "from . import deep\n",
    "a.yaml": "",
    "b.json": "",
    "launch.sh": 'python "$(dirname "$0")/train.py" --config=a.yaml > b.json\n',
    "kernels/fast.cu": "",
    "unrelated.py": "",
    "log.json": "",
    "conf/child.yaml": "_base_: parent.yml  # not a.yaml\nds: {deepspeed: b.json}\nresults: log.json\n",
    "conf/parent.yml": "",
    "reads.py": "open('params.json')\nopen('log.json', 'w')\n",
    "params.json": "",
    "flags": "",
    "corpus.txt": "",
    "rows.csv": "",
    "calls.txt": "",
}
IMPORTED = {
    "train.py",
    "helper.py",
    "plugin.py",
    "defaults.toml",
    "pkg/__init__.py",
    "pkg/late.py",
    "pkg/deep.py",
}


@pytest.mark.parametrize(
    ("argv", "code", "reached"),
    [
        (
            "python train.py --config=a.yaml --deepspeed b.json --out log.json",
            (),
            {*IMPORTED, "a.yaml", "b.json"},
        ),
        ("torchrun --nproc-per-node 2 -m pkg.run", (), {"pkg/__init__.py", "pkg/run.py", "pkg/deep.py"}),
        ("sh launch.sh", (), {*IMPORTED, "launch.sh", "a.yaml"}),
        ("go --config conf/child.yaml", (), {"conf/child.yaml", "conf/parent.yml", "b.json"}),
        ("go --config-dir conf", (), {"conf/child.yaml", "conf/parent.yml", "b.json"}),
        ("python reads.py", (), {"reads.py", "params.json"}),
        (
            "go --config flags --train_file=rows.csv corpus.txt calls.txt",
            (),
            {"flags", "rows.csv", "corpus.txt"},
        ),
        ("go --output_data rows.csv --save corpus.txt --dump-config flags --out=x b.json", (), {"b.json"}),
        ("make", ["kernels"], {"kernels/fast.cu"}),
    ],
)
def test_the_hash_holds_exactly_the_files_that_a_program_reaches(here, argv, code, reached):
    for name, text in FILES.items():
        here.write(name, text)
    before, noticed = hash_of(*argv.split(), code=code), set()
    for name, text in FILES.items():
        here.write(name, f"{text}edited = 1\n")
        if hash_of(*argv.split(), code=code) != before:
            noticed.add(name)
        here.write(name, text)
    assert noticed == reached


def test_neither_comments_nor_locations_are_in_the_hash(here, monkeypatch, tmp_path):
    for name, text in FILES.items():
        here.write(name, text)
    before = hash_of(sys.executable, "train.py", "--config=a.yaml", code="kernels")
    here.write("pkg/deep.py", '"""Deep."""\nthing = (1)  # One.\n')
    moved = shutil.copytree(here.folder, tmp_path / "moved")
    monkeypatch.chdir(moved)
    monkeypatch.setattr(sys, "executable", "/another/python")
    assert hash_of(sys.executable, moved / "train.py", f"--config={moved}/a.yaml", code="kernels") == before


def test_the_hash_of_the_built_in_step_is_pinned(here):
    here.write("train.py", "print(1)\n")
    assert hash_of(sys.executable, "train.py", "--lr", 1e-5, env={"A": "b"})[:16] == "27bb54313a4b2583"


def test_a_command_line_as_one_string_is_refused():
    with pytest.raises(UsageError, match="list of words"):
        command("python train.py")


def test_a_source_is_hashed_by_its_content(here):
    here.write("words.txt", "one")
    before = hash_of("wc", Source("words.txt"))
    here.write("words.txt", "two")
    assert hash_of("wc", Source("words.txt")) != before


def test_an_output_is_the_same_word_once_it_exists(here):
    before = hash_of("go", "--log-file", here.folder / "run.log")
    assert hash_of("go", "--log-file", here.write("run.log", "ran")) == before


@pytest.mark.parametrize("artifact", [Source("pairs.jsonl"), command(["true"])])
def test_an_artifact_in_an_f_string_is_refused_and_not_silently_dropped(artifact):
    with pytest.raises(UsageError, match="in a tuple"):
        command(["go", f"--data={artifact}"])


def test_words_reach_the_program_as_they_are_with_inputs_as_paths(project):
    project.write(
        "echo.py",
        """
        import json, sys
        from pathlib import Path
        Path(sys.argv[1], "argv").write_text(json.dumps([Path(sys.argv[2][7:]).read_text(), *sys.argv[3:]]))
        Path(__file__).with_name("beside").write_text(Path(__file__).with_name("vocab.txt").read_text())
    """,
    )
    project.write("vocab.txt", "words")
    project.script("""
        @step
        def make(ctx):
            (ctx.out / "data").write_text("made")
        data = ("--data=", make(), "/data")
        main(command([sys.executable, "echo.py", "{out}", data, "$HOME; *", '{"a": 1}']))
    """)
    out = Path(project.run().steps["echo"]["path"])
    assert json.loads((out / "argv").read_text()) == ["made", "$HOME; *", '{"a": 1}']
    assert (out / "beside").read_text() == "words"
    assert set(project.run().column("state").values()) == {"cached"}


@pytest.mark.parametrize("start", ["'show.py'", "'-m', 'show'"])
def test_the_code_that_runs_is_the_code_that_was_hashed(project, start):
    project.write("show.py", "import sys, value\nopen(sys.argv[1] + '/value', 'w').write(value.VALUE)")
    project.write("value.py", "VALUE = 'hashed'")
    project.script(f"""
        @step
        def edit(ctx):
            Path("value.py").write_text("VALUE = 'edited'")
        main(command([sys.executable, {start}, "{{out}}", edit()]))
    """)
    assert Path(project.run().steps["show"]["path"], "value").read_text() == "hashed"
    assert Path(project.run().steps["show"]["path"], "value").read_text() == "edited"


def test_an_edit_to_a_file_that_runs_in_place_fails_the_step(project):
    project.write("outer.sh", "echo '# edited' >> \"$1\"; sh inner.sh")
    project.write("inner.sh", "true\n")
    project.script("main(command(['sh', 'outer.sh', ('inner', '.sh')]))")
    assert "inner.sh changed after the run was planned" in project.run(status=1).err


def test_what_a_program_reads_counts_whatever_its_flag_and_what_it_writes_does_not(project):
    project.write("go.sh", 'cat prompts.txt "$2"/* > "$STEPWELL_OUT/all"; date +%N > "$4"; "$5" t.py')
    project.write("t.py", "import os\nopen(os.environ['ROWS'] + '.csv').close()")
    for name in ("prompts.txt", "shards/a", "run.txt", "rows.csv"):
        project.write(name, "old")
    project.script(
        "main(command(['sh', 'go.sh', '--from', Path('shards'), '--to', 'run.txt', sys.executable]))"
    )
    project.env["ROWS"] = "rows"
    project.run()
    project.write("run.txt", "edited")
    assert project.run("--dry-run").steps["go"]["state"] == "cached"
    for name, named in [("shards/a", "shards"), ("rows.csv", "rows.csv"), ("prompts.txt", "prompts.txt")]:
        project.write(name, "new")
        assert named in project.run("--dry-run").steps["go"]["why"]
        project.write(name, "old")


def test_a_failure_shows_the_programs_own_traceback(project):
    project.write("bad.py", "print('starting')\n1 / 0")
    project.script("main([command([sys.executable, 'bad.py']), command(['no-such-program'])])")
    errors = project.run(status=1).column("error")
    assert f'File "{project.folder}/bad.py", line 2' in errors["bad"]
    assert errors["bad"].endswith("ZeroDivisionError: division by zero\nbad exited with status 1.")
    assert "Cannot start no-such-program" in errors["command"]


@pytest.mark.parametrize("behind_a_shell", [False, True])
def test_a_notice_reaches_the_program_and_it_resumes_to_the_same_result(trainer, behind_a_shell):
    if behind_a_shell:
        trainer.write("launch.sh", '"$1" train.py 0.1 "$STEPWELL_OUT"\necho finished\n')
        trainer.script("main(command(['sh', 'launch.sh', sys.executable]).options(name='train'))")
    hold = trainer.write("hold", "")
    driver = trainer.start("experiment.py")
    until(lambda: len(trainer.notes()) == 3 and list(trainer.folder.glob("outputs/*/*/checkpoints/*.json")))
    driver.send_signal(signal.SIGTERM)
    trainer.finish(driver, status=128 + signal.SIGTERM)
    hold.unlink()
    resumed = trainer.run().steps["train"]
    assert steps_run(trainer) == [1, 2, 3, 4, 5, 6, 7, 8]
    assert resumed["result"] == trainer.run("--store", "other").steps["train"]["result"]
    assert resumed["result"]["early"] == 1


def test_a_program_that_stops_politely_has_not_finished(project):
    project.write("polite.sh", "trap 'exit 0' TERM; echo up >> notes.txt; while true; do sleep 0.05; done")
    project.script("main(command(['sh', 'polite.sh']))")
    driver = project.start("experiment.py")
    until(project.notes)
    driver.send_signal(signal.SIGTERM)
    project.finish(driver, status=128 + signal.SIGTERM)
    assert project.run("--dry-run").steps["polite"]["why"] == "attempt 1 was stopped"


def test_killing_the_driver_ends_even_workers_in_a_session_of_their_own(trainer):
    trainer.write(
        "launcher.py",
        """
        import subprocess, sys, time
        worker = subprocess.Popen([sys.executable, "train.py", "0.1", sys.argv[1]], start_new_session=True)
        time.sleep(3)
        open("settled", "w")
        worker.wait()
    """,
    )
    trainer.script("main(command([sys.executable, 'launcher.py', '{out}']))")
    hold = trainer.write("hold", "")
    driver = trainer.start("experiment.py")
    until(lambda: len(trainer.notes()) == 3 and (trainer.folder / "settled").exists())
    until(lambda: list(trainer.folder.glob("outputs/*/*/checkpoints/*.json")))
    worker = psutil.Process(int(trainer.executed()[0].split()[-1]))
    driver.kill()
    until(lambda: is_gone(worker))
    hold.unlink()
    trainer.run()
    assert steps_run(trainer) == [3, 4, 5, 6, 7, 8]


def test_commands_are_halved_through_their_checkpoints(trainer):
    alone = trainer.run("--store", "other").steps["train"]
    trainer.script("""
        @dataclass
        class Config:
            lr: float = 0
        def build(config: Config):
            return command([sys.executable, "train.py", config.lr, "{out}"])
    """)
    lab = Lab(trainer)
    lab.write("matrix: {lr: [0.01, 0.1, 0.05]}\nselect: {minimize: loss}\nhalving: true")
    finished = lab.sweep()
    assert states(finished) == {"lr0p01": "pruned", "lr0p1": "done", "lr0p05": "pruned"}
    survivor = finished.steps["lr0p1/train"]
    assert (survivor["hash"], survivor["result"], survivor["attempts"]) == (alone["hash"], alone["result"], 2)


def test_a_command_runs_on_a_bucket(trainer, bucket):
    assert trainer.run("--store", bucket).steps["train"]["result"]["loss"] == pytest.approx(0.9**8)


def test_a_program_runs_where_its_project_is_absent(project):
    project.write("launch/go.sh", '"$1" show.py > "$STEPWELL_OUT/said"')
    project.write("launch/show.py", "import value\nprint(value.VALUE)")
    project.write("launch/value.py", "VALUE = 'carried'")
    project.script("""
        import shutil

        @step
        def leave(ctx):
            shutil.rmtree("launch")

        os.chdir("launch")
        program = command(["sh", "go.sh", sys.executable, leave()])
        os.chdir("..")
        main(program)
    """)
    assert Path(project.run().steps["go"]["path"], "said").read_text() == "carried\n"


def test_a_resume_option_is_left_out_at_first_and_an_empty_output_gets_a_hint(project):
    project.script("""
        echo = ["sh", "-c", 'echo "$#: $*" > {out}/words', "sh", "--from={resume}", "{resume}", "last"]
        main([command(echo).options(name="echo"), command(["true"]).options(name="idle")])
    """)
    shown = project.finish(project.start("experiment.py")).out
    assert shown.count("It left no file") == 1 and re.search(r"done +idle.*\n +It left no file", shown)
    assert Path(project.run().steps["echo"]["path"], "words").read_text() == "2:  last\n"
