import io
import json
import shutil
from dataclasses import replace

import pytest

from executor import UsageError, run
from posttrain import Sampling, dpo
from stepwell import cli
from stepwell_common.text import printable
from tests.posttrain_tests.tiny import build_tiny_model, tiny_config


@pytest.fixture
def chat(monkeypatch, capsys):
    def chat(typed, *words):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        args = cli.parse(["chat", "--max-tokens", "12", "--max-length", "128", *map(str, words)])
        assert args.run(args) == 0
        return capsys.readouterr().out

    return chat


def test_a_conversation_remembers_its_turns_until_it_is_reset(chat, tmp_path):
    model = build_tiny_model(tmp_path)
    first, second = (chat(typed, model, "--temperature", 0) for typed in ("red cat\n", "\nmoon"))
    assert chat("\ufeffred cat\n/reset\nmoon\n", model, "--temperature", 0) == first + second
    both = chat("red cat\nmoon\n", model, "--temperature", 0)
    assert both.startswith(first) and both != first + second
    with pytest.raises(UsageError, match="there is room for 116"):
        chat("moon " * 200, model)
    with pytest.raises(UsageError, match="Convert the input"):
        chat("caf\udce9", model)


@pytest.mark.slow
def test_a_run_and_its_checkpoint_answer_as_in_generate(chat, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"chat_template": "plain", "keep_every": 2, "lm_eval": None, "lr": 0.05, "steps": 4}
    config = replace(tiny_config(tmp_path), prompts=("red cat",), sampling=Sampling(12), **settings)
    last, early = run(
        [dpo(replace(config, checkpoint=each)).generate for each in (None, "step-2")], workers=1
    )

    def said(step, side):
        return printable(json.loads((step.path / "samples.json").read_bytes())[0][side]) + "\n\n"

    assert len({said(last, "base"), said(last, "tuned"), said(early, "tuned")}) == 3
    assert chat("red cat", "train_dpo") == said(last, "tuned")
    assert chat("red cat", "train_dpo", "--base") == said(last, "base")
    assert chat("red cat", "train_dpo", "--checkpoint", "step-2") == said(early, "tuned")
    assert chat("red cat", early.hash) == said(early, "tuned")
    with pytest.raises(UsageError, match="It kept step-2"):
        chat("", "train_dpo", "--checkpoint", "best")
    shutil.move(config.model, "moved")
    with pytest.raises(UsageError, match="give --model"):
        chat("", "train_dpo")
    assert chat("red cat", "train_dpo", "--model", "moved") == said(last, "tuned")
