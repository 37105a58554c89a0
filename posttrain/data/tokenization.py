"""Streams a dataset's rows through the tokenizer, and counts every row that is dropped."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from executor import UsageError
from posttrain.data import formats
from posttrain.data.chat import ChatTemplate, Tokenizer, encode
from posttrain.data.messages import BadRow, text_of
from posttrain.data.readers import read_rows
from posttrain.data.rows import Row
from posttrain.settings import Reading

MIN_TRUNCATED_ANSWER = 16
SMOKE_EXAMPLES = 48
_BATCH_CHARACTERS = 2**18
# If none of this many rows has a known format, fail without reading the rest of a large file.
_ROWS_TO_FIND_FORMAT = 1000


class Tokenized(NamedTuple):
    prompt_digest: int
    digest: int
    parts: Sequence[list[int]]  # the prompt, then each answer


@dataclass
class RowStats:
    """How many rows of one set were kept, truncated and dropped, and why."""

    name: str
    kept: int = 0
    truncated: int = 0
    text_bytes: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)
    too_long: Counter[int] = field(default_factory=Counter)  # by length

    def drop(self, where: str, error: BadRow) -> None:
        self.dropped[error.reason] += 1
        self.first.setdefault(error.reason, f"{where}: {error}")

    def report(self, max_dropped: float) -> None:
        """Print the counts, or raise an error with them if too many rows were dropped."""
        lost = self.dropped.total()
        reasons = "".join(f"\n  {n} {why}, such as {self.first[why]}" for why, n in self.dropped.items())
        allowed = math.floor(max_dropped * (self.kept + lost) + 1e-9)
        if self.kept and lost <= allowed:
            cut = f", {self.truncated} of them truncated" if self.truncated else ""
            print(f"{self.name}: {self.kept} usable{cut}{reasons}")
            return
        problem = f"{lost} of {self.kept + lost} would be dropped" if self.kept else "there is nothing usable"
        advice = self._length_that_fits(lost - allowed)
        if self.kept:
            advice += f"\nTo go on without them, raise max_dropped from {max_dropped:g}."
        raise UsageError(f"In the {self.name} data, {problem}.{reasons}{advice}")

    def _length_that_fits(self, excess: int) -> str:
        if not self.too_long:
            return ""
        lengths = sorted(self.too_long)
        advice = f"\nmax_length={lengths[-1]} would fit all"
        for length in lengths[:-1]:
            if (excess := excess - self.too_long[length]) <= 0:
                return f"{advice}, and max_length={length} enough."
        return f"{advice}."


@dataclass(frozen=True)
class RowEncoder:
    tokenizer: Tokenizer
    reading: Reading
    pairs: bool = True
    smoke: bool = False

    @cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.reading.chat_template)

    def is_text(self, urls: list[str]) -> bool:
        """Whether these files hold plain text rather than chats."""
        first = next(self._rows(urls, allow_text=True), Row("", None)).value
        return formats.is_text(self._fields(first)) if isinstance(first, dict) else isinstance(first, str)

    def encode_chats(self, urls: list[str], stats: RowStats, training: bool = False) -> Iterator[Tokenized]:
        """Tokenize chats. Training data must have every mapped column; other sets need not."""
        return self._counted(self._encoded_chats(urls, stats, training), stats)

    def encode_documents(self, urls: list[str], stats: RowStats) -> Iterator[Tokenized]:
        """Tokenize plain text into windows that do not overlap, each after a BOS or else an EOS."""
        return self._counted(self._encoded_documents(urls, stats), stats)

    def _counted(self, examples: Iterator[Tokenized], stats: RowStats) -> Iterator[Tokenized]:
        for example in islice(examples, SMOKE_EXAMPLES if self.smoke else None):
            stats.kept += 1
            yield example
        # A smoke run reads too few rows to enforce max_dropped.
        stats.report(1 if self.smoke else self.reading.max_dropped)

    def _encoded_chats(self, urls: list[str], stats: RowStats, training: bool) -> Iterator[Tokenized]:
        for (where, example), (prompt, *chats) in self._tokenized(self._rendered(urls, stats, training)):
            try:
                parts = _split(prompt, chats)
                prompt_digest, digest = example.digests()
                if (length := max(map(len, chats))) > self.reading.max_length:
                    parts = self._truncate(parts, length, stats)
                    digest = formats.digest([digest, self.reading.max_length])
                yield Tokenized(prompt_digest, digest, parts)
            except BadRow as error:
                stats.drop(where, error)

    def _rendered(
        self, urls: list[str], stats: RowStats, training: bool
    ) -> Iterator[tuple[tuple[str, formats.ChatExample], list[str]]]:
        parse = formats.parse_pair if self.pairs else formats.parse_demonstrations
        for number, row in enumerate(self._rows(urls), 1):
            if _is_blank(row.value):
                continue
            try:
                for example in parse(self._fields(row.value, required=training)):
                    yield (row.where, example), self.chat.render(example)
            except BadRow as error:
                stats.drop(row.where, error)
                if number == _ROWS_TO_FIND_FORMAT == stats.dropped["missing_field"]:
                    return

    def _truncate(self, parts: list[list[int]], length: int, stats: RowStats) -> list[list[int]]:
        """Truncate the answers, or drop the example. The prompt stays whole, so that both share it."""
        prompt, *answers = parts
        room = self.reading.max_length - len(prompt)
        cut = [answer[:room] for answer in answers]
        if self.reading.overlong == "drop" or room < MIN_TRUNCATED_ANSWER or cut[:1] == cut[1:]:
            stats.too_long[length] += 1
            raise BadRow("too_long", f"it has {length} tokens and max_length is {self.reading.max_length}")
        stats.truncated += 1
        return [prompt, *cut]

    def _encoded_documents(self, urls: list[str], stats: RowStats) -> Iterator[Tokenized]:
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        start = eos if bos is None else bos
        if start is None:
            raise UsageError("The tokenizer has no token that starts or ends a text. Set lm_eval=null.")
        size = self.reading.max_length - 1
        for text, [tokens] in self._tokenized(self._texts(urls, stats)):
            whole = formats.digest([text, size if len(tokens) > size else None])
            total = len(text.encode())
            for at in range(0, len(tokens), size):
                # Each window brings its share of the bytes, so that a smoke run's count stays true.
                end = min(at + size, len(tokens))
                stats.text_bytes += total * end // len(tokens) - total * at // len(tokens)
                yield Tokenized(whole, whole, [[start], tokens[at:end]])

    def _texts(self, urls: list[str], stats: RowStats) -> Iterator[tuple[str, list[str]]]:
        for where, value in self._rows(urls, allow_text=True):
            try:
                if not _is_blank(value):
                    text = (
                        text_of(value) if isinstance(value, str) else formats.parse_text(self._fields(value))
                    )
                    if text.strip():
                        yield text, [text]
            except BadRow as error:
                stats.drop(where, error)

    def _tokenized[T](self, items: Iterable[tuple[T, list[str]]]) -> Iterator[tuple[T, list[list[int]]]]:
        """Tokenize texts in batches, which the tokenizer spreads over its threads."""
        for batch in _batches(items):
            tokens = iter(encode(self.tokenizer, [text for _, texts in batch for text in texts]))
            for item, texts in batch:
                yield item, list(islice(tokens, len(texts)))

    def _rows(self, urls: list[str], allow_text: bool = False) -> Iterator[Row]:
        return read_rows(urls, formats.known_columns(self.reading.columns), allow_text)

    def _fields(self, value: object, required: bool = False) -> formats.Fields:
        return formats.map_columns(value, self.reading.columns, required)


def _batches[T](items: Iterable[tuple[T, list[str]]]) -> Iterator[list[tuple[T, list[str]]]]:
    batch, characters = [], 0
    for item in items:
        batch.append(item)
        if (characters := characters + sum(map(len, item[1]))) >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, dict) and all(cell in (None, "") for cell in value.values()))


def _split(prompt: list[int], chats: Sequence[list[int]]) -> list[list[int]]:
    shared = len(prompt)
    if any(chat[:shared] != prompt for chat in chats):
        shared = len(os.path.commonprefix([prompt, *chats]))  # noqa: RUF071  (of token lists, not paths)
    answers = [chat[shared:] for chat in chats]
    if shared == 0 or not all(answers):
        raise BadRow("template_error", "the chat template leaves no tokens for the prompt or an answer")
    if answers[:1] == answers[1:]:
        raise BadRow("identical_answers", "chosen and rejected have the same tokens")
    return [prompt[:shared], *answers]
