import asyncio
import json
import re
from pathlib import Path

import pytest

from executor import Source, UsageError, run
from executor.api import Store
from posttrain import Endpoint, judge
from tests.posttrain_tests.endpoint_server import serve
from tests.posttrain_tests.stand_in import Bench, Context

SAMPLES = [("a", "no", "yes!"), ("b", "no", "yes"), ("c", "same", "same"), ("d", "maybe", "no")]


def samples_in(folder, samples=SAMPLES, name="samples.json"):
    rows = [dict(zip(("prompt", "base", "tuned"), each, strict=True)) for each in samples]
    (folder / name).write_text(json.dumps(rows))
    return Source(folder / name)


def length(prompt, answer):
    return len(answer)


async def longer(prompt, first, second):
    await asyncio.sleep(0)
    return len(first) > len(second)


def always_first(prompt, first, second):
    return 1


@pytest.mark.parametrize(("by", "pairwise"), [(length, False), (longer, True)])
def test_the_win_rate_counts_a_tie_as_half_and_has_its_error(tmp_path, by, pairwise):
    result = Bench(tmp_path)(judge(samples_in(tmp_path), by, pairwise)).result
    assert [result[f"judge/{name}"] for name in ("win_rate", "wins", "ties", "losses")] == [0.625, 2, 1, 1]
    assert result["judge/win_rate_stderr"] == pytest.approx(0.23936, abs=1e-5)
    assert pairwise or (result["judge/score"], result["before"]["judge/score"]) == (3.25, 3.25)


def test_a_preference_for_one_position_cancels_out(tmp_path):
    result = Bench(tmp_path)(judge(samples_in(tmp_path), always_first, pairwise=True)).result
    assert (result["judge/win_rate"], result["judge/first_answer_win_rate"]) == (0.5, 1)


def test_a_function_is_asked_nothing_twice_across_stops_and_failures(tmp_path):
    step, asked, ctx = judge(samples_in(tmp_path), length), [], Context(tmp_path)

    def flaky(*case):
        asked.append(case)
        return length(*case) / (len(asked) != 3)

    arguments = Bench(tmp_path).arguments(step) | {"by": flaky}
    with pytest.raises(ZeroDivisionError):
        ctx.run(step.function, arguments)
    ctx.checkpoint_due = True
    assert ctx.run(step.function, arguments).result["judge/win_rate"] == 0.625
    assert (len(asked), len(set(asked))) == (8, 7)  # The call that failed is made again.


def test_a_failed_call_of_an_async_judge_is_named_and_loses_no_other(tmp_path):
    step, asked, ctx = judge(samples_in(tmp_path), length), [], Context(tmp_path)

    class Flaky:
        async def __call__(self, *case):
            asked.append(case)
            return length(*case) / (len(asked) != 1)

    arguments = Bench(tmp_path).arguments(step) | {"by": Flaky()}
    with pytest.raises(ZeroDivisionError, match="was given 'a', 'yes!'"):
        ctx.run(step.function, arguments)
    assert len(asked) == 7
    assert ctx.run(step.function, arguments).result["judge/win_rate"] == 0.625
    assert asked[7:] == asked[:1]


def test_what_cannot_be_judged_is_never_scored(tmp_path):
    samples, bench = samples_in(tmp_path), Bench(tmp_path)
    with pytest.raises(UsageError, match=r"must take \(prompt, first, second\)"):
        judge(samples, length, pairwise=True)
    with pytest.raises(UsageError, match="for the prompt 'a' must be None or a finite number, not nan"):
        bench(judge(samples, lambda prompt, answer: float("nan")))
    with pytest.raises(UsageError, match="no verdict on 4 of 4"):
        bench(judge(samples, lambda prompt, answer: None))
    many = samples_in(tmp_path, [*SAMPLES * 3, ("skip", "no", "yes")], "many.json")
    result = bench(judge(many, lambda prompt, answer: None if prompt == "skip" else len(answer))).result
    assert (result["judge/win_rate"], result["judge/unjudged"]) == (0.625, 1)


def by_length(messages):
    answers = re.findall(r"<answer\w+>\n(.*)\n", messages[0]["content"])
    if len(answers) == 1:
        return f"Not [[1]], but [[{len(answers[0])}{'/10' * ('!' in answers[0])}]]."
    return f"Not [[tie]], but [[{'A' if len(answers[0]) > len(answers[1]) else 'B'}]]."


def test_an_endpoint_is_paid_once_for_what_two_steps_share_and_its_key_is_not_stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TINY_PASS", "open-sesame")
    with serve(
        answer=lambda chat: f"Your key is open-sesame. {by_length(chat)}", key="open-sesame"
    ) as server:
        by = Endpoint(server.url, "tiny", key_env="TINY_PASS", input_price=0, output_price=1e5)
        scored, paired = run([judge(samples_in(tmp_path), by, pairwise) for pairwise in (False, True)])
        assert scored.result["judge/win_rate"] == paired.result["judge/win_rate"] == 0.625
        assert len(server.requests) == 7 + 6
        other = samples_in(tmp_path, [*SAMPLES[:3], ("d", "maybe", "surely")], "other.json")
        assert run(judge(other, by)).result["judge/win_rate"] == 0.875
        assert len(server.requests) == 7 + 6 + 1
    assert not any(b"sesame" in file.read_bytes() for file in Path("outputs").rglob("*") if file.is_file())
    assert sum(step["cost"].known for step in Store("outputs").steps()) == pytest.approx(14)
