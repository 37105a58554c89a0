"""Builds a token cache, and decides which set each example is in.

Tokens go straight to disk, and so does a table with a row for each training example, which is then read a
part at a time. Only the tables of the sets that are held out are kept in memory.
"""

import hashlib
import json
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import batched
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib.format import write_array_header_1_0

from executor import UsageError
from posttrain.data import cache
from posttrain.data.encoding import Account, Encoded, Encoder
from posttrain.settings import Holdout

SMOKE_VALIDATION = 8
_ROWS_AT_ONCE = 2**14
# A table has a row for each example: these two digests, then the columns of the cache's index.
_PROMPT, _WHOLE, _INDEX = 0, 1, slice(2, None)

type Files = dict[str, list[str]]  # by the name of the set


def training_cache(
    out: Path, encoder: Encoder, train: list[str], validation: Files, holdout: Holdout
) -> dict:
    """Returns the result of the `tokenize` step."""
    account = Account(cache.TRAIN)
    with _Writer(out, encoder) as writer, tempfile.TemporaryFile(dir=out) as spool:
        for part in writer.parts(encoder.chats(train, account, training=True)):
            spool.write(part.tobytes())
        parts = partial(_parts_of, spool, width=6 if encoder.pairs else 5)
        last = None if validation else _last_held_out(parts, account.kept, holdout)
        held = _write_training_set(out, parts, account.kept, last)
        if not validation:
            writer.hold_out(Account("val"), held, holdout, out)
        for name, urls in validation.items():
            writer.add_chats(name, urls, holdout, out)
    return {
        "pairs" if encoder.pairs else "examples": account.kept,
        "dropped": dict(account.dropped),
        "truncated": account.truncated,
        **writer.result,
    }


def evaluation_cache(
    out: Path, encoder: Encoder, chats: Files, suites: Files, holdout: Holdout, training: Path | None = None
) -> dict:
    """A cache with no training set. The prompts of the cache `training` are left out of it."""
    with _Writer(out, encoder) as writer:
        for name, urls in chats.items():
            writer.add_chats(name, urls, holdout, training)
        for name, urls in suites.items():
            writer.add_suite(name, urls)
    return writer.result


class _Writer:
    def __init__(self, out: Path, encoder: Encoder) -> None:
        self.out, self.encoder = out, encoder
        self.result: dict = {"val_dropped": {}, "fingerprints": {}}
        self._text_bytes: dict[str, int] = {}
        self._written = self._largest = self._longest = 0
        self._sample: set[int] = set()

    def __enter__(self) -> "_Writer":
        (self.out / cache.SETS).mkdir()
        self._file = (self.out / cache.TOKENS).open("wb")
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        # Enough of the vocabulary for later steps to notice a model that has another.
        ids = sorted(self._sample)
        notes = {
            "largest": self._largest,
            "sample": dict(zip(self.encoder.tokenizer.convert_ids_to_tokens(ids), ids, strict=True)),
            "longest": self._longest,
            "text_bytes": self._text_bytes,
        }
        (self.out / cache.NOTES).write_text(json.dumps(notes))

    def parts(self, examples: Iterable[Encoded]) -> Iterator[np.ndarray]:
        """Writes the tokens, and yields their table."""
        for batch in batched(examples, 64):
            rows, tokens = [], array("i")
            for prompt_digest, digest, parts in batch:
                rows.append([prompt_digest, digest, self._written + len(tokens), *map(len, parts)])
                for part in parts:
                    tokens.fromlist(part)
            table = np.array(rows, np.int64)
            self._file.write(tokens)
            self._written += len(tokens)
            self._sample = self._sample or set(tokens[:4096])
            self._largest = max(self._largest, int(np.frombuffer(tokens, np.int32).max()))
            self._longest = max(self._longest, int((table[:, 3] + table[:, 4:].max(axis=1)).max()))
            yield table

    def add_chats(self, name: str, urls: list[str], holdout: Holdout, training: Path | None) -> None:
        account = Account(name)
        table = np.concatenate(list(self.parts(self.encoder.chats(urls, account))))
        self.hold_out(account, table, holdout, training)

    def add_suite(self, name: str, urls: list[str]) -> None:
        account = Account(name)
        self._save(account, np.concatenate(list(self.parts(self.encoder.documents(urls, account)))))
        self._text_bytes[name] = account.text_bytes

    def hold_out(self, account: Account, table: np.ndarray, holdout: Holdout, training: Path | None) -> None:
        if holdout.drop_duplicates:
            firsts = np.sort(np.unique(table[:, _WHOLE], return_index=True)[1])
            account.dropped += Counter(duplicate=len(table) - len(firsts))
            table = table[firsts]
        if holdout.drop_seen_prompts and training:
            seen = _seen(table[:, _PROMPT], training)
            account.dropped += Counter(prompt_in_training=int(seen.sum()))
            table = table[~seen]
        if not len(table):
            raise UsageError(
                f"Every prompt of the set {account.name!r} is also in train_data. Give other data, leave "
                "val_data out to split train_data, or set holdout.drop_seen_prompts=false."
            )
        self._save(account, table[: SMOKE_VALIDATION if self.encoder.smoke else None])

    def _save(self, account: Account, table: np.ndarray) -> None:
        np.save(self.out / cache.SETS / f"{account.name}.npy", table[:, _INDEX])
        digests = np.sort(table[:, _WHOLE]).astype("<i8")
        self.result["fingerprints"][account.name] = hashlib.sha256(digests.tobytes()).hexdigest()
        self.result["val_dropped"][account.name] = dict(account.dropped)


def _parts_of(file: IO[bytes], width: int) -> Iterator[np.ndarray]:
    file.seek(0)
    while data := file.read(_ROWS_AT_ONCE * width * 8):
        yield np.frombuffer(data, np.int64).reshape(-1, width)


def _last_held_out(parts: Callable[[], Iterator[np.ndarray]], size: int, holdout: Holdout) -> int:
    """The prompts with the lowest digests are held out, so neither a seed nor the file's order matters."""
    wanted = min(round(holdout.fraction * size), holdout.max_pairs)
    lowest = np.empty(0, np.int64)
    for part in parts():
        lowest = np.union1d(lowest, part[:, _PROMPT])[: wanted + 2]
    if len(lowest) < 2:
        raise UsageError("train_data has only one prompt, so none can be held out. Give val_data.")
    up_to = np.zeros(len(lowest), int)  # the examples that each of these would hold out
    for part in parts():
        up_to += np.searchsorted(np.sort(part[:, _PROMPT]), lowest, side="right")
    return int(lowest[min(int(np.searchsorted(up_to, wanted)), len(lowest) - 2)])


def _write_training_set(
    out: Path, parts: Callable[[], Iterator[np.ndarray]], size: int, last_held_out: int | None
) -> np.ndarray:
    """Returns the table of the rest."""

    def is_held(part: np.ndarray) -> np.ndarray:
        return np.zeros(len(part), bool) if last_held_out is None else part[:, _PROMPT] <= last_held_out

    held = np.concatenate([part[is_held(part)] for part in parts()])
    shape = size - len(held), held[:, _INDEX].shape[1]
    with (
        (out / cache.SETS / f"{cache.TRAIN}.npy").open("wb") as index,
        (out / cache.PROMPTS).open("wb") as prompts,
    ):
        write_array_header_1_0(index, {"descr": held.dtype.str, "fortran_order": False, "shape": shape})
        for part in parts():
            kept = part[~is_held(part)]
            index.write(kept[:, _INDEX].tobytes())
            prompts.write(kept[:, _PROMPT].tobytes())
    return held


def _seen(prompts: np.ndarray, training: Path) -> np.ndarray:
    seen = np.zeros(len(prompts), bool)
    with (training / cache.PROMPTS).open("rb") as file:
        for part in _parts_of(file, width=1):
            seen |= np.isin(prompts, part)
    return seen
