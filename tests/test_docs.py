"""The manual's links lead somewhere, it lists every command and setting, and its examples run."""

import contextlib
import dataclasses
import os
import re
import shutil
from unittest import mock

import pytest

from executor.config.settings import Settings
from stepwell import cli
from tests.analysis_tests.archives import dpo_history, write_run
from tests.examples import Reader, blocks
from tests.posttrain_tests.tiny import build_tiny_model
from tests.project import ROOT

INSTALLING = ROOT / "docs/install.md"
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", *MANUAL, ROOT / "stepwell/starter/README.md"]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def follow(page, reader):
    for language, text in blocks(page):
        reader.follow(language, text)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), target


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert [page.name for page in MANUAL if page != index and f"({page.name})" not in index.read_text()] == []


def test_every_command_flag_and_setting_is_described(capsys):
    manual, words = "".join(page.read_text() for page in MANUAL), set()
    for command in cli._COMMANDS:
        with pytest.raises(SystemExit):
            cli.parse([command, "--help"])
        words |= {f"stepwell {command}", *re.findall(r"--[a-z-]+", capsys.readouterr().out.split("\n\n")[0])}
    words |= {field.name for field in dataclasses.fields(Settings)}
    assert " ".join(sorted(word for word in words if word not in manual)) == ""


@each_page
def test_no_example_hides_outside_a_fence(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    assert re.findall(r"\n\n {4}\S.*", prose) == []


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Gives a new copy of the project that install.md leaves, with the files that other pages name.

    Each copy lies in the same place, with its own cache, since some commands recall a folder's last launch.
    """
    home = tmp_path_factory.mktemp("lab")
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(home / "cache")):
        with contextlib.chdir(home):
            follow(INSTALLING, reader := Reader())
        furnish(reader.project)
        original = shutil.copytree(home, tmp_path_factory.mktemp("original"), dirs_exist_ok=True)

        def copy():
            shutil.rmtree(home)
            shutil.copytree(original, home)
            return reader.project.folder

        yield copy


def furnish(project):
    project.run("lr=0.01")  # Now `train` is the script's step, and no longer nine of the sweep's.
    for folder in ("experiments", "sweeps"):
        shutil.copytree(ROOT / folder, project.folder / folder)
    for name in (
        *(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")),
        "models/base",
        "models/their-adapter",
    ):
        build_tiny_model(project.folder / name)
    for name in ("corpus.txt", "notes.txt", "code.txt", "prompts.txt", "paloma/wikitext_103/val/0.jsonl.gz"):
        project.write(name, "a bb ccc dddd")
    for name in ("test.jsonl", "my_pairs.jsonl"):
        shutil.copy(project.folder / "pairs.jsonl", project.folder / name)


def as_a_dpo_project(project):
    project.write("experiment.py", blocks(ROOT / "docs/post-training.md")[0][1])
    project.edit("experiment.py", "lr=1e-5,", "lr=1e-5, keep_best='eval/val/loss',")


def with_a_wandb_sweep(project):
    project.write("train.py", "")
    project.write("data/train.csv", "x\n1")
    project.write("sweep.yaml", "program: train.py\nmethod: grid\nparameters: {epochs: {values: [2]}}")


def with_dpo_runs(project):
    def write(folder, name, lr, seed=0, speed=1, key="lr"):
        machine = {"throughput/tokens_per_second": speed, "system/host_memory_gb": 1}
        rows = [row | machine for row in dpo_history(lr, seed)]
        write_run(project.folder / folder, name, rows, {key: lr, "seed": seed})

    shutil.rmtree(project.folder / "outputs")
    for seed in (0, 2):
        write("outputs", f"lora_lr1e5_seed{seed}", 1e-5, seed)
    write("outputs", "candidate", 5e-6, speed=2)
    write("archives/old", "baseline", 5e-6)
    write("archives/full_dpo", "full", 5e-7, key="optimizer.learning_rate")
    project.write("gates.yaml", dict(blocks(ROOT / "docs/compare.md"))["yaml"])


def with_prices(project):
    project.write("stepwell.toml", "prices = { cpu = 0.04 }")


def after_a_harmless_edit(project):
    project.edit("experiment.py", '"pairs.jsonl"))', '"pairs.jsonl")).options(name="tokenize")')
    project.edit("sweep.yaml", "[0.01, 0.3, 10]", "[0.3]")
    project.run("lr=2e-5")
    project.edit("experiment.py", "lines[::4]", "lines[0::4]")


def with_its_own_sweeps(project):
    shutil.rmtree(project.folder / "sweeps")
    project.write("sweeps/rates.yaml", "experiment: ../experiment.py\nmatrix: {lr: [0.3, 10]}")


def with_the_tutorial_files(project):
    texts = [text for _, text in blocks(ROOT / "docs/your-trainer.md")]
    project.write("trl_experiment.py", texts[1])
    project.write("sweeps/trl_experiment.py", texts[1])
    project.write("trl_sweep.yaml", texts[2])


def with_logs_to_import(project):
    state = '{"log_history": [{"step": 1, "loss": 0.5}]}'
    project.write("wandb/trainer_state.json", state)
    project.write("checkpoint-500/trainer_state.json", state)
    project.write("wandb_export.csv", "Step,run - loss\n1,0.5\n")
    project.write("runs.csv", "Name,gap,wins\nrun,0.1234567,3\n")


# What a page takes its reader to have, beyond the lab.
SETTINGS = {
    "analysis.md": with_dpo_runs,
    "archives.md": with_logs_to_import,
    "compare.md": with_dpo_runs,
    "cost.md": with_prices,
    "outside-programs.md": with_a_wandb_sweep,
    "post-training-data.md": as_a_dpo_project,
    "post-training-evaluation.md": as_a_dpo_project,
    "post-training-losses.md": as_a_dpo_project,
    "post-training-models.md": as_a_dpo_project,
    "post-training-sampling.md": as_a_dpo_project,
    "post-training-stages.md": as_a_dpo_project,
    "reruns.md": after_a_harmless_edit,
    "secrets.md": lambda project: project.env.update(JUDGE_KEY="made-up-key-1"),
    "store.md": with_its_own_sweeps,
    "your-trainer.md": with_the_tutorial_files,
}


@each_page
def test_the_examples_run(page, lab):
    if page != INSTALLING:  # Those have made the lab.
        with contextlib.chdir(lab()):
            reader = Reader()
            if page.name in SETTINGS:
                SETTINGS[page.name](reader.project)
            follow(page, reader)


def test_an_example_that_nothing_checks_is_a_failure():
    for language, text in [("sh", "make it"), ("", "x = 1")]:
        with pytest.raises(pytest.fail.Exception):
            Reader().follow(language, text)
