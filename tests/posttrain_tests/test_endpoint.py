import math
import threading
from dataclasses import replace

import numpy as np
import pytest

from executor import UsageError, step
from executor.identity.graph import Graph
from posttrain import Endpoint
from posttrain.endpoint import client
from posttrain.endpoint.client import Client, EndpointError
from posttrain.endpoint.echo import align
from tests.posttrain_tests.endpoint_server import serve
from tests.posttrain_tests.stand_in import Context
from tests.posttrain_tests.tiny import build_tiny_model


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT_SECONDS", 0.001)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    with serve(build_tiny_model(tmp_path_factory.mktemp("teacher"))) as server:
        yield server


def client_of(server, ctx=None, **settings):
    return Client(ctx or Context(None), Endpoint(server.url, "tiny", **settings))


def chats(*texts):
    return [[{"role": "user", "content": text}] for text in texts]


def shout(messages):
    return messages[0]["content"].upper()


@pytest.mark.parametrize("text", ["red cat<|im_end|>\n", " 月月, é \ufffd moon 🌙", "<s>one two"])
def test_scores_cover_the_text_and_add_up_to_the_models_own(teacher, text):
    [spans] = client_of(teacher).score([text])
    assert "".join(text[each.start : each.end] for each in spans) == text
    tokens = teacher.tokenizer.encode(text.removeprefix("<s>")).ids  # with one BOS, whoever adds it
    expected = teacher.logprobs(tokens)[np.arange(len(tokens) - 1), tokens[1:]].sum()
    assert sum(each.logprob for each in spans[text.startswith("<s>") :]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("tokens", "spans"),
    [
        (["a", " \ufffd", "\ufffd", "\ufffd", " b"], [("a", 1), (" 月", 3), (" b", 1)]),
        (["a", " ", "", "", "月", " b"], [("a", 1), (" ", 1), ("月", 3), (" b", 1)]),
        (["a", " ", "bytes:\\xe6\\x9c", "bytes:\\x88", " b"], [("a", 1), (" ", 1), ("月", 2), (" b", 1)]),
        (["a", "", "\ufffd", "\ufffd", "\ufffd", "b"], [("a", 1), (" 月", 4), (" b", 1)]),
        (["a", " 月"], None),
        (["a", " b"], None),
        (["a", "\ufffd"], None),
    ],
)
def test_tokens_that_split_a_character_share_a_span_however_a_server_writes_them(tokens, spans):
    text = "a 月 b"
    found = align(text, tokens, [1.0] * len(tokens))
    assert (found and [(text[start:end], count) for start, end, count in found]) == spans


@pytest.mark.parametrize(
    "change",
    [
        lambda echoed: {name: values[-1:] for name, values in echoed.items()},  # as llama.cpp does
        lambda echoed: {name: values[:2] for name, values in echoed.items()},
        lambda echoed: echoed | {"token_logprobs": [None] * len(echoed["tokens"])},
        lambda echoed: echoed | {"token_logprobs": [-math.inf] * len(echoed["tokens"])},
        lambda echoed: None,
    ],
)
def test_a_reply_that_does_not_cover_the_text_is_an_error(teacher, change):
    teacher.faults = [
        lambda reply: reply | {"choices": [{"logprobs": change(reply["choices"][0]["logprobs"])}]}
    ]
    with pytest.raises(EndpointError, match="do not cover the text"):
        client_of(teacher).score(["red cat and dog"])


def test_calls_go_out_together_come_back_in_order_and_are_paid_for_once():
    together, ctx = threading.Barrier(4, timeout=60), Context(None)

    def answer(messages):
        together.wait()
        return shout(messages)

    with serve(answer=answer) as server:
        for _ in range(2):
            caller = client_of(server, ctx, concurrency=4, input_price=2, output_price=10)
            assert list(caller.chat(chats(*"abcdefgh"))) == list("ABCDEFGH")
    assert len(server.requests) == 8
    assert sum(ctx.charges) == pytest.approx(8 * (100 * 2 + 10 * 10) / 1e6)


def test_busy_and_slow_replies_are_retried_and_refusals_are_not():
    released = threading.Event()
    with serve(answer=shout) as server:
        server.faults = [429, 503, 500]
        caller = client_of(server, retries=3, parameters={"temperature": None, "seed": 1})
        assert list(caller.chat(chats("a"))) == ["A"]
        assert caller.usage == {"requests": 1, "input_tokens": 100, "output_tokens": 10}
        assert server.requests == [{"model": "tiny", "messages": chats("a")[0], "seed": 1}] * 4
        for faults, timeout, message in [
            ([503, 503], 60, "answered 503 .*Not now.* on try 2 of 2"),
            ([307], 60, "answered 307 .*redirect is not followed"),
            ([400], 60, "answered 400 .*Not now"),
            ([lambda reply: {"choices": []}], 60, "not OpenAI's"),
            ([lambda reply: released.wait(60)] * 2, 0.05, "within timeout=0.05 seconds, on try 2"),
        ]:
            server.faults = faults
            with pytest.raises(EndpointError, match=message):
                list(client_of(server, retries=1, timeout=timeout).chat(chats("b")))
        released.set()


def test_each_failed_try_is_a_sign_of_life_while_the_reply_is_awaited(monkeypatch):
    monkeypatch.setattr(client, "_CHARGE_SECONDS", 0.001)
    ctx, seen = Context(None), threading.Event()
    ctx.charge = lambda usd: seen.set() if usd == 0 else None
    with serve(answer=shout) as server:
        server.faults = [503, lambda reply: seen.wait(30) and reply]
        assert list(client_of(server, ctx).chat(chats("a"))) == ["A"]


def test_a_wrong_key_stops_the_other_calls_and_is_not_repeated(monkeypatch):
    with serve(answer=shout, key="open sesame") as server:
        with pytest.raises(UsageError, match="Set TINY_KEY"):
            client_of(server, key_env="TINY_KEY")
        monkeypatch.setenv("TINY_KEY", "open barley")
        with pytest.raises(EndpointError, match=r"401 .*Bearer \[secret\].*Check the key"):
            list(client_of(server, key_env="TINY_KEY", concurrency=2).chat(chats(*"abcdefgh")))
        assert len(server.requests) <= 2
        monkeypatch.setenv("TINY_KEY", "open sesame\n")
        assert list(client_of(server, key_env="TINY_KEY").chat(chats("a"))) == ["A"]


@step(version="1")
def calls(ctx, endpoint: Endpoint): ...


def test_the_model_is_hashed_and_the_url_only_without_a_revision():
    def hash_of(endpoint, **changes):
        return Graph().add([calls(replace(endpoint, **changes))])

    plain = Endpoint("http://127.0.0.1:1/v1", "big")
    pinned, moved = replace(plain, revision="2026-08"), "http://127.0.0.1:2/v1"
    assert hash_of(plain) == hash_of(plain, key_env="K", input_price=1, output_price=2, retries=0, timeout=5)
    assert hash_of(pinned) == hash_of(pinned, url=moved)
    for change in ({"url": moved}, {"model": "small"}, {"revision": "2"}, {"parameters": {"seed": 1}}):
        assert hash_of(plain) != hash_of(plain, **change)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": "127.0.0.1:1"}, "must be like http"),
        ({"url": "http://me:hunter2@127.0.0.1:1/v1"}, "no login"),
        ({"url": "http://127.0.0.1:1/v1/chat/completions"}, "the API's root"),
        ({"key_env": "sk-hunter2"}, "not the key itself"),
        ({"input_price": 1}, "set if the other is"),
    ],
)
def test_a_mistake_in_the_settings_is_named(settings, message):
    with pytest.raises(UsageError, match=message) as raised:
        Endpoint(**{"url": "http://127.0.0.1:1/v1", "model": "big"} | settings)
    assert "hunter2" not in str(raised.value)
