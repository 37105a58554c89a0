"""A token cache of prompts without answers, which also keeps each prompt's messages and its row's columns.

`rows.jsonl` has a line for each prompt. `rows.npy` gives the offset of its tokens, and that of its line.
"""

import json
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from posttrain.data import formats, token_cache
from posttrain.data.chat import ChatTemplate, Tokenizer, encode
from posttrain.data.formats import ChatExample
from posttrain.data.row_stats import RowStats
from posttrain.data.rows import BadRow, PlainText, Row, with_numbers
from posttrain.data.token_cache import TokenDataset
from posttrain.data.tokenization import RowEncoder, Tokenized, is_blank
from posttrain.settings import Reading

_ROWS, _OFFSETS, _METADATA = "rows.jsonl", "rows.npy", "prompts.json"


class Question(NamedTuple):
    tokens: list[int]
    chat: ChatExample
    columns: dict[str, Any]


@dataclass(frozen=True)
class PromptSet:
    folder: Path
    examples: TokenDataset
    columns: list[str]  # those of any row in the cache

    def __len__(self) -> int:
        return len(self.examples)

    def read(self, numbers: np.ndarray) -> list[Question]:
        offsets, found = np.load(self.folder / _OFFSETS, mmap_mode="r"), []
        with (self.folder / _ROWS).open("rb") as lines:
            for number in numbers:
                lines.seek(offsets[1, np.searchsorted(offsets[0], self.examples.index[number, 0])])
                messages, variables, columns = json.loads(lines.readline())
                chat, tokens = ChatExample(messages, (), variables), self.examples[number].prompt.tolist()
                found.append(Question(tokens, chat, dict.fromkeys(self.columns) | columns))
        return found


def open_prompts(folder: Path) -> dict[str, PromptSet]:
    columns = json.loads((folder / _METADATA).read_bytes())["columns"]
    return {
        name: PromptSet(folder, each, columns) for name, each in token_cache.open_datasets(folder).items()
    }


def open_template(folder: Path, tokenizer: Tokenizer) -> ChatTemplate:
    """Return the chat template that a cache's prompts were rendered with."""
    saved = json.loads((folder / _METADATA).read_bytes())
    return ChatTemplate(tokenizer, saved["template"], saved["kwargs"])


@dataclass(frozen=True, kw_only=True)
class PromptEncoder(RowEncoder):
    """Encodes prompts for `cache_writer`. With `by_row`, the same prompt in another row is another prompt."""

    lines: IO[bytes]
    by_row: bool
    lengths: array = field(default_factory=lambda: array("q"))
    starts: array = field(default_factory=lambda: array("q"))
    columns: dict[str, None] = field(default_factory=dict)

    def _encoded_chats(self, urls: list[str], stats: RowStats, required: bool) -> Iterator[Tokenized]:
        for where, value in self._prompt_rows(urls):
            try:
                chat = formats.parse_prompt(self._fields(value, required))
                [tokens], columns = (
                    encode(self.tokenizer, [self.chat.render_prompt(chat)]),
                    with_numbers(value),
                )
                if len(tokens) > self.reading.max_length:
                    stats.too_long[len(tokens)] += 1
                    raise BadRow("too_long", f"its prompt has {len(tokens)} tokens")
            except BadRow as error:
                stats.drop(where, error)
                continue
            self.lengths.append(len(tokens))
            self.starts.append(self.lines.tell())
            self.columns.update(dict.fromkeys(columns))
            self.lines.write(json.dumps([chat.prompt, chat.variables, columns]).encode() + b"\n")
            prompt, _ = chat.digests()
            row = formats.digest([prompt, sorted(columns.items())])
            yield Tokenized(row if self.by_row else prompt, row, [tokens, []])

    def _prompt_rows(self, urls: list[str]) -> Iterator[Row]:
        for where, value in self._rows(urls, allow_text=True):
            if isinstance(value, PlainText):
                lines = enumerate(map(str.strip, value.splitlines()), 1)
                yield from (Row(f"{where}, line {n}", {"prompt": line}) for n, line in lines if line)
            elif not is_blank(value):
                yield Row(where, {"prompt": value} if isinstance(value, str) else value)


@contextmanager
def prompt_encoder(
    out: Path, tokenizer: Tokenizer, reading: Reading, by_row: bool, smoke: bool
) -> Iterator[PromptEncoder]:
    """Give an encoder, which writes the rows of the cache `out` while its tokens are written."""
    with (out / _ROWS).open("wb") as lines:
        yield (encoder := PromptEncoder(tokenizer, reading, False, smoke, lines=lines, by_row=by_row))
    np.save(out / _OFFSETS, [np.cumsum(encoder.lengths) - encoder.lengths, encoder.starts])
    template = {"template": encoder.chat.template, "kwargs": reading.chat_template_kwargs}
    (out / _METADATA).write_text(json.dumps({"columns": list(encoder.columns), **template}))
