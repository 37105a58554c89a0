"""Samples answers with continuous batching.

Prompts are read a few at a time into a small cache of their own. Whenever a row of the batch is free, the
next answer starts there from a copy of its prompt's cache, so a prompt is computed once for its whole group.
Once no answer is waiting, the batch narrows as its answers end.

All hosts of a gang must make the same calls, and all get every answer.
"""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from executor import Hardware, UsageError
from posttrain.hf import folders
from posttrain.nn import devices
from posttrain.planning.bin_packing import common_prefix
from posttrain.planning.cost_model import CostModel
from posttrain.planning.sampling_plan import SamplingPlan, plan_sampling
from posttrain.sampling import noise, programs
from posttrain.sampling.draw import Distribution, Draw
from posttrain.sampling.programs import Cache, Policy, Rows
from posttrain.settings import Precision, Sampling

_ANY_HARDWARE = Hardware("cpu", "cpu", 1, 1, 16 * 10**9, 0, 0)
_SHORTEST_CACHE = 512


class Prompt(NamedTuple):
    """A prompt, and a seed for each answer to it. A seed is one or more numbers from 0 to 2**32 - 1."""

    tokens: Sequence[int]
    seeds: Sequence[tuple[int, ...]]
    max_tokens: int | None = None  # in place of the sampler's

    @staticmethod
    def group(tokens: Sequence[int], size: int, seed: tuple[int, ...]) -> "Prompt":
        """Ask for `size` answers, seeded by `seed`, such as (seed, step, prompt), and their own number."""
        return Prompt(tokens, [(*seed, number) for number in range(size)])


@dataclass
class Answer:
    """Sampled tokens, up to and with the stop token, or the token that completes a stop string.

    Log-probs and entropies are at the sampling temperature (1 if greedy), before top-k and top-p.
    """

    prompt: int  # its index in the call
    sample: int  # its index in the group
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    finish: Literal["stop_token", "stop_string", "length"] | None = None

    @property
    def truncated(self) -> bool:
        return self.finish == "length"


class Sampler:
    """Samples from any weights of one model. Use it under `devices.use_mesh()`.

    `folder` has the model's config.json. `stops` are token ids, and `decode` turns ids into text. `prompts`
    and `group_size` describe a usual call, and set the batch's size: a larger call takes turns.
    `sampling.seed` is not read, as each answer has its own. `heartbeat` is called after each pass.
    """

    def __init__(
        self,
        folder: Path,
        sampling: Sampling,
        precision: Precision,
        stops: Sequence[int],
        decode: Callable[[list[int]], str],
        *,
        longest_prompt: int,
        prompts: int,
        group_size: int = 1,
        hardware: Hardware | None = None,
        oom_retries: int = 0,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        length = longest_prompt + sampling.max_tokens
        if length > (context := context_length(folder) or length):
            raise UsageError(
                f"A prompt of {longest_prompt} tokens and max_tokens={sampling.max_tokens} exceed the "
                f"model's context of {context}. Shorten one of them."
            )
        costs = CostModel(folders.read_architecture(folder), precision)
        device: Any = jax.default_backend()
        hardware = replace(hardware or _ANY_HARDWARE, device=device, chips=jax.device_count())
        self._plan = partial(plan_sampling, costs, hardware, prompts, group_size, oom_retries=oom_retries)
        self.plan, self._heartbeat = self._plan(length), heartbeat  # that of the longest prompt
        self._folder, self._vocab_size, self._precision = folder, costs.model.vocab_size, precision
        self._compiled: set[tuple[int, int]] = set()
        self._group_size = group_size if group_size > 1 else 8  # Single answers may share a system prompt.
        self._sampling, self._stops, self._decode = sampling, list(stops), decode

    def sample(self, policy: Policy, prompts: Sequence[Prompt]) -> list[list[Answer]]:
        """Return each prompt's answers. `policy` is (frozen, trained), and is only read."""
        done = {(each.prompt, each.sample): each for each in self.stream(policy, prompts)}
        return [[done[n, k] for k in range(len(prompt.seeds))] for n, prompt in enumerate(prompts)]

    def stream(self, policy: Policy, prompts: Sequence[Prompt]) -> Iterator[Answer]:
        """Yield each answer whenever it has grown, and for the last time when it has a `finish`."""
        for prompt in prompts:
            self._check(prompt)
        if not prompts:
            return
        heads = [
            np.array(prompt.tokens[:-1], np.int32) for prompt in prompts
        ]  # Decoding reads the last token.
        plan, prefix = self._plan_call(prompts, heads)
        waves = self._prefilled(policy, plan, prompts, heads, prefix)
        waiting = sum(len(prompt.seeds) for prompt in prompts)
        width = min((each for each in plan.widths if each >= waiting), default=plan.rows)
        self._compile(policy, plan, width)
        rows, busy = Rows.free(width), dict[int, Answer]()
        cache: Cache = None
        prefilled: Cache = None
        ready: list[tuple[int, Answer]] = []  # those that can start, with their rows in `prefilled`

        while busy or waiting:
            while waiting and (free := [row for row in range(width) if row not in busy]):
                if not ready:
                    prefilled = None  # so that two are never held at once
                    prefilled, ready = next(waves)
                sources = np.full(width, -1, np.int32)
                for row, (source, answer) in zip(free, ready, strict=False):
                    sources[row], busy[row], waiting = source, answer, waiting - 1
                    self._start(rows, row, prompts[answer.prompt], answer)
                cache, ready = self._filled(policy, plan, cache, prefilled, sources), ready[len(free) :]

            fewest = len(busy)  # Decoding pauses as soon as a row can be refilled, or the batch can narrow.
            if not waiting:
                prefilled = None
                waves.close()
                rows, busy, cache = _narrowed(plan, rows, busy, cache)
                fewest = min(fewest, 1 + max((w for w in plan.widths if w < len(rows.token)), default=0))
            draws, cache = self._decode_burst(policy, rows, cache, heads, fewest)
            rows = Rows(*map(np.copy, rows))
            self._heartbeat()
            for row, answer in list(busy.items()):
                self._advance(rows, row, answer, draws)
                yield busy.pop(row) if answer.finish else answer

    def text(self, answer: Answer) -> str:
        """Decode an answer, without its stop token or stop string."""
        text = self._decode(answer.tokens[:-1] if answer.finish == "stop_token" else answer.tokens)
        return text[: min((text.index(stop) for stop in self._sampling.stop if stop in text), default=None)]

    def _check(self, prompt: Prompt) -> None:
        if not 0 <= min(prompt.tokens, default=-1) <= max(prompt.tokens) < self._vocab_size:
            raise UsageError(
                f"The model in {self._folder} has a different vocabulary from the tokenizer."
                if len(prompt.tokens)
                else "A prompt has no tokens."
            )
        if not 0 < self._max_tokens(prompt) <= self.plan.length - len(prompt.tokens):
            raise UsageError(
                f"There is no room for a prompt of {len(prompt.tokens)} tokens and an answer of "
                f"{self._max_tokens(prompt)}: the limit is {self.plan.length} for both."
            )

    def _max_tokens(self, prompt: Prompt) -> int:
        return self._sampling.max_tokens if prompt.max_tokens is None else prompt.max_tokens

    def _filled(
        self, policy: Policy, plan: SamplingPlan, cache: Cache, prefilled: Cache, sources: np.ndarray
    ) -> Cache:
        if cache is None and jax.device_count() == 1:  # This saves writing it twice.
            return programs.take_rows(prefilled, devices.shard_batch(sources.clip(0)))
        if cache is None:
            cache = programs.empty_cache(policy, len(sources), plan.length, self._precision)
        return programs.copy_rows((prefilled, sources), cache)

    def _decode_burst(
        self, policy: Policy, rows: Rows, cache: Cache, heads: list[np.ndarray], fewest_busy: int
    ) -> tuple[Draw, Cache]:
        inputs = programs.Decoding(
            policy,
            devices.shard_batch(rows),
            Distribution.of(self._sampling),
            np.array(self._stops, np.int32),
            np.asarray(fewest_busy, np.int32),
            _shared_tokens(rows, heads, self._group_size),
        )
        draws, cache = programs.decode(inputs, cache, self._precision)
        return jax.tree.map(np.asarray, draws), cache

    def _compile(self, policy: Policy, plan: SamplingPlan, widest: int) -> None:
        """Compile for each width that a call may narrow to, so that no later step stops to do it."""
        for width in plan.widths[plan.widths.index(widest) :]:
            if (width, plan.length) not in self._compiled:
                self._compiled.add((width, plan.length))
                cache = programs.empty_cache(policy, width, plan.length, self._precision)
                self._decode_burst(policy, Rows.free(width), cache, [], 1)
                devices.trim_heap()

    def _plan_call(
        self, prompts: Sequence[Prompt], heads: list[np.ndarray]
    ) -> tuple[SamplingPlan, np.ndarray]:
        """Return a plan for these prompts, and the prefix that is computed once, such as a system prompt."""
        needed, length = max(len(each.tokens) + self._max_tokens(each) for each in prompts), self.plan.length
        while length // 2 >= max(needed, _SHORTEST_CACHE):  # One long prompt must not slow every call.
            length //= 2
        prefix = heads[0][: min(common_prefix(heads[0], head) for head in heads)]
        plan = self._plan(length, prefix=len(prefix), longest=max(map(len, heads)))
        return plan, prefix if plan.prefix_chunk else prefix[:0]

    def _prefilled(
        self,
        policy: Policy,
        plan: SamplingPlan,
        prompts: Sequence[Prompt],
        heads: list[np.ndarray],
        prefix: np.ndarray,
    ) -> Generator[tuple[Cache, list[tuple[int, Answer]]]]:
        """Yield caches of a few prompts each, with their answers."""
        chips, size = jax.device_count(), plan.prefill_rows
        shared = programs.empty_cache(policy, chips, plan.length, self._precision)
        if len(prefix):
            shared = self._prefill(policy, shared, [prefix] * chips, 0, (chips, plan.prefix_chunk))

        def read(wave: Sequence[int]) -> Cache:
            cache = programs.take_rows(shared, devices.shard_batch(np.zeros(size, np.int32)))
            return self._prefill(policy, cache, [heads[n] for n in wave], len(prefix), (size, plan.chunk))

        longest_first = sorted(range(len(prompts)), key=lambda n: -len(heads[n]))  # for the least padding
        for wave in batched(longest_first, size):
            groups = (
                [(row, Answer(n, k)) for k in range(len(prompts[n].seeds))] for row, n in enumerate(wave)
            )
            yield read(wave), list(chain(*groups))

    def _prefill(
        self, policy: Policy, cache: Cache, prompts: list[np.ndarray], start: int, shape: tuple[int, int]
    ) -> Cache:
        for first in range(start, max(map(len, prompts)), size := shape[1]):
            tokens, positions = np.zeros(shape, np.int32), np.full(shape, -1, np.int32)
            for row, prompt in enumerate(prompts):
                chunk = prompt[first : first + size]
                tokens[row, : len(chunk)], positions[row, : len(chunk)] = chunk, first + np.arange(len(chunk))
            inputs = policy, devices.shard_batch(tokens), devices.shard_batch(positions)
            cache = programs.prefill(inputs, cache, self._precision)
            self._heartbeat()
        return cache

    def _start(self, rows: Rows, row: int, prompt: Prompt, answer: Answer) -> None:
        rows.prompt[row] = answer.prompt
        rows.token[row], rows.position[row] = prompt.tokens[-1], len(prompt.tokens) - 1
        rows.remaining[row], rows.key[row] = (
            self._max_tokens(prompt),
            noise.key_of(prompt.seeds[answer.sample]),
        )

    def _advance(self, rows: Rows, row: int, answer: Answer, draws: Draw) -> None:
        """Add a row's new tokens to its answer, as far as the first that ends it."""
        tokens, logprobs, entropies = (each[row][draws.token[row] >= 0].tolist() for each in draws)
        if not np.isfinite(logprobs).all():
            raise FloatingPointError(
                "The model gives log-probs that are not finite, so it cannot be sampled."
            )
        for token, logprob, entropy in zip(tokens, logprobs, entropies, strict=True):
            answer.tokens.append(token)
            answer.logprobs.append(logprob)
            answer.entropies.append(entropy)
            rows.token[row] = token
            rows.position[row] += 1
            rows.remaining[row] -= 1
            if token in self._stops:
                answer.finish = "stop_token"
            elif self._has_stop_string(answer.tokens):
                answer.finish = "stop_string"
            elif not rows.remaining[row]:
                answer.finish = "length"
            if answer.finish:
                rows.remaining[row] = 0
                return

    def _has_stop_string(self, tokens: list[int]) -> bool:
        if not (stops := self._sampling.stop):
            return False
        # A token has at least one byte. One more is decoded, as the first may lose its leading space.
        tail = self._decode(tokens[-1 - max(len(stop.encode()) for stop in stops) :])
        return any(stop in tail for stop in stops)


def _narrowed(
    plan: SamplingPlan, rows: Rows, busy: dict[int, Answer], cache: Cache
) -> tuple[Rows, dict[int, Answer], Cache]:
    """Move the busy rows into the narrowest batch that holds them. Each stays on its chip."""
    is_free = (rows.remaining == 0).reshape(jax.device_count(), -1)
    chips, before = is_free.shape
    after = min(width for width in plan.widths if width >= chips * (~is_free).sum(axis=1).max()) // chips
    if after == before:
        return rows, busy, cache
    on_chip = np.argsort(is_free, axis=1, kind="stable")[:, :after].astype(np.int32)
    kept = (on_chip + before * np.arange(chips)[:, None]).ravel()
    moved = {new: busy[old] for new, old in enumerate(kept.tolist()) if old in busy}
    narrower = programs.take_rows(cache, devices.shard_batch(on_chip.ravel()))
    return Rows(*(each[kept] for each in rows)), moved, narrower


def _shared_tokens(rows: Rows, heads: list[np.ndarray], group_size: int) -> np.ndarray | None:
    """Split the rows into groups, and count the tokens that every busy row shares with its group's first."""
    size = math.gcd(len(rows.token) // jax.device_count(), group_size)
    if size == 1:
        return None
    firsts, is_busy = np.repeat(rows.prompt[::size], size), rows.remaining > 0
    pairs = set(zip(firsts[is_busy].tolist(), rows.prompt[is_busy].tolist(), strict=True))
    fewest = min((common_prefix(heads[first], heads[own]) for first, own in pairs), default=0)
    return np.full(len(rows.token) // size, fewest, np.int32)


def context_length(folder: Path) -> int | None:
    return folders.read_architecture(folder).context
