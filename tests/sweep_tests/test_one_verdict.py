"""A sweep, `rank` and the page give one verdict, before and after its runs are evaluated again."""

import html
import json
import shutil
from pathlib import Path

from stepwell.cli import parse

EXPERIMENT = """
import json

@dataclass(frozen=True)
class Config:
    lr: int = 1
    test: bool = False

@step
def train(ctx, lr: int):
    for n in (1, 2):
        ctx.log({"train/loss": lr / n}, step=n)
    return {"weight": lr}

@step
def evaluate(ctx, run: Artifact, lr: int, sets: list[str]):
    names = [f"eval/{name}/loss" for name in sets]
    rows = [{"id": n, "text": f"prompt {n}", name: lr * n} for name in names for n in range(9)]
    (ctx.out / "per_example.jsonl").write_text("\\n".join(map(json.dumps, rows)))
    return dict.fromkeys(names, lr * 4)

@step
def export(ctx, run: Artifact):
    pass

def build(config: Config):
    run = train(config.lr)
    return [evaluate(run, config.lr, ["val"] + ["test"] * config.test), export(run)]
"""


def test_the_sweep_rank_and_the_page_agree_and_evaluating_again_adds_to_the_runs(lab, capsys, monkeypatch):
    def command(*words):
        args = parse([*words, "--json"])
        args.run(args)
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(lab.project.folder)
    lab.project.script(EXPERIMENT)
    lab.write("matrix: {lr: [1, 2]}\nselect: {minimize: eval/val/loss, winner_only: export}")
    first = lab.sweep().json
    assert "compared in pairs" in first["verdict"]["detail"]
    assert first["verdict"]["detail"] in html.unescape(Path(first["report"]).read_text())

    again = lab.sweep("test=true").json
    ranking = command("rank", "outputs", "--minimize", "eval/val/loss")
    assert ranking["verdict"] == first["verdict"] == again["verdict"]
    assert (len(ranking["used"]), ranking["notices"]) == (2, [])
    compared = command("compare", "lr1", "lr2", "--examples", "eval/test/loss")
    assert list(compared["config"]) == ["lr"]
    assert compared["examples"]["largest"][0]["text"] == "prompt 8"


def test_a_cached_sweep_leaves_its_page_alone_until_that_or_a_run_changes(lab):
    def is_written_again(*flags):
        (stamp := reports / "sweep_live.js").write_text("")  # Writing the page also writes this.
        assert lab.sweep(*flags).json["verdict"] == first["verdict"]
        return bool(stamp.read_text())

    lab.write(
        "matrix: {lr: [4, 5]}\nbase: {steps: 2, seed: 1}\nselect: {maximize: score, winner_only: export}"
    )
    reports = Path((first := lab.sweep().json)["report"]).parent
    assert "lr=5" in first["verdict"]["headline"] and not is_written_again()
    (reports / "sweep.html").write_text("")
    assert is_written_again()
    shutil.rmtree(reports.parent / "runs")
    assert is_written_again()
    assert is_written_again("--force", "lr5/export")
    lab.project.run("lr=4", "steps=2", "seed=1")  # It exports the loser, which the sweep has no need to plan.
    assert is_written_again()
