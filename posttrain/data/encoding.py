"""Streams one set's rows through the tokenizer, and accounts for every row that is left out."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from executor import UsageError
from posttrain.data import shapes
from posttrain.data.chat import Chat, Tokenizer, encode
from posttrain.data.readers import read_rows
from posttrain.data.rows import Row, column_name
from posttrain.data.turns import Unusable, text_of
from posttrain.settings import Reading

SHORTEST_CUT_ANSWER = 16
SMOKE_EXAMPLES = 48
_CHARACTERS_AT_ONCE = 2**18
# If none of this many rows has a known shape, the rest of a large file is not worth waiting for.
_ROWS_TO_FIND_A_SHAPE = 1000


class Encoded(NamedTuple):
    prompt_digest: int
    digest: int
    parts: Sequence[list[int]]  # the prompt, then each answer


@dataclass
class Account:
    """What became of the rows of one set."""

    name: str
    kept: int = 0
    truncated: int = 0
    text_bytes: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)
    too_long: Counter[int] = field(default_factory=Counter)  # by length

    def drop(self, place: str, why: Unusable) -> None:
        self.dropped[why.reason] += 1
        self.first.setdefault(why.reason, f"{place}: {why}")

    def settle(self, max_dropped: float) -> None:
        """Prints the account, or fails with it if too much is missing."""
        lost = self.dropped.total()
        reasons = "".join(
            f"\n  {n} {reason}, such as {self.first[reason]}" for reason, n in self.dropped.items()
        )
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
class Encoder:
    tokenizer: Tokenizer
    reading: Reading
    pairs: bool = True
    smoke: bool = False

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer, self.reading.chat_template)

    def is_text(self, urls: list[str]) -> bool:
        """Whether these files hold plain text, and not chats."""
        first = next(self._rows(urls, prose=True), Row("", None)).value
        return shapes.is_text(self._named(first)) if isinstance(first, dict) else isinstance(first, str)

    def chats(self, urls: list[str], account: Account, training: bool = False) -> Iterator[Encoded]:
        """Training data must have every column that is mapped. Other sets may use the usual names."""
        return self._counted(self._encoded_chats(urls, account, training), account)

    def documents(self, urls: list[str], account: Account) -> Iterator[Encoded]:
        """A document is scored in windows that do not overlap, each after a token that starts a text."""
        return self._counted(self._encoded_documents(urls, account), account)

    def _counted(self, examples: Iterator[Encoded], account: Account) -> Iterator[Encoded]:
        for example in islice(examples, SMOKE_EXAMPLES if self.smoke else None):
            account.kept += 1
            yield example
        # A smoke run has seen too little to judge a share by.
        account.settle(1 if self.smoke else self.reading.max_dropped)

    def _encoded_chats(self, urls: list[str], account: Account, training: bool) -> Iterator[Encoded]:
        for (place, exchange), (prompt, *chats) in self._tokenized(self._rendered(urls, account, training)):
            try:
                parts = _split(prompt, chats)
                prompt_digest, digest = exchange.digests()
                if (length := max(map(len, chats))) > self.reading.max_length:
                    parts = self._cut(parts, length, account)
                    digest = shapes.digest([digest, self.reading.max_length])
                yield Encoded(prompt_digest, digest, parts)
            except Unusable as why:
                account.drop(place, why)

    def _rendered(
        self, urls: list[str], account: Account, training: bool
    ) -> Iterator[tuple[tuple[str, shapes.Exchange], list[str]]]:
        exchanges = shapes.pair if self.pairs else shapes.demonstrations
        for number, row in enumerate(self._rows(urls), 1):
            if _is_blank(row.value):
                continue
            try:
                for exchange in exchanges(self._named(row.value, required=training)):
                    yield (row.place, exchange), self.chat.render(exchange)
            except Unusable as why:
                account.drop(row.place, why)
                if number == _ROWS_TO_FIND_A_SHAPE == account.dropped["missing_field"]:
                    return

    def _cut(self, parts: list[list[int]], length: int, account: Account) -> list[list[int]]:
        """The prompt is never cut, so both sides keep the same one. A cut answer does not end its turn."""
        prompt, *answers = parts
        room = self.reading.max_length - len(prompt)
        cut = [answer[:room] for answer in answers]
        if self.reading.overlong == "drop" or room < SHORTEST_CUT_ANSWER or cut[:1] == cut[1:]:
            account.too_long[length] += 1
            raise Unusable("too_long", f"it has {length} tokens and max_length is {self.reading.max_length}")
        account.truncated += 1
        return [prompt, *cut]

    def _encoded_documents(self, urls: list[str], account: Account) -> Iterator[Encoded]:
        start = next(
            (t for t in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id) if t is not None), None
        )
        if start is None:
            raise UsageError("The tokenizer has no token that starts or ends a text. Set lm_eval=null.")
        size = self.reading.max_length - 1
        for text, [tokens] in self._tokenized(self._texts(urls, account)):
            whole = shapes.digest([text, size if len(tokens) > size else None])
            total = len(text.encode())
            for at in range(0, len(tokens), size):
                # Each window brings its share of the bytes, so that a smoke run's count stays true.
                end = min(at + size, len(tokens))
                account.text_bytes += total * end // len(tokens) - total * at // len(tokens)
                yield Encoded(whole, whole, [[start], tokens[at:end]])

    def _texts(self, urls: list[str], account: Account) -> Iterator[tuple[str, list[str]]]:
        for place, value in self._rows(urls, prose=True):
            try:
                if not _is_blank(value):
                    text = text_of(value) if isinstance(value, str) else shapes.document(self._named(value))
                    if text.strip():
                        yield text, [text]
            except Unusable as why:
                account.drop(place, why)

    def _tokenized[T](self, items: Iterable[tuple[T, list[str]]]) -> Iterator[tuple[T, list[list[int]]]]:
        """Gathers texts, so that the tokenizer can spread them over its threads."""
        for batch in _batches(items):
            tokens = iter(encode(self.tokenizer, [text for _, texts in batch for text in texts]))
            for item, texts in batch:
                yield item, list(islice(tokens, len(texts)))

    def _rows(self, urls: list[str], prose: bool = False) -> Iterator[Row]:
        return read_rows(urls, shapes.COLUMNS | set(map(column_name, self.reading.columns.values())), prose)

    def _named(self, value: object, required: bool = False) -> shapes.Fields:
        return shapes.named(value, self.reading.columns, required)


def _batches[T](items: Iterable[tuple[T, list[str]]]) -> Iterator[list[tuple[T, list[str]]]]:
    batch, characters = [], 0
    for item in items:
        batch.append(item)
        if (characters := characters + sum(map(len, item[1]))) >= _CHARACTERS_AT_ONCE:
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
        raise Unusable("template_error", "the chat template leaves no tokens for the prompt or an answer")
    if answers[:1] == answers[1:]:
        raise Unusable("identical_answers", "chosen and rejected have the same tokens")
    return [prompt[:shared], *answers]
