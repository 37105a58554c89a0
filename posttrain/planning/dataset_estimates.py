"""Estimates the size and sequence lengths of a dataset, for a quote.

A local token cache is read as it is. From one in a bucket only the lengths are read, and from data that is
not tokenized yet only the first rows.
"""

import functools
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import fsspec
import numpy as np

from executor import Artifact, Source
from posttrain.data import mixes, token_cache
from posttrain.data.fields import known_columns
from posttrain.data.files import data_files
from posttrain.data.prompts import as_text, first_prompts, given_prompts
from posttrain.data.readers import read_rows
from posttrain.data.token_cache import TokenDataset
from posttrain.settings import Holdout, Reading

_SAMPLE_SIZE = 512
_CHARACTERS_PER_TOKEN = 4
_TEMPLATE_TOKENS = 16


@dataclass(frozen=True)
class DataEstimate:
    """A set of `size` examples. `examples` is the set itself, or a synthetic sample with its lengths."""

    examples: TokenDataset
    size: int


def size_of(data: Artifact) -> int:
    if isinstance(data, Source):
        return data.size
    files, folder = fsspec.url_to_fs(data.url)
    return files.du(folder)


@functools.lru_cache(maxsize=32)
def from_token_cache(url: str) -> dict[str, DataEstimate]:
    files, folder = fsspec.url_to_fs(url)
    if getattr(files, "local_file", False):
        sets = token_cache.open_datasets(Path(folder))
        return {name: DataEstimate(each, len(each)) for name, each in sets.items()}
    texts = json.loads(files.cat_file(f"{folder}/{token_cache.METADATA}"))["text_bytes"]
    found = {}
    for file in files.ls(f"{folder}/{token_cache.SETS}", detail=False):
        name, lengths = Path(file).stem, np.load(io.BytesIO(files.cat_file(file)))[:, 1:]
        found[name] = DataEstimate(_synthetic_sample(lengths, texts.get(name, 0)), len(lengths))
    return found


def from_raw_data(data: Artifact, reading: Reading, answers: int) -> DataEstimate:
    """Guess a set's size and lengths from its first rows. With no `answers`, it is plain text."""
    files, known = tuple(data_files(data, quiet=True)), known_columns(reading.columns)
    return _from_files(files, size_of(data), known, answers, reading.max_length)


def prompt_lengths(prompts: Artifact | list[str]) -> tuple[list[int], int]:
    """Guess the lengths of the first prompts, and the number of all."""
    if isinstance(prompts, list):
        chats, scale = given_prompts(prompts), 1.0
    else:
        chats, rows = first_prompts(data_files(prompts, quiet=True), 4 * _SAMPLE_SIZE)
        read = sum(len(json.dumps(row.value, default=str)) for row in rows)
        scale = 1.0 if len(rows) < 4 * _SAMPLE_SIZE else max(1.0, size_of(prompts) / read)
    lengths = [len(as_text(chat)) // _CHARACTERS_PER_TOKEN + _TEMPLATE_TOKENS for chat in chats]
    return lengths, round(scale * len(chats))


def combined(parts: Sequence[DataEstimate], weights: Sequence[float]) -> DataEstimate:
    """Estimate a list or a mix of datasets."""
    if len(parts) == 1:
        return parts[0]
    sizes = [part.size for part in parts]
    lengths = np.concatenate([part.examples.index[:, 1:] for part in parts])
    return DataEstimate(
        _synthetic_sample(lengths), sum(mixes.mixed_sizes(sizes, weights) if weights else sizes)
    )


def split(whole: DataEstimate, holdout: Holdout) -> dict[str, DataEstimate]:
    held = max(1, min(holdout.max_pairs, round(holdout.fraction * whole.size)))
    sizes = {token_cache.TRAIN: max(1, whole.size - held), "val": held}
    return {name: DataEstimate(whole.examples, size) for name, size in sizes.items()}


@functools.lru_cache(maxsize=32)
def _from_files(
    files: tuple[str, ...], size: int, known: frozenset[str], answers: int, max_length: int
) -> DataEstimate:
    """Sample the first rows. A compressed file has more rows than this estimates."""
    rows = [row.value for row in islice(read_rows(files, known, allow_text=True), 4 * _SAMPLE_SIZE)]
    characters = np.array([sum(map(len, _texts(row))) for row in rows] or [1])
    count = len(characters) if len(rows) < 4 * _SAMPLE_SIZE else max(len(rows), int(size / characters.mean()))
    tokens = characters // _CHARACTERS_PER_TOKEN + 2
    if answers:  # A prompt is taken to be as long as its answers together.
        parts = np.column_stack([tokens // 2 + _TEMPLATE_TOKENS, *[tokens // (2 * answers) + 1] * answers])
        return DataEstimate(_synthetic_sample(np.minimum(parts, max_length // 2)), count)
    windows = np.column_stack([np.ones_like(tokens), np.minimum(tokens, max_length - 1)])
    count = max(count, int(count * tokens.mean() / max_length))
    return DataEstimate(_synthetic_sample(windows, size), count)


def _texts(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        match pending.pop():
            case str(text):
                yield text
            case dict(fields):
                pending += fields.values()
            case list(items):
                pending += items


def _synthetic_sample(lengths: np.ndarray, text_bytes: int = 0) -> TokenDataset:
    """Make a sample with these lengths, including the longest, in which no prefix is shared."""
    drawn = np.random.RandomState(0).permutation(len(lengths))[:_SAMPLE_SIZE]
    lengths = lengths[np.union1d(drawn, [lengths.sum(axis=1).argmax()])]
    sizes = lengths.sum(axis=1)
    index = np.column_stack([np.cumsum(sizes) - sizes, lengths])
    return TokenDataset(np.arange(sizes.sum(), dtype=np.int32), index, text_bytes)
