"""The sampler, against one that has no cache and no batch, and uses `jax.random` as version 0.1.0 did."""

from dataclasses import replace
from functools import reduce
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

from executor import UsageError
from posttrain import Lora, Sampling
from posttrain.data.chat import load_tokenizer
from posttrain.nn import attention, devices, models
from posttrain.planning import sampling_plan
from posttrain.sampling import programs
from posttrain.sampling.draw import Distribution, draw
from posttrain.sampling.sampler import Prompt, Sampler
from tests.posttrain_tests.tiny import FAMILIES, build_tiny_model

SAMPLING, LENGTH = Sampling(max_tokens=12, temperature=0.8), 64
STOPS = list(range(4, 24))  # so many that answers end at all lengths
_RANDOM = np.random.RandomState(0)
_SYSTEM = _RANDOM.randint(24, 300, 19).tolist()
PROMPTS = [
    Prompt.group(_SYSTEM + _RANDOM.randint(24, 300, length).tolist(), 3, (7, 2, number))
    for number, length in enumerate([1, 33, 12, 2, 20])
]
LONG = [
    Prompt.group(_SYSTEM + _RANDOM.randint(24, 300, 30).tolist(), 2, (n,)) for n in range(4)
]  # over a block


@pytest.fixture(autouse=True)
def mesh(monkeypatch):
    monkeypatch.setattr(sampling_plan, "_CPU", sampling_plan._Limits(2, 32, 16, 32))  # in scale with PROMPTS
    with devices.use_mesh():
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(build_tiny_model(tmp_path_factory.mktemp("model"), **FAMILIES["qwen2"]))


@pytest.fixture(scope="module")
def policy(folder):
    with devices.use_mesh():
        frozen = models.load(folder, "float32")
        adapters = models.init_adapters(frozen, Lora(6, 9), np.asarray(0, np.uint32))
        return frozen, jax.tree.map(lambda x: x + np.float32(0.02), adapters)


def sampler_of(folder, precision="float32", **changes):
    """It has four rows and reads two prompts at a time, so answers must wait their turn."""
    sampling, decode = replace(SAMPLING, **changes), load_tokenizer(folder).decode
    return Sampler(folder, sampling, precision, STOPS, decode, longest_prompt=52, prompts=2, group_size=2)


@eqx.filter_jit
def _plain_step(policy, tokens, position, seed):
    model, positions = models.assemble(*policy, "float32"), np.arange(LENGTH)[None]
    context = attention.explicit(positions, positions, np.tri(LENGTH, dtype=bool)[None], model.architecture)
    logits = model.logits(model(tokens[None], context)[0])[0, position]
    key = reduce(jax.random.fold_in, [*seed[1:], position], jax.random.key(seed[0]))
    noise = SAMPLING.temperature * jax.random.gumbel(key, logits.shape)
    return (logits + noise).argmax(), jax.nn.log_softmax(logits / SAMPLING.temperature)


def plain_answer(policy, prompt, seed):
    tokens, logprobs, entropies = [], [], []
    while len(tokens) < SAMPLING.max_tokens and not set(tokens) & set(STOPS):
        padded, last = np.resize(prompt + tokens, LENGTH), np.asarray(len(prompt + tokens) - 1)
        token, every = map(np.asarray, _plain_step(policy, padded, last, np.array(seed, np.uint32)))
        tokens.append(int(token))
        logprobs.append(every[token])
        entropies.append(-np.exp(every) @ every)
    return tokens, logprobs, entropies


@pytest.mark.parametrize("prompts", [PROMPTS, LONG], ids=["refilled", "read once for a group"])
def test_each_answer_is_what_its_prompt_and_seed_give_alone(folder, policy, prompts):
    groups = sampler_of(folder).sample(policy, prompts)
    for prompt, group in zip(prompts, groups, strict=True):
        for seed, answer in zip(prompt.seeds, group, strict=True):
            tokens, logprobs, entropies = plain_answer(policy, prompt.tokens, seed)
            assert answer.tokens == tokens
            assert answer.finish == ("stop_token" if tokens[-1] in STOPS else "length")
            np.testing.assert_allclose(answer.logprobs, logprobs, atol=1e-4)
            np.testing.assert_allclose(answer.entropies, entropies, atol=1e-4)
    assert {answer.truncated for group in groups for answer in group} == {True, False}


def test_other_weights_and_temperatures_need_no_compilation(folder, policy):
    first = sampler_of(folder).sample(policy, PROMPTS)
    updated, before = (policy[0], jax.tree.map(lambda x: x + np.float32(0.1), policy[1])), compiled()
    assert sampler_of(folder).sample(updated, PROMPTS) != first
    brief = [Prompt(each.tokens, [(2**32 - 1,)], max_tokens=1) for each in PROMPTS]
    assert [len(each.tokens) for [each] in sampler_of(folder, temperature=0).sample(updated, brief)] == [
        1
    ] * 5
    assert sampler_of(folder).sample(policy, PROMPTS) == first
    assert compiled() == before


def compiled():
    each = programs.empty_cache, programs.prefill, programs.copy_rows, programs.decode
    counts = list(map(devices.compilations, each))
    assert all(counts)
    return counts


def test_a_prompt_is_computed_once_and_finished_rows_are_refilled_and_then_dropped(
    folder, policy, monkeypatch
):
    prefill, decode, read, rounds = programs.prefill, programs.decode, [], []

    def counting_prefill(fixed, *rest):
        read.append(int((np.asarray(fixed[2]) >= 0).sum()))
        return prefill(fixed, *rest)

    def counting_decode(fixed, *rest):
        rounds.append((int((np.asarray(fixed.rows.remaining) > 0).sum()), len(fixed.rows.token)))
        return decode(fixed, *rest)

    (sampler := sampler_of(folder)).sample(policy, PROMPTS)  # to compile
    monkeypatch.setattr(programs, "prefill", counting_prefill)
    monkeypatch.setattr(programs, "decode", counting_decode)
    sampler.sample(policy, PROMPTS)
    assert sum(read) == len(_SYSTEM) + sum(len(each.tokens) - len(_SYSTEM) - 1 for each in PROMPTS)
    assert rounds == sorted(rounds, reverse=True) and rounds[0] == (4, 4)
    assert all(width == (4 if busy > 2 else 2) for busy, width in rounds) and rounds[-1][1] == 2


@pytest.mark.parametrize("groups", [1, 2])
def test_decoding_never_copies_the_cache(policy, groups):
    cache, rows = programs.empty_cache(policy, 4, 4096, "float32"), programs.Rows.free(4)
    fixed = programs.Decoding(
        policy, rows, Distribution.of(SAMPLING), np.array(STOPS), np.array(1), np.zeros(groups, int)
    )
    memory = programs.decode.lower(fixed, cache, "float32").compile().compiled.memory_analysis()
    assert memory.temp_size_in_bytes < jax.tree.leaves(cache)[0].nbytes / 4


def test_one_long_prompt_does_not_shape_the_calls_without_it(folder):
    sampler = Sampler(folder, SAMPLING, "float32", STOPS, str, longest_prompt=4084, prompts=2)
    for tokens, length in [(9, 512), (501, 1024), (4084, 4096)]:
        assert (
            sampler._plan_call([Prompt([5] * tokens, [(0,)])], [np.full(tokens - 1, 5)])[0].length == length
        )


def test_a_stop_string_ends_an_answer_at_the_token_that_completes_it(folder, policy):
    plain = sampler_of(folder)
    answers = [answer for group in plain.sample(policy, PROMPTS) for answer in group if answer.truncated]
    whole, end, stop = next(
        (answer, end, text[1:])
        for answer in answers
        for end in range(4, 12)
        if (text := plain.text(replace(answer, tokens=answer.tokens[end - 2 : end]))).isascii()
        and len(text) > 3
    )
    stopping = sampler_of(folder, stop=("never said", stop))
    cut = stopping.sample(policy, PROMPTS)[whole.prompt][whole.sample]
    assert (cut.tokens, len(cut.logprobs), cut.finish) == (whole.tokens[:end], end, "stop_string")
    assert stopping.text(cut) == plain.text(whole).partition(stop)[0]


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [
        (2, 1, {1, 3}),
        (99, 1, {0, 1, 2, 3}),
        (1, 0.9, {1}),
        (3, 0.75, {1, 3}),
        (9, 0.75, {0, 1, 3}),
        (9, 1e-9, {1}),
    ],
)
def test_top_k_and_then_top_p_keep_the_likeliest_tokens(top_k, top_p, kept):
    probs = np.array([0.2, 0.4, 0.1, 0.3], np.float32)
    logits, noise = np.tile(2 * np.log(probs), (4, 1)), 100 * np.eye(4, dtype=np.float32)
    drawn = jax.jit(draw)(logits, noise, Distribution.of(Sampling(temperature=2, top_k=top_k, top_p=top_p)))
    assert set(drawn.token.tolist()) == kept
    np.testing.assert_allclose(drawn.logprob, np.log(probs[np.asarray(drawn.token)]), atol=1e-6)


def test_what_cannot_be_sampled_is_refused(folder, policy):
    with pytest.raises(UsageError, match="exceed the model's context of 4096"):
        sampler_of(folder, max_tokens=4090)
    for tokens, message in [([], "no tokens"), ([10**6], "different vocabulary"), ([5] * 53, "no room")]:
        with pytest.raises(UsageError, match=message):
            sampler_of(folder).sample(policy, [Prompt(tokens, [(0,)])])
    with pytest.raises(FloatingPointError, match="not finite"):
        sampler_of(folder).sample(
            (policy[0], jax.tree.map(lambda x: x + np.float32("nan"), policy[1])), PROMPTS
        )


@pytest.mark.slow
def test_bfloat16_has_a_cache_of_half_the_size_and_nearly_the_same_logprobs(folder, policy):
    cache = programs.empty_cache(policy, 1, LENGTH, "bfloat16")
    assert {str(array.dtype) for array in jax.tree.leaves(cache)} == {"bfloat16"}
    exact, rounded = (sampler_of(folder, each).sample(policy, PROMPTS) for each in ("float32", "bfloat16"))
    pairs = [pair for groups in zip(exact, rounded, strict=True) for pair in zip(*groups, strict=True)]
    same = [(one, other) for one, other in pairs if one.tokens == other.tokens]
    assert len(same) > len(pairs) / 2
    for one, other in same:
        np.testing.assert_allclose(one.logprobs, other.logprobs, atol=0.2)
