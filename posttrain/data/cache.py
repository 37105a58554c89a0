"""The token cache that `tokenize` writes and every later step maps into memory.

`tokens.bin` holds all tokens as int32. `sets/<name>.npy` has a row for each example of that set: its offset
in `tokens.bin`, the length of its prompt, and the length of each answer. A pair is an example with two
answers. Nothing that reads the cache assumes that number.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

TRAIN = "train"
TOKENS = "tokens.bin"
SETS = "sets"
VOCABULARY = "vocabulary.json"


@dataclass(frozen=True)
class Example:
    prompt: np.ndarray
    answers: tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Examples:
    tokens: np.ndarray
    index: np.ndarray

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Example:
        offset, *lengths = self.index[number]
        prompt, *answers = np.split(self.tokens[offset : offset + sum(lengths)], np.cumsum(lengths[:-1]))
        return Example(prompt, tuple(answers))

    @property
    def prompt_lengths(self) -> np.ndarray:
        return self.index[:, 1]

    @property
    def answer_lengths(self) -> np.ndarray:
        return self.index[:, 2:]

    def digest(self) -> str:
        """Names these tokens in this order, whichever cache they lie in."""
        digest = hashlib.sha256(self.index[:, 1:].tobytes())
        for offset, *lengths in self.index:
            digest.update(self.tokens[offset : offset + sum(lengths)].tobytes())
        return digest.hexdigest()


def open_sets(folder: Path) -> dict[str, Examples]:
    tokens = np.asarray(np.memmap(folder / TOKENS, np.int32, "r"))
    files = sorted((folder / SETS).glob("*.npy"))
    return {file.stem: Examples(tokens, np.asarray(np.load(file, mmap_mode="r"))) for file in files}


def describe(examples: Examples) -> dict:
    lengths = examples.prompt_lengths + examples.answer_lengths.max(axis=1)
    percentiles = np.percentile(lengths, [50, 90, 99, 100], method="inverted_cdf")
    return {
        "pairs": len(examples),
        "prompt_tokens": int(examples.prompt_lengths.sum()),
        "answer_tokens": int(examples.answer_lengths.sum()),
        "length": dict(zip(("p50", "p90", "p99", "max"), map(int, percentiles), strict=True)),
    }
