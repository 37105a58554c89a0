"""Calls an `Endpoint` from a step: many requests at once, each with a time-out and retries."""

import json
import math
import os
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any

import httpx

from executor import Context, UsageError
from posttrain.endpoint.config import Endpoint
from posttrain.endpoint.echo import Span, align

FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 1.0, 60.0
_CHARGE_SECONDS = 0.2  # while it waits for one slow reply
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504, 529)
_FIXES = {401: "Check the key, and key_env.", 403: "Check the key.", 404: "Check the url and the model."}
_REDIRECTED = "A redirect is not followed, since the key would go with it. Check the url, and its https."

type Chat = Sequence[Mapping[str, Any]]


class EndpointError(RuntimeError):
    """An endpoint refused a request, did not answer it, or gave a reply that cannot be used."""


class Client:
    """Charges the step for its tokens, and counts them in `usage`. In a gang, use it on rank 0 only."""

    def __init__(self, ctx: Context, endpoint: Endpoint) -> None:
        self._ctx, self._endpoint, self._key = ctx, endpoint, _read_key(endpoint)
        self.usage = Counter(requests=0, input_tokens=0, output_tokens=0)
        self._uncharged: list[float | None] = []
        self._lock, self._abandoned = threading.Lock(), threading.Event()
        self._bos = ""  # what the server has been seen to put before a text
        ctx.charge(endpoint.usd(0, 0))  # With a budget and no prices, this fails before anything is spent.

    def chat(self, chats: Iterable[Chat]) -> Iterator[str]:
        """Yield the greedy reply to each chat, in order. The store keeps it, so none is paid for twice."""
        endpoint = self._endpoint

        def reply_to(http: httpx.Client, messages: Chat) -> str:
            request = self._request(messages=messages, temperature=0)
            key = json.dumps(["chat", endpoint.hashed_url, endpoint.revision, request], sort_keys=True)
            return self._ctx.memoize(
                key, lambda: self._without_key(self._post(http, "chat/completions", request, _read_message))
            )

        return self._each(reply_to, chats)

    def score(self, texts: Iterable[str]) -> list[list[Span]]:
        """Return the log-probs of each text's tokens, as spans that cover it. No template is applied."""
        return list(self._each(self._score, texts))

    def _score(self, http: httpx.Client, text: str) -> list[Span]:
        prompt = text.removeprefix(self._bos)
        # Not every server takes max_tokens=0.
        request = self._request(prompt=prompt, echo=True, logprobs=1, max_tokens=1, temperature=0)
        tokens, logprobs = self._post(http, "completions", request, _read_echo)
        spans = align(text, tokens, logprobs)
        if spans is None and tokens and logprobs[0] is None:  # The first may be a BOS of the server's own.
            spans = align(text, tokens[1:], logprobs[1:])
            if spans and prompt == text and tokens[0] and text.startswith(tokens[0]):  # Then it saw two.
                self._bos = tokens[0]
                return self._score(http, text)
        if spans is None or not all(
            isinstance(each, int | float) and math.isfinite(each) for each in logprobs[1:]
        ):
            raise self._error(
                f"gave log-probs that do not cover the text. It was sent {len(text):,} characters that end "
                f"with {text[-60:]!r}, and echoed {len(tokens):,} tokens that end with {tokens[-12:]}. The "
                "server must support echo with logprobs, as vLLM does and llama.cpp does not."
            )
        return spans

    def _request(self, **fields: Any) -> dict[str, Any]:
        request = {"model": self._endpoint.model, **fields, **self._endpoint.parameters}
        return {name: value for name, value in request.items() if value is not None}

    def _each[T, R](self, call: Callable[[httpx.Client, T], R], items: Iterable[T]) -> Iterator[R]:
        """Make the calls together. After a failure no more start, and those under way are still charged."""
        endpoint, failures = self._endpoint, []
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=endpoint.concurrency)
        http = httpx.Client(base_url=endpoint.url, headers=headers, timeout=endpoint.timeout, limits=limits)

        def call_unless_abandoned(item: T) -> R:
            try:
                if self._abandoned.is_set():
                    raise self._error("is no longer needed.")
                return call(http, item)
            except Exception as error:
                failures.append(error)
                self._abandoned.set()
                raise failures[0] from None

        self._abandoned.clear()
        with http, futures.ThreadPoolExecutor(endpoint.concurrency) as pool:
            try:
                for future in [pool.submit(call_unless_abandoned, item) for item in items]:
                    while not futures.wait([future], _CHARGE_SECONDS).done:
                        self._charge()
                    self._charge()
                    yield future.result()
            finally:
                self._abandoned.set()
                pool.shutdown(cancel_futures=True)
                self._charge()

    def _post[R](self, http: httpx.Client, path: str, request: dict, read: Callable[[dict], R]) -> R:
        response = self._send(http, path, request)
        try:
            self._count((reply := response.json()).get("usage") or {})
            return read(reply)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._error(
                f"gave a reply that is not OpenAI's for {path}: {self._excerpt(response)}"
            ) from None

    def _send(self, http: httpx.Client, path: str, request: dict) -> httpx.Response:
        tries, wait = self._endpoint.retries + 1, FIRST_WAIT_SECONDS
        for number in range(1, tries + 1):
            asked_to_wait = "0"
            try:
                response = http.post(path, json=request)
            except httpx.TimeoutException:
                problem = f"did not answer within timeout={self._endpoint.timeout:g} seconds"
            except httpx.RequestError as error:
                problem = f"cannot be reached ({error})"
            else:
                if response.is_success:
                    return response
                problem = f"answered {response.status_code} {self._excerpt(response)}"
                if response.status_code not in _WORTH_RETRYING:
                    fix = _FIXES.get(response.status_code, _REDIRECTED if response.is_redirect else "")
                    raise self._error(f"{problem}. {fix}".rstrip())
                asked_to_wait = response.headers.get("Retry-After", "0")
            self._uncharged.append(0.0)  # Any charge tells the executor that the step is not hung.
            # A generator of its own, since the global one may be seeded and in use by the step.
            seconds = wait * random.Random().uniform(0.5, 1) + int(
                asked_to_wait if asked_to_wait.isdecimal() else 0
            )
            if number == tries or self._abandoned.wait(min(seconds, _LONGEST_WAIT_SECONDS)):
                break
            wait *= 2
        raise self._error(f"{problem}, on try {number} of {tries}.")

    def _count(self, usage: dict) -> None:
        tokens = [usage.get(name) or 0 for name in ("prompt_tokens", "completion_tokens")]
        with self._lock:
            self.usage.update(requests=1, input_tokens=tokens[0], output_tokens=tokens[1])
            is_known = usage or self._endpoint.usd(1, 1) == 0
            self._uncharged.append(self._endpoint.usd(*tokens) if is_known else None)

    def _charge(self) -> None:
        """Pass the charges on, from the step's own thread."""
        while self._uncharged:
            self._ctx.charge(self._uncharged.pop())

    def _excerpt(self, response: httpx.Response) -> str:
        return repr(self._without_key(response.text)[:300])

    def _without_key(self, text: str) -> str:
        """Mask the key, unless it is so short that it could be a verdict."""
        return text.replace(self._key, "[secret]") if self._key and len(self._key) > 3 else text

    def _error(self, problem: str) -> EndpointError:
        return EndpointError(f"{self._endpoint.model} at {self._endpoint.url} {problem}")


def _read_key(endpoint: Endpoint) -> str | None:
    if endpoint.key_env is None:
        return None
    key = os.environ.get(endpoint.key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise UsageError(f"Set {endpoint.key_env} to the key of {endpoint.url}, as one line of ASCII.")
    return key


def _read_message(reply: dict) -> str:
    content = reply["choices"][0]["message"]["content"] or ""  # A refusal has none.
    if not isinstance(content, str):
        raise TypeError
    return content


def _read_echo(reply: dict) -> tuple[list[str], list[float | None]]:
    """Return the prompt's tokens and their log-probs, without the token that was generated."""
    echoed = reply["choices"][0].get("logprobs") or {}
    pairs = list(zip(echoed.get("tokens", ()), echoed.get("token_logprobs", ()), strict=True))
    pairs = pairs[: (reply.get("usage") or {}).get("prompt_tokens") or -1]
    return [str(token) for token, _ in pairs], [logprob for _, logprob in pairs]
