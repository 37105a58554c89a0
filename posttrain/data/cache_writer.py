"""Writes a token cache, and splits off and deduplicates the validation sets.

Tokens go straight to disk. So does a table with one row per training example, which is then read in chunks.
Only the tables of held-out sets are kept in memory.
"""

import hashlib
import json
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import batched
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib.format import write_array_header_1_0

from executor import UsageError
from posttrain.data import mixes, token_cache
from posttrain.data.row_stats import RowStats
from posttrain.data.tokenization import RowEncoder, Tokenized
from posttrain.settings import Holdout

SMOKE_VALIDATION = 8
_CHUNK_ROWS = 2**14
# A table has a row for each example: these two digests, then the columns of the cache's index.
_PROMPT, _DIGEST, _INDEX = 0, 1, slice(2, None)

type Files = dict[str, list[str]]  # by the name of the set
type Table = Callable[[], Iterator[np.ndarray]]  # reads one dataset's table from its start, in chunks


def write_training_cache(
    out: Path,
    encoder: RowEncoder,
    train: list[list[str]],
    validation: Files,
    holdout: Holdout,
    weights: Sequence[float] = (),
) -> dict:
    """Write a cache with a training set and validation sets. Returns the result of `tokenize`.

    `train` has the files of each dataset. They are concatenated, or mixed if they have `weights`.
    """
    stats = [RowStats(name) for name in dataset_names(len(train))]
    with _Writer(out, encoder) as writer, ExitStack() as stack:
        if len(train) > 1:
            encoder.check_mapped_columns(train)
        tables: list[Table] = []
        for urls, counts in zip(train, stats, strict=True):
            spool = stack.enter_context(tempfile.TemporaryFile(dir=out))
            for part in writer.parts(encoder.encode_chats(urls, counts, required=len(train) == 1)):
                spool.write(part.tobytes())
            writer.note_unused(counts)
            tables.append(partial(_read_chunks, spool, width=6 if encoder.pairs else 5))
        kept = sum(each.kept for each in stats)
        last = None if validation else _split_threshold(tables, kept, holdout)
        held = _write_training_set(out, tables, weights, last)
        if not validation:
            writer.hold_out(RowStats("val"), held, holdout, out)
        for name, urls in validation.items():
            writer.add_chats(name, urls, holdout, out)
    return {
        "pairs" if encoder.pairs else "examples": kept,
        "dropped": dict(sum((each.dropped for each in stats), Counter[str]())),
        "truncated": sum(each.truncated for each in stats),
        **writer.result,
    }


def dataset_names(count: int) -> list[str]:
    return (
        [f"{token_cache.TRAIN} ({n} of {count})" for n in range(1, count + 1)]
        if count > 1
        else [token_cache.TRAIN]
    )


def write_eval_cache(
    out: Path, encoder: RowEncoder, chats: Files, suites: Files, holdout: Holdout, exclude: Path | None = None
) -> dict:
    """Write a cache with no training set, leaving out the training prompts of the cache `exclude`."""
    with _Writer(out, encoder) as writer:
        for name, urls in chats.items():
            writer.add_chats(name, urls, holdout, exclude)
        for name, urls in suites.items():
            writer.add_suite(name, urls)
    return writer.result


class _Writer:
    def __init__(self, out: Path, encoder: RowEncoder) -> None:
        self.out, self.encoder = out, encoder
        self.result: dict = {"val_dropped": {}, "fingerprints": {}}
        self._text_bytes: dict[str, int] = {}
        self._written = self._largest = self._longest = 0
        self._sample: set[int] = set()
        self._weights = array("d")

    def __enter__(self) -> "_Writer":
        (self.out / token_cache.SETS).mkdir()
        self._file = (self.out / token_cache.TOKENS).open("wb")
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        if self._weights:
            np.save(self.out / token_cache.WEIGHTS, np.reshape(self._weights, (-1, 2)))
        # A sample of the vocabulary lets later steps detect a model with a different one.
        ids = sorted(self._sample)
        metadata = {
            "largest": self._largest,
            "sample": dict(zip(self.encoder.tokenizer.convert_ids_to_tokens(ids), ids, strict=True)),
            "longest": self._longest,
            "text_bytes": self._text_bytes,
        }
        (self.out / token_cache.METADATA).write_text(json.dumps(metadata))

    def parts(self, examples: Iterable[Tokenized]) -> Iterator[np.ndarray]:
        """Write the examples' tokens, and yield their table in chunks."""
        for batch in batched(examples, 64):
            rows, tokens = [], array("i")
            for prompt_digest, digest, parts, _, gaps, weight in batch:
                if weight != 1:
                    self._weights.extend([self._written + len(tokens), weight])
                lengths = len(parts[0]) + gaps, *(len(answer) - gaps for answer in parts[1:])
                rows.append([prompt_digest, digest, self._written + len(tokens), *lengths])
                for part in parts:
                    tokens.fromlist(part)
            table = np.array(rows, np.int64)
            self._file.write(tokens)
            self._written += len(tokens)
            stored = np.frombuffer(tokens, np.int32)
            ids = np.maximum(stored, ~stored)
            self._sample = self._sample or set(ids[:4096].tolist())
            self._largest = max(self._largest, int(ids.max()))
            self._longest = max(self._longest, int((table[:, 3] + table[:, 4:].max(axis=1)).max()))
            yield table

    def add_chats(self, name: str, urls: list[str], holdout: Holdout, training: Path | None) -> None:
        stats = RowStats(name)
        table = np.concatenate(list(self.parts(self.encoder.encode_chats(urls, stats))))
        self.note_unused(stats)
        self.hold_out(stats, table, holdout, training)

    def note_unused(self, stats: RowStats) -> None:
        if stats.unused:
            self.result.setdefault("unused", {})[stats.name] = stats.unused_names()

    def add_suite(self, name: str, urls: list[str]) -> None:
        stats = RowStats(name)
        self._save(stats, np.concatenate(list(self.parts(self.encoder.encode_documents(urls, stats)))))
        self._text_bytes[name] = stats.text_bytes

    def hold_out(self, stats: RowStats, table: np.ndarray, holdout: Holdout, training: Path | None) -> None:
        if holdout.drop_duplicates:
            firsts = np.sort(np.unique(table[:, _DIGEST], return_index=True)[1])
            stats.dropped += Counter(duplicate=len(table) - len(firsts))
            table = table[firsts]
        if holdout.drop_seen_prompts and training:
            seen = _in_training(table[:, _PROMPT], training)
            stats.dropped += Counter(prompt_in_training=int(seen.sum()))
            table = table[~seen]
        if not len(table):
            raise UsageError(
                f"Every prompt of the set {stats.name!r} is also in train_data. Give other data, leave "
                "val_data out to split train_data, or set holdout.drop_seen_prompts=false."
            )
        self._save(stats, table[: SMOKE_VALIDATION if self.encoder.smoke else None])

    def _save(self, stats: RowStats, table: np.ndarray) -> None:
        np.save(self.out / token_cache.SETS / f"{stats.name}.npy", table[:, _INDEX])
        digests = np.sort(table[:, _DIGEST]).astype("<i8")
        self.result["fingerprints"][stats.name] = hashlib.sha256(digests.tobytes()).hexdigest()
        self.result["val_dropped"][stats.name] = dict(stats.dropped)


def _read_chunks(file: IO[bytes], width: int) -> Iterator[np.ndarray]:
    file.seek(0)
    while data := file.read(_CHUNK_ROWS * width * 8):
        yield np.frombuffer(data, np.int64).reshape(-1, width)


def _split_threshold(tables: list[Table], size: int, holdout: Holdout) -> int:
    """Return the highest prompt digest to hold out. Splitting by digest ignores seeds and file order."""
    wanted = min(round(holdout.fraction * size), holdout.max_pairs)
    lowest = np.empty(0, np.int64)
    for part in (part for table in tables for part in table()):
        lowest = np.union1d(lowest, part[:, _PROMPT])[: wanted + 2]
    if len(lowest) < 2:
        raise UsageError("train_data has only one prompt, so none can be held out. Give val_data.")
    up_to = np.zeros(len(lowest), int)  # the examples that each of these would hold out
    for part in (part for table in tables for part in table()):
        up_to += np.searchsorted(np.sort(part[:, _PROMPT]), lowest, side="right")
    return int(lowest[min(int(np.searchsorted(up_to, wanted)), len(lowest) - 2)])


def _write_training_set(
    out: Path, tables: list[Table], weights: Sequence[float], threshold: int | None
) -> np.ndarray:
    """Write the training set's index, and return the table of the examples held out.

    A mix repeats rows of the index, and never tokens.
    """

    def is_held(part: np.ndarray) -> np.ndarray:
        return np.zeros(len(part), bool) if threshold is None else part[:, _PROMPT] <= threshold

    held = np.concatenate([part[is_held(part)] for table in tables for part in table()])
    mixed = sizes = [sum(int((~is_held(part)).sum()) for part in table()) for table in tables]
    if weights:
        mixed = mixes.mixed_sizes(sizes, weights)
        for name, size, rows in zip(dataset_names(len(sizes)), sizes, mixed, strict=True):
            print(f"{name}: {rows / sum(mixed):.1%} of an epoch, with each example {rows / size:.3g} times")
    shape = sum(mixed), held[:, _INDEX].shape[1]
    with (
        (out / token_cache.SETS / f"{token_cache.TRAIN}.npy").open("wb") as index,
        (out / token_cache.PROMPTS).open("wb") as prompts,
    ):
        write_array_header_1_0(index, {"descr": held.dtype.str, "fortran_order": False, "shape": shape})
        for table, size, rows in zip(tables, sizes, mixed, strict=True):
            done = 0
            for part in table():
                kept = part[~is_held(part)]
                repeats = mixes.repeats(done, len(kept), max(size, 1), rows)
                index.write(np.repeat(kept[:, _INDEX], repeats, axis=0).tobytes())
                prompts.write(kept[:, _PROMPT].tobytes())
                done += len(kept)
    return held


def _in_training(prompts: np.ndarray, training: Path) -> np.ndarray:
    seen = np.zeros(len(prompts), bool)
    with (training / token_cache.PROMPTS).open("rb") as file:
        for part in _read_chunks(file, width=1):
            seen |= np.isin(prompts, part)
    return seen
