"""The token cache, which `tokenize` writes and every later step memory-maps.

`tokens.bin` holds all tokens as int32. `sets/<name>.npy` has a row for each example of that set: its offset
in `tokens.bin`, the length of its prompt, and the length of each answer. A preference pair has two answers.
An SFT example has one, and so has a window of plain text, whose prompt is a single token.

A chat that trains several turns has one answer, from the first of them to the last. The tokens between those
turns are not scored: they are stored inverted (`~token`), and count towards the length of the prompt.
"""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

TRAIN = "train"
TOKENS = "tokens.bin"
SETS = "sets"
METADATA = "notes.json"  # on the vocabulary, the longest example, and the bytes in each set of plain text
PROMPTS = "prompts.bin"  # a digest of each training prompt, as int64
WEIGHTS = "weights.npy"  # the offset and the loss weight of each example whose weight is not 1, if any


@dataclass(frozen=True)
class Example:
    prompt: np.ndarray
    answers: tuple[np.ndarray, ...]
    is_scored: np.ndarray | slice = field(default_factory=lambda: slice(None))  # indexes an answer's tokens

    @property
    def scored(self) -> int:
        return sum(len(answer[self.is_scored]) for answer in self.answers)


@dataclass(frozen=True)
class TokenDataset:
    tokens: np.ndarray
    index: np.ndarray
    text_bytes: int = 0
    weights: np.ndarray | None = None  # of each example's loss, unless all are 1

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TokenDataset):
            return False
        return (self.digest, self.text_bytes) == (other.digest, other.text_bytes)

    def __hash__(self) -> int:
        return hash(self.index.shape)  # The digest takes a pass over all the tokens.

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Example:
        offset, *lengths = self.index[number]
        tokens = self.tokens[offset : offset + sum(lengths)]
        if gaps := np.count_nonzero(tokens < 0):
            prompt, answer = np.split(tokens, [lengths[0] - gaps])
            return Example(prompt, (np.maximum(answer, ~answer),), answer >= 0)
        prompt, *answers = np.split(tokens, np.cumsum(lengths[:-1]))
        return Example(prompt, tuple(answers))

    @property
    def answers(self) -> int:
        return self.index.shape[1] - 2

    @property
    def prompt_lengths(self) -> np.ndarray:
        return self.index[:, 1]

    @property
    def answer_lengths(self) -> np.ndarray:
        return self.index[:, 2:]

    @cached_property
    def digest(self) -> str:
        """A hash of these tokens and weights in this order, whichever cache holds them."""
        digest = hashlib.sha256(self.index[:, 1:].tobytes())
        for offset, *lengths in self.index:
            digest.update(self.tokens[offset : offset + sum(lengths)].tobytes())
        digest.update(b"" if self.weights is None else self.weights.tobytes())
        return digest.hexdigest()


def read_metadata(folder: Path) -> dict:
    return json.loads((folder / METADATA).read_bytes())


def open_datasets(folder: Path) -> dict[str, TokenDataset]:
    tokens = np.asarray(np.memmap(folder / TOKENS, np.int32, "r"))
    sizes = read_metadata(folder)["text_bytes"]
    indexes = {f.stem: np.asarray(np.load(f, mmap_mode="r")) for f in sorted((folder / SETS).glob("*.npy"))}
    return {
        name: TokenDataset(tokens, index, sizes.get(name, 0), _weights(folder, index))
        for name, index in indexes.items()
    }


def _weights(folder: Path, index: np.ndarray) -> np.ndarray | None:
    if not (folder / WEIGHTS).exists():
        return None
    offsets, weights = np.load(folder / WEIGHTS).T
    at = np.searchsorted(offsets, index[:, 0]).clip(max=len(offsets) - 1)
    is_listed = offsets[at] == index[:, 0]
    return np.where(is_listed, weights[at], 1.0) if is_listed.any() else None


def describe(examples: TokenDataset) -> dict:
    longer = examples.answer_lengths.max(axis=1)
    return {
        "pairs" if examples.answers == 2 else "examples": len(examples),
        "prompt_tokens": int(examples.prompt_lengths.sum()),
        "answer_tokens": int(examples.answer_lengths.sum()),
        "length": _percentiles(examples.prompt_lengths + longer),
        "prompt_length": _percentiles(examples.prompt_lengths),
        "answer_length": _percentiles(longer),
    }


def _percentiles(lengths: np.ndarray) -> dict[str, int]:
    found = np.percentile(lengths, [50, 90, 99, 100], method="inverted_cdf")
    return dict(zip(("p50", "p90", "p99", "max"), map(int, found), strict=True))
