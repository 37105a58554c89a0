"""Builds the token cache: streams rows through the chat template, then decides which set each pair is in.

Tokens go straight to disk. Memory holds six numbers for each pair, which is all that splitting needs.
"""

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import batched, islice
from pathlib import Path
from typing import IO

import numpy as np

from executor import UsageError
from posttrain.config import Holdout
from posttrain.data import cache
from posttrain.data.chat import Chat, Tokens, split_prompt
from posttrain.data.readers import Row, read_rows
from posttrain.data.shapes import Pair, Unusable, to_pair

SMOKE_PAIRS = 48
SMOKE_VALIDATION_PAIRS = 8
_ROWS_AT_ONCE = 256
# A table has a row for each pair: these two digests, then the columns of the cache's index.
_PROMPT, _PAIR, _INDEX = 0, 1, slice(2, None)


@dataclass
class _Dropped:
    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)

    def add(self, row: Row, why: Unusable) -> None:
        self.counts[why.reason] += 1
        self.first.setdefault(why.reason, f"{row.place}: {why}")

    def __str__(self) -> str:
        return "".join(f"\n  {n} {reason}, such as {self.first[reason]}" for reason, n in self.counts.items())


def build_cache(
    out: Path,
    chat: Chat,
    train: list[str],
    validation: dict[str, list[str]],
    holdout: Holdout,
    max_length: int,
    smoke: bool = False,
) -> dict:
    """Writes the cache for these lists of files, and returns the result of the `tokenize` step."""
    tables, dropped = {}, {}
    with (out / cache.TOKENS).open("wb") as file:
        for name, urls in {cache.TRAIN: train, **validation}.items():
            dropped[name] = _Dropped()
            pairs = _tokenized(read_rows(urls), chat, max_length, dropped[name])
            tables[name] = _write(islice(pairs, SMOKE_PAIRS if smoke else None), file)
            report = f"{len(tables[name])} usable pairs in the {name} data{dropped[name]}"
            if not len(tables[name]):
                raise UsageError(f"There are {report}")
            print(report)

    training = tables.pop(cache.TRAIN)
    result: dict = {"pairs": len(training), "dropped": dict(dropped[cache.TRAIN].counts)}
    if not tables:
        training, tables["val"] = _split(training, holdout)
    result["val_dropped"] = {}
    for name, table in tables.items():
        table, removed = _clean(name, table, training, holdout)
        tables[name] = table[: SMOKE_VALIDATION_PAIRS if smoke else None]
        result["val_dropped"][name] = dict(removed + dropped.get(name, _Dropped()).counts)
    result["fingerprints"] = {name: _fingerprint(table) for name, table in tables.items()}

    (out / cache.SETS).mkdir()
    for name, table in {cache.TRAIN: training, **tables}.items():
        np.save(out / cache.SETS / f"{name}.npy", table[:, _INDEX])
    _write_vocabulary(out, chat)
    return result


def _tokenized(
    rows: Iterable[Row], chat: Chat, max_length: int, dropped: _Dropped
) -> Iterator[tuple[Pair, Tokens]]:
    for batch in batched(rows, _ROWS_AT_ONCE):
        usable, texts = [], []
        for row in batch:
            try:
                pair = to_pair(row.value)
                texts += chat.render(pair)
                usable.append((row, pair))
            except Unusable as why:
                dropped.add(row, why)
        encoded = batched(chat.encode(texts) if texts else [], 3)
        for (row, pair), (prompt, *chats) in zip(usable, encoded, strict=True):
            try:
                yield pair, split_prompt(prompt, chats, max_length)
            except Unusable as why:
                dropped.add(row, why)


def _write(pairs: Iterable[tuple[Pair, Tokens]], file: IO[bytes]) -> np.ndarray:
    table = array("q")
    for pair, parts in pairs:
        table.extend([*pair.digests(), file.tell() // 4, *map(len, parts)])
        for part in parts:
            file.write(array("i", part))
    return np.array(table, np.int64).reshape(-1, 6)


def _split(table: np.ndarray, holdout: Holdout) -> tuple[np.ndarray, np.ndarray]:
    """Holds out the prompts with the lowest digests, so neither a seed nor the file's order matters."""
    prompts, counts = np.unique(table[:, _PROMPT], return_counts=True)
    if len(prompts) < 2:
        raise UsageError("train_data has only one prompt, so none can be held out. Give val_data.")
    wanted = min(round(holdout.fraction * len(table)), holdout.max_pairs)
    last = min(int(np.searchsorted(counts.cumsum(), wanted)), len(prompts) - 2)
    held = table[:, _PROMPT] <= prompts[last]
    return table[~held], table[held]


def _clean(
    name: str, table: np.ndarray, training: np.ndarray, holdout: Holdout
) -> tuple[np.ndarray, Counter]:
    removed: Counter[str] = Counter()
    if holdout.drop_duplicates:
        firsts = np.sort(np.unique(table[:, _PAIR], return_index=True)[1])
        removed["duplicate"] = len(table) - len(firsts)
        table = table[firsts]
    if holdout.drop_seen_prompts:
        seen = np.isin(table[:, _PROMPT], training[:, _PROMPT])
        removed["prompt_in_training"] = int(seen.sum())
        table = table[~seen]
    if not len(table):
        raise UsageError(
            f"Every prompt of the validation set {name!r} is also in train_data. Give other data, leave "
            "val_data out to split train_data, or set holdout.drop_seen_prompts=false."
        )
    return table, removed


def _fingerprint(table: np.ndarray) -> str:
    return hashlib.sha256(np.sort(table[:, _PAIR]).astype("<i8").tobytes()).hexdigest()


def _write_vocabulary(out: Path, chat: Chat) -> None:
    """Notes enough of the vocabulary for later steps to notice a model that has another."""
    tokens = np.memmap(out / cache.TOKENS, np.int32, "r")
    sample = np.unique(tokens[:4096]).tolist()
    pieces = dict(zip(chat.tokenizer.convert_ids_to_tokens(sample), sample, strict=True))
    (out / cache.VOCABULARY).write_text(json.dumps({"largest": int(tokens.max()), "sample": pieces}))
