"""Samples answers from a model before and after training, with a KV cache.

Both get the same random numbers, so where their answers diverge, training is the cause.
"""

from collections.abc import Iterator
from itertools import batched
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from executor import Context, UsageError
from posttrain.hf import folders
from posttrain.nn import attention, devices, models
from posttrain.nn.decoder import KVCache
from posttrain.nn.models import PyTree
from posttrain.settings import Compute, Sampling

_ROWS_PER_DEVICE = 8
_MAX_ATTENTION_SCORES = 2**22  # of one head's attention, on one device

type Policy = tuple[PyTree, PyTree]  # frozen and trained
type Answers = list[list[int]]


def sample_answers(
    ctx: Context,
    base: Path,
    run: Path | None,
    prompts: list[list[int]],
    stops: list[int],
    sampling: Sampling,
    compute: Compute,
) -> tuple[Answers, Answers]:
    """Return the answers of the base model and those of the run, without stop tokens."""
    length = max(map(len, prompts))
    config = folders.read_json(base / "config.json")
    if length + sampling.max_tokens > config.get("max_position_embeddings", length + sampling.max_tokens):
        raise UsageError(
            f"A prompt of {length} tokens and sampling.max_tokens={sampling.max_tokens} exceed the model's "
            f"context of {config['max_position_embeddings']}. Shorten one of them."
        )
    if max(map(max, prompts)) >= config["vocab_size"]:
        raise UsageError(f"The model in {base} has a different vocabulary from the tokenizer.")
    each = min(_ROWS_PER_DEVICE, -(-len(prompts) // jax.device_count()), _MAX_ATTENTION_SCORES // length**2)
    rows = max(each, 1) * jax.device_count()

    answers: Answers = []
    with devices.use_mesh():
        ctx.phase("sampling")
        for policy in _policies(base, run, compute.precision):
            for numbers in batched(range(len(prompts)), rows):
                padded = np.resize(numbers, rows)
                tokens = np.array([[-1] * (length - len(prompts[n])) + prompts[n] for n in padded])
                answers += _sample(policy, tokens, padded, stops, sampling, compute.precision)[: len(numbers)]
                ctx.progress(len(answers), 2 * len(prompts))
            del policy  # so that two whole models are never held at once
    return answers[: len(prompts)], answers[len(prompts) :]


def _policies(base: Path, run: Path | None, dtype: str) -> Iterator[Policy]:
    if run and folders.read_lora_config(run):
        frozen, adapters = models.load_policy(base, run, dtype)
        yield frozen, jax.tree.map(jnp.zeros_like, adapters)  # the base model, without a recompile
        yield frozen, adapters
    else:
        yield models.load_policy(base, None, dtype)
        yield models.load_policy(base, run, dtype)


def _sample(
    policy: Policy, prompts: np.ndarray, numbers: np.ndarray, stops: list[int], sampling: Sampling, dtype: str
) -> Answers:
    """Decode one batch until every row has stopped. `prompts` is left-padded with -1."""
    padding = (prompts < 0).sum(axis=1)
    max_length = prompts.shape[1] + sampling.max_tokens
    settings = devices.scalars(temperature=sampling.temperature)
    settings["seed"] = np.asarray(sampling.seed, np.uint32)
    sampled = np.empty((len(prompts), 0), int)
    tokens, at, kv_cache = np.maximum(prompts, 0), 0, None
    while sampled.shape[1] < sampling.max_tokens and not np.isin(sampled, stops).any(axis=1).all():
        rows = devices.shard_batch((tokens, padding, numbers))
        chosen, kv_cache = _decode_step(
            (*policy, rows, settings, np.asarray(at)), kv_cache, max_length, dtype
        )
        at, tokens = at + tokens.shape[1], np.asarray(chosen)[:, None]
        sampled = np.hstack([sampled, tokens])
    ended = np.isin(sampled, stops).cumsum(axis=1) > 0
    return [row[~over].tolist() for row, over in zip(sampled, ended, strict=True)]


@eqx.filter_jit(donate="all-except-first")
def _decode_step(
    fixed: tuple, kv_cache: KVCache | None, max_length: int, dtype: str
) -> tuple[jax.Array, KVCache | None]:
    """Write `tokens` to the KV cache at position `at`, and sample the next token of each row."""
    frozen, trained, (tokens, padding, numbers), settings, at = fixed
    model = models.assemble(frozen, trained, dtype)
    key_positions = jnp.arange(max_length) - padding[:, None]
    positions = at + jnp.arange(tokens.shape[1]) - padding[:, None]
    visible = (key_positions[:, None, :] >= 0) & (key_positions[:, None, :] <= positions[:, :, None])
    context = attention.explicit(positions, key_positions, visible, model.architecture)
    kv_cache = kv_cache or model.empty_kv_cache(len(tokens), max_length)
    hidden, kv_cache = model(tokens, context._replace(cache_offset=at), kv_cache=kv_cache)

    def draw(logits: jax.Array, number: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(settings["seed"]), number), position)
        return jnp.argmax(logits + settings["temperature"] * jax.random.gumbel(key, logits.shape))

    chosen = jax.vmap(draw)(model.logits(hidden[:, -1]), numbers, positions[:, -1])
    return devices.replicated(chosen), kv_cache
