"""The hashes that the first release gave to the built-in steps."""

import shutil

from tests.project import ROOT

FIXTURE = ROOT / "tests/fixtures/format-1-posttrain"


def test_every_built_in_step_keeps_its_released_hash(project):
    """If this fails, users' finished work is about to be computed again."""
    shutil.copy(FIXTURE / "every_step.py", project.folder / "experiment.py")
    project.write("a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}\n')
    project.write("b.jsonl", '{"prompt": "d", "chosen": "b", "rejected": "c"}\n')
    project.write("model/config.json", '{"model_type":"llama"}\n')
    project.write("train.py", "print(1)\n")
    planned = {f"{step['function']} {step['hash'][:16]}" for step in project.run("--dry-run").json["steps"]}
    assert planned == set((FIXTURE / "hashes.txt").read_text().splitlines())
