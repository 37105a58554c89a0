"""Distillation from a local teacher and from a loopback server, with the same tokenizer and with another."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from executor import UsageError
from posttrain import DistillConfig, Endpoint, distill
from posttrain.endpoint.client import EndpointError
from posttrain.rollouts.alignment import span_differences, starts_after, text_and_starts
from posttrain.rollouts.teachers import LocalTeacher
from tests.posttrain_tests import on_policy
from tests.posttrain_tests.endpoint_server import Server, serve
from tests.posttrain_tests.histories import curve, results
from tests.posttrain_tests.stand_in import Context
from tests.posttrain_tests.test_resume import contents
from tests.posttrain_tests.tiny import TURN_END


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return on_policy.distill_config(tmp_path_factory.mktemp("distill"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return on_policy.other_tokenizer(tmp_path_factory.mktemp("other"))


def run_in(context, bench, config):
    step = distill(config).train
    return context.run(step.function, bench.arguments(step))


def divergence(run):
    return curve(run.history, "eval/val/teacher_kl")[0][1]


@pytest.mark.parametrize("same_tokenizer", [True, False])
def test_held_out_kl_falls(bench, config, other, same_tokenizer):
    config = replace(config, teacher=config.teacher if same_tokenizer else other, eval_samples=64, lr=5e-3)
    result = bench(distill(config).eval).result
    before, after = (each["eval/val/teacher_kl"] for each in (result["before"], result))
    assert after < before - 2 * result["eval/val/teacher_kl_stderr"]


def test_a_model_has_nothing_to_learn_from_itself(bench, config):
    assert abs(divergence(bench(distill(replace(config, teacher=config.model, steps=1)).train))) < 1e-5


@pytest.mark.slow
def test_the_teacher_sees_its_own_template_and_end_of_turn(bench, config, tmp_path, monkeypatch):
    asked, score = [], LocalTeacher.score

    def record(self, turns, plan):
        asked.extend(zip(turns, opinions := score(self, turns, plan), strict=True))
        return opinions

    monkeypatch.setattr(LocalTeacher, "score", record)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    teacher = on_policy.build_tiny_model(tmp_path / "teacher", seed=1, template=template)
    run_in(Context(tmp_path), bench, replace(config, teacher=teacher, steps=1, eval_samples=64))
    turn, opinion = next(each for each in asked if each[0].answer.tokens[-1] == TURN_END)
    with Server(teacher) as plain:
        text = f"user: {turn.chat.prompt[0]['content']}</s>assistant: "
        prompt = plain.tokenizer.encode(text, add_special_tokens=False).ids
        answer = [*turn.answer.tokens[:-1], plain.tokenizer.token_to_id("</s>")]
        every = plain.logprobs(prompt + answer)[len(prompt) - 1 : -1]
    np.testing.assert_allclose(opinion.logprobs, every[range(len(answer)), answer], atol=1e-4)


def test_an_endpoint_teaches_what_the_same_model_does_locally(bench, config, other, tmp_path, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", "made-up-key")
    config = replace(config, steps=1, eval_samples=1)
    local = bench(distill(replace(config, teacher=other)).train)
    with serve(other, key="made-up-key", adds_bos=False) as server:
        teacher = Endpoint(server.url, "tiny", "TEACHER_KEY", input_price=1e6, output_price=1e6)
        config, context = replace(config, teacher=teacher, teacher_tokenizer=other), Context(tmp_path / "a")
        served = run_in(context, bench, config)
        server.faults.append(lambda reply: reply | {"choices": [{"logprobs": None}]})
        with pytest.raises(EndpointError, match="do not cover the text"):
            run_in(Context(tmp_path / "b"), bench, config)
    # A server does not say where its tokens split broken characters, so some spans are longer.
    for name, tolerance in [
        ("train/teacher_kl", 1e-4),
        ("eval/val/teacher_kl", 1e-4),
        ("train/grad_norm", 0.1),
    ]:
        assert curve(served.history, name)[0] == pytest.approx(curve(local.history, name)[0], rel=tolerance)
    counted = [value for row in served.history for name, value in row.items() if "teacher_tokens" in name]
    assert sum(counted) == sum(context.charges) > 0
    assert not any(b"made-up-key" in data for data in contents(served.path).values())


def test_a_run_stopped_after_every_step_ends_with_the_same_bits(bench, config, tmp_path):
    config = replace(config, steps=3)
    alone, stopped = bench(distill(config).train), run_in(Context(tmp_path, restless=True), bench, config)
    assert stopped.attempts == 3
    assert contents(stopped.path) == contents(alone.path)
    assert results(stopped.history) == results(alone.history)


def test_a_teacher_is_needed():
    with pytest.raises(UsageError, match="teacher is not set"):
        distill(DistillConfig(train_data="prompts.jsonl"))


def test_the_tokens_of_one_character_start_together(config):
    tokenizer = Tokenizer.from_file(str(Path(config.model, "tokenizer.json")))
    encoded = tokenizer.encode("red 月 cat", add_special_tokens=False)
    assert text_and_starts(encoded.ids, tokenizer.decode) == ("red 月 cat", [0, 3, 4, 4, 4, 5])
    assert starts_after(0, encoded.offsets) == [0, 3, 4, 4, 4, 5]


def test_sentencepiece_keeps_its_spaces():
    tokenizer = Tokenizer(models.WordLevel({"▁red": 0, "▁cat": 1}, "▁red"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert text_and_starts([0, 1, 1], tokenizer.decode) == ("red cat cat", [0, 3, 7])


def test_a_token_may_straddle_the_prompt_or_leave_its_space_out():
    assert starts_after(4, [(0, 3), (3, 6), (7, 9), (9, 10)]) == [0, 2, 5]


def test_tokens_share_the_difference_of_their_span():
    by_token, total = span_differences(
        [0, 2, 5, 7], [-1, -2, -3, -4], [0, 3, 5, 6, 7], [-2, -2, -1, -1, -0.5]
    )
    assert (by_token.tolist(), total) == ([-1, -1, 1, 3.5], 3.5)
