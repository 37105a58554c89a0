"""What GRPO is made of, without a model: prompts, rewards, advantages, turns and packing."""

import asyncio
import functools
import sqlite3
import sys
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from executor import Hardware, UsageError
from posttrain import DistillConfig, Holdout, distill, grpo
from posttrain.data.chat import ChatTemplate, load_tokenizer
from posttrain.data.formats import ChatExample
from posttrain.data.prompt_cache import Question, open_prompts
from posttrain.data.token_cache import Example
from posttrain.objectives.policy_gradient import PolicyGradient, answer_weights, group_advantages
from posttrain.planning.bin_packing import Shape
from posttrain.planning.packing import pack_by_token
from posttrain.planning.rollout_shapes import merge_tokens
from posttrain.rollouts.calls import open_caller
from posttrain.rollouts.episodes import Episode, Player, Turn, as_message
from posttrain.rollouts.feedback import RewardCritic
from posttrain.rollouts.rewards import RewardError, TrainerState
from posttrain.sampling.sampler import Answer
from posttrain.settings import PolicyLoss, Rewards, Rollouts
from posttrain.steps.on_policy import estimate_training
from posttrain.steps.preview import preview
from tests.posttrain_tests import on_policy
from tests.posttrain_tests.tiny import EOS, TURN_END, write_rows

NAN = float("nan")
ASKED = ChatExample([{"role": "user", "content": "Which?"}], (), {})


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return on_policy.grpo_config(tmp_path_factory.mktemp("rollouts"))


def feedback(*terms, texts=("a", "bb", "ccc", "dddd"), batch=4, heartbeat=lambda: None):
    episodes = []
    for text in texts:
        question = Question([1], ASKED, {"Right Answer": "bb", "tags": ["x"], "prompt": "raw"})
        episodes.append(Episode(question, ASKED, [1, 7], [Turn(ASKED, 1, Answer(0, 0, [7]), "", text)]))
        episodes[-1].add(as_message(text, True))
    weighted = tuple(term if isinstance(term, tuple) else (term, 1.0) for term in terms)
    with open_caller(heartbeat) as caller:
        return RewardCritic(Rewards(weighted), caller, batch).feedback(
            episodes, 2, TrainerState(3, 9, 0.5), None
        )


def test_a_reward_gets_what_trl_gives_it():
    given = {}

    def spy(prompts, completions, log_metric, log_extra, **others):
        given.update(others, prompts=prompts, completions=completions)
        log_metric("seen", 2), log_metric("seen", 4), log_extra("note", [""] * 4)
        return np.arange(4)

    assert feedback(spy).metrics["seen"] == 3
    assert (given["prompts"], given["completion_ids"]) == ([ASKED.prompt] * 4, [[7]] * 4)
    assert given["completions"][1] == [{"role": "assistant", "content": "bb"}]
    assert (given["Right Answer"], given["trainer_state"].global_step) == (["bb"] * 4, 3)


def test_rewards_are_weighted_and_none_is_not_zero():
    async def right(completions, right_answer, tags):
        assert tags[0].pop() == "x"  # Each function has a copy.
        return [c[0]["content"] == a or None for c, a in zip(completions, right_answer, strict=True)]

    found = feedback((right, 2.0), (functools.partial(right), 0.5), lambda **_: [1, 1, None, 5])
    np.testing.assert_array_equal(found.scores, [[1, 3.5], [NAN, 5]])
    assert np.concatenate(found.advantages).tolist() == [-1.25, 1.25, 0, 0]
    assert found.mean == found.metrics["reward"] == 9.5 / 3
    assert found.metrics["frac_unscored"] == 0.25
    assert {"rewards/right/mean", "rewards/right_2/mean", "rewards/lambda/std"} < found.metrics.keys()


def test_slow_rewards_wait_together_and_a_plain_one_keeps_its_thread():
    together, thread = threading.Barrier(6, timeout=60), threading.current_thread()

    def one(completion):
        together.wait()
        return len(completion[0]["content"])

    async def awaited(completions):
        await asyncio.to_thread(together.wait)
        return [0] * len(completions)

    def plain(completions):
        together.wait()
        return [threading.current_thread() is thread] * len(completions)

    assert feedback(plain, one, awaited).scores.tolist() == [[2, 3], [4, 5]]


def test_a_large_set_is_scored_in_batches_of_whole_groups_and_each_call_is_a_sign_of_life():
    beats = []

    async def awaited(completion_texts):
        return [10 * len(completion_texts[0])] * 2

    terms = awaited, lambda completions: [len(completions)] * 2, lambda completion: 0
    found = feedback(*terms, batch=3, heartbeat=lambda: beats.append(threading.current_thread()))
    assert found.scores.tolist() == [[12, 12], [32, 32]]
    assert beats == [threading.current_thread()] * (2 + 2 + 4)


async def exits(completion):
    sys.exit(0)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda **_: sys.exit(3), r"exit\(3\) was called"),
        (exits, r"exit\(0\) was called.* on the answer"),
        (lambda completion_texts: (1 / (len(t) - 2) for t in completion_texts), "ZeroDivisionError.*'bb'"),
        (lambda completions: [c.strip() for c in completions], "is a list of messages"),
        (lambda **_: np.array(1.0), r"but it returned array"),
        (
            lambda completion_texts: [1 / (len(t) - 3) for t in completion_texts],
            "ZeroDivisionError.*'ccc' to 'Which",
        ),
        (lambda completion: int(completion[0]["content"]), "ValueError.* the answer '[a-d]+'"),
        (lambda **_: [0, NAN, 0, 0], "returned nan for the answer 'bb'"),
        (lambda **_: [0, 0, 0, "1"], "returned '1' for the answer 'dddd'"),
        (lambda **_: [[0]] * 4, r"returned \[0\] for"),
        (lambda **_: [0, 0], "each of the 4 completions, but it returned 2 values"),
        (lambda **_: None, "but it returned None"),
    ],
)
def test_a_broken_reward_is_named_with_its_sample(reward, message):
    with pytest.raises(RewardError, match=f"The reward (lambda|exits) .*{message}"):
        feedback(reward)


def test_a_reward_that_needs_a_missing_column_is_told_which_there_are():
    with pytest.raises(UsageError, match=r"takes 'solution'.*Right Answer"):
        feedback(lambda completions, solution: [])


def test_advantages_follow_trl_and_equal_rewards_give_exactly_none():
    rewards = np.array([[0.1, 0.1, 0.1], [1, 2, 6], [NAN, 1, 3]])
    centred = np.array([[0, 0, 0], [-2, -1, 3], [0, -1, 1]])
    np.testing.assert_array_equal(group_advantages(rewards, "none"), centred)
    for scale, deviation in [("group", np.sqrt([[1], [7], [2]])), ("batch", np.nanstd(rewards, ddof=1))]:
        np.testing.assert_allclose(group_advantages(rewards, scale), centred / (deviation + 1e-4), atol=0)


@pytest.mark.parametrize("normalization", ["dapo", "dr_grpo", "grpo"])
def test_an_all_masked_batch_has_no_weight(normalization):
    assert answer_weights(np.zeros(3, int), normalization, 8).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [("<think>\nHm, 4?\n</think>\n\n5", "Hm, 4?", "5"), ("<think>Hm, 4", "Hm, 4", ""), ("5", None, "5")],
)
def test_reasoning_is_no_part_of_the_answer(text, reasoning, answer):
    message = as_message(text, model_reasons=True)
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, answer)
    assert as_message(text, model_reasons=False)["content"] == text


class Scripted:
    """Stands in for a sampler, so that answers have the tokens that their text would get."""

    def __init__(self, tokenizer, ending):
        self.tokens = tokenizer.encode("red cat", add_special_tokens=False) + ending
        self.finish = "stop_token" if ending else "stop_string"

    def sample(self, policy, prompts):
        return [[Answer(0, 0, self.tokens, finish=self.finish) for _ in each.seeds] for each in prompts]

    def text(self, answer):
        return "red cat"


def play(config, ending=(TURN_END,), size=1, **settings):
    template = ChatTemplate(load_tokenizer(Path(config.model)))
    settings = Rollouts(1, 8, **{"environment": on_policy.Echo, "max_turns": 3} | settings)
    with open_caller() as caller:
        player = Player(settings, template, Scripted(template.tokenizer, list(ending)), caller)
        question = Question(template.encode_prompt(ASKED), ASKED, {"turns": 5})
        with player.play(None, [question], size, (0,)) as episodes:
            return episodes[0], template.tokenizer


@pytest.mark.parametrize("ending", [[TURN_END], [], [EOS]])
def test_turns_are_joined_as_the_template_renders_the_whole_chat(config, ending):
    episode, tokenizer = play(config, ending)
    whole = tokenizer.apply_chat_template(episode.chat.prompt, return_dict=False)
    assert len(episode.turns) == len(episode.environment.said) == 3
    assert [t for t in episode.tokens if t != EOS] == whole[: -1 if ending == [TURN_END] else -2]


def test_an_environment_keeps_its_thread_and_is_closed_even_after_a_failure(config):
    opened, closed = [], []

    class Database:
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")
            opened.append(self)

        def reply(self, said):
            return str(self.connection.execute("select 6 * 7").fetchone()[0])

        def close(self):
            self.connection.close()
            closed.append(self)

    class Gym(Database):
        def reply(self, said):
            return "Go on", False

    assert play(config, size=70, environment=Database)[0].completion[1]["content"] == "42"
    with pytest.raises(RuntimeError, match=r"must return text, messages, or None.*Go on"):
        play(config, size=3, environment=Gym)
    assert len(opened) == len(set(closed)) == 73


def test_an_episode_that_runs_out_of_room_is_truncated(config):
    episode, _ = play(config, episode_tokens=30)
    assert (episode.truncated, len(episode.turns), episode.chat.prompt[-1]["role"]) == (True, 1, "assistant")


def test_a_failing_environment_is_reported_with_the_answer(config):
    class Broken(on_policy.Echo):
        def reply(self, answer):
            return {}[answer]

    with pytest.raises(RuntimeError, match="`reply` failed on the answer 'red cat'"):
        play(config, environment=Broken)


@pytest.mark.parametrize("shared", [True, False])
def test_packing_by_token_scores_each_token_once_after_its_own_prefix(shared):
    rng, examples = np.random.RandomState(0), []
    for prompt in (rng.randint(0, 3, rng.randint(1, 12)) for _ in range(6)):
        for length in rng.randint(1, 9, 8):
            is_scored = np.append(rng.rand(length - 1) < 0.8, True)
            examples.append(Example(prompt, (rng.randint(0, 3, length),), is_scored))
    wanted = [
        [*each.prompt, *each.answers[0][: at + 1]]
        for each in examples
        for at in np.flatnonzero(each.is_scored)
    ]
    found = {}
    left, merged = merge_tokens(examples)
    for _, rows, indices, *_ in pack_by_token(left, [Shape(2, 40, 32, shared), Shape(2, 16, 8, shared)], 2):
        for row, at in zip(*np.nonzero(indices >= 0), strict=True):
            source = rows.sources[row, at]
            seen = rows.tokens[row, : source + 1][rows.subtree_end[row, : source + 1] > source]
            assert found.setdefault(indices[row, at], whole := [*seen, rows.targets[row, at]]) is whole
    assert [found[n] for n in merged] == wanted
    assert len(found) == len(set(map(tuple, wanted))) < len(wanted)


def test_short_answers_are_spread_over_the_lanes_in_short_rows():
    examples = [Example(np.arange(30), (np.full(11, n),)) for n in range(12)]
    shapes = [Shape(1, length, length, True) for length in (240, 144, 96)]
    assert [each.shape.length for each in pack_by_token(examples, shapes, lanes=2)] == [96, 96]
    assert [each.shape.length for each in pack_by_token(examples[:11], shapes, lanes=1)] == [144]


def test_a_token_that_answers_share_costs_what_it_would_in_each():
    settings, merged = PolicyLoss(beta=0.3, iterations=2), np.array([0, 1, 2, 0, 1, 2, 0])
    given = np.array([1, 1, 1, -2, -2, -2, 0.5]), np.linspace(0.1, 0.7, 7), np.full(7, -1.1)
    reference, old, now = np.array([[-1, -2, -3], [-1, -1, -1], [-0.5, -1.5, -1.05]])
    together = PolicyGradient(settings, merged, *given, reference, old).metrics(np.arange(3), now)
    apart = PolicyGradient(settings, np.arange(7), *given, reference[merged], old[merged])
    assert together == pytest.approx(apart.metrics(np.arange(7), now[merged]))
    assert (together["clip_ratio/high_mean"], together["clip_ratio/low_mean"]) == (2 / 7, 1 / 7)


def read(bench, config, data, **changes):
    sets = open_prompts(bench(grpo(replace(config, train_data=data, **changes)).tokenize).path)
    return {name: each.read(np.arange(len(each))) for name, each in sets.items()}


def test_prompts_keep_their_columns_through_a_split_and_a_mix(bench, config, tmp_path):
    rows = [{"prompt": f"{'red ' * n}{n}?", "n": n, "tests": [[n, 1.5]]} for n in range(8)]
    (tmp_path / "more.csv").write_text("\ufeffQuestion,n\r\nblue 8?,8\r\n\r\nblue 9?,9\r\n")
    mix = {write_rows(tmp_path / "rows.jsonl", rows): 1, str(tmp_path / "more.csv"): 1}
    sets, tokenizer = read(bench, config, mix), load_tokenizer(Path(config.model))
    for tokens, chat, columns in (each for questions in sets.values() for each in questions):
        assert chat.prompt[0]["content"].endswith(f"{columns['n']}?")
        assert chat.prompt[0]["content"] in tokenizer.decode(tokens)
        assert columns["tests"] == (None if isinstance(columns["n"], str) else [[columns["n"], 1.5]])
    train, val = ({int(each.columns["n"]) for each in sets[name]} for name in ("train", "val"))
    assert (train | val, train & val) == (set(range(10)), set())


def test_an_environments_tasks_may_share_their_prompt(bench, config, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Guess.", "turns": n} for n in range(4)])
    sets = read(bench, config, data, environment=on_policy.Echo, holdout=Holdout(0.5))
    assert [len(sets[name]) for name in ("train", "val")] == [2, 2]
    with pytest.raises(UsageError, match="only one prompt"):
        read(bench, config, data)


def test_a_preview_shows_the_prompt_as_the_model_gets_it(bench, config):
    step = grpo(config).tokenize
    [shown] = preview(SimpleNamespace(function=step.function, arguments=bench.arguments(step)), 1)
    [run] = shown["examples"][0]["example"]
    assert (run["trained"], run["text"].endswith("0.0?<|im_end|>\n<|im_start|>assistant\n")) == (False, True)


def test_a_quote_grows_with_the_work_and_counts_a_teachers_memory(bench, config):
    def quote(pipeline):
        hardware = Hardware("H100", "gpu", 2, 1, 80 * 10**9, 4e14, 2e14)
        given = bench.arguments(pipeline.train)
        return estimate_training(hardware, **given | {"data": SimpleNamespace(url=str(given["data"].path))})

    plain, longer = (quote(grpo(replace(config, steps=steps, eval_every=8))) for steps in (8, 80))
    shared = {name: value for name, value in vars(config).items() if hasattr(DistillConfig(), name)}
    taught = quote(distill(DistillConfig(teacher=config.model, **shared | {"eval_every": 8})))
    assert 9 < longer.seconds / plain.seconds <= 10
    assert (taught.seconds > plain.seconds, taught.memory > plain.memory) == (True, True)


def test_prompts_that_are_too_long_are_counted(bench, config):
    with pytest.raises(UsageError, match=r"(?s)too_long.*would fit all"):
        read(bench, config, config.train_data, max_length=16)
