"""Streams a dataset's rows through the tokenizer, and counts every row that is dropped."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from executor import UsageError
from posttrain.data import formats
from posttrain.data.chat import ChatTemplate, Tokenizer, encode, encode_with_offsets
from posttrain.data.fields import Fields, known_columns, map_columns
from posttrain.data.formats import ChatExample
from posttrain.data.messages import text_of
from posttrain.data.readers import read_rows
from posttrain.data.row_stats import RowStats
from posttrain.data.rows import BadRow, Row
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
    answers: int = 1  # the turns that are trained, with a pair as one
    gaps: int = 0  # the tokens between those turns, which are stored as `token_cache` says
    weight: float = 1.0


class _Answer(NamedTuple):
    example: ChatExample
    start: int  # where it starts and ends in its chat's text
    end: int


class _Pass(NamedTuple):
    """The answers that one forward pass scores: those of one example, or several of one chat."""

    where: str
    answers: list[_Answer]
    texts: list[str]  # the text before the last answer, then the whole chat for each of its sides


@dataclass(frozen=True)
class RowEncoder:
    tokenizer: Tokenizer
    reading: Reading
    pairs: bool = True
    smoke: bool = False

    @cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.reading.chat_template, self.reading.chat_template_kwargs)

    def check_mapped_columns(self, datasets: list[list[str]]) -> None:
        """Refuse a mapped column that none of these datasets has. Each of a mix may have its own names."""
        firsts = (row.value for urls in datasets for row in islice(self._rows(urls), _ROWS_TO_FIND_FORMAT))
        names = {name: "" for row in firsts if isinstance(row, dict) for name in row}
        try:
            self._fields(names, required=True)
        except BadRow as error:
            raise UsageError(f"In train_data, {error}.") from None

    def is_text(self, urls: list[str]) -> bool:
        """Whether these files hold plain text rather than chats."""
        first = next(self._rows(urls, allow_text=True), Row("", None)).value
        return formats.is_text(self._fields(first)) if isinstance(first, dict) else isinstance(first, str)

    def encode_chats(self, urls: list[str], stats: RowStats, required: bool = False) -> Iterator[Tokenized]:
        """Tokenize chats. With `required`, each row must have every mapped column."""
        return self._counted(self._encoded_chats(urls, stats, required), stats)

    def encode_documents(self, urls: list[str], stats: RowStats) -> Iterator[Tokenized]:
        """Tokenize plain text into windows that do not overlap, each after a BOS or else an EOS."""
        return self._counted(self._encoded_documents(urls, stats), stats)

    def _counted(self, examples: Iterator[Tokenized], stats: RowStats) -> Iterator[Tokenized]:
        for example in islice(examples, SMOKE_EXAMPLES if self.smoke else None):
            stats.kept += 1
            stats.kept_answers += example.answers
            yield example
        # A smoke run reads too few rows to enforce max_dropped.
        stats.check(1 if self.smoke else self.reading.max_dropped)
        print(stats.summary())

    def _encoded_chats(self, urls: list[str], stats: RowStats, required: bool) -> Iterator[Tokenized]:
        passes = (
            (each, each.texts if len(each.answers) == 1 else [])
            for each in self._passes(urls, stats, required)
        )
        for each, tokens in self._tokenized(passes, lambda each: sum(map(len, each.texts))):
            try:
                if example := self._example(each, tokens, stats) if tokens else self._chat(each, stats):
                    yield example
            except BadRow as error:
                stats.drop(each.where, error)

    def _passes(self, urls: list[str], stats: RowStats, required: bool) -> Iterator[_Pass]:
        parse = formats.parse_pair if self.pairs else formats.parse_demonstrations
        for number, row in enumerate(self._rows(urls), 1):
            if is_blank(row.value):
                continue
            try:
                examples = parse(fields := self._fields(row.value, required))
            except BadRow as error:
                stats.drop(row.where, error)
                if number == _ROWS_TO_FIND_FORMAT == stats.dropped["missing_field"]:
                    return
                continue
            ignored = [f"chat_template_kwargs.{name}" for name in self.chat.unused(examples[0].variables)]
            stats.note_unused(fields.unused() + ignored)
            yield from self._rendered(row.where, examples, stats)

    def _rendered(self, where: str, examples: list[ChatExample], stats: RowStats) -> Iterator[_Pass]:
        """Render a row's examples. One joins the pass of those before it, if its text continues theirs."""
        current = None
        for example in examples:
            try:
                opening, chat, *_ = texts = self.chat.render(example)
            except BadRow as error:
                stats.drop(where, error)
                continue
            earlier: list[_Answer] = []
            if (
                current
                and self.reading.one_pass
                and self.tokenizer.is_fast
                and opening.startswith(current.texts[1])
                and example.weight == current.answers[0].example.weight
            ):
                earlier = current.answers
            elif current:
                yield current
            start = len(opening if chat.startswith(opening) else os.path.commonprefix(texts))  # noqa: RUF071
            current = _Pass(where, [*earlier, _Answer(example, start, len(chat))], texts)
        if current:
            yield current

    def _example(self, each: _Pass, tokens: list[list[int]], stats: RowStats) -> Tokenized:
        prompt, *chats = tokens
        parts = _split(prompt, chats)
        prompt_digest, digest = each.answers[0].example.digests()
        if (length := max(map(len, chats))) > self.reading.max_length:
            # The prompt stays whole, so that both answers share it.
            cut = [answer[: max(0, self.reading.max_length - len(parts[0]))] for answer in parts[1:]]
            self._truncate(len(parts[0]), length, stats, is_pointless=cut[:1] == cut[1:])
            parts, digest = [parts[0], *cut], formats.digest([digest, self.reading.max_length])
        return Tokenized(
            prompt_digest, self._with_kwargs(digest), parts, weight=each.answers[0].example.weight
        )

    def _chat(self, each: _Pass, stats: RowStats) -> Tokenized | None:
        """Tokenize a chat once for all its answers. It ends with the last that fits in `max_length`."""
        tokens, offsets = encode_with_offsets(self.tokenizer, each.texts[1])
        starts, ends = zip(*offsets, strict=True)
        spans = []
        for answer in each.answers:
            start, end = bisect_right(ends, answer.start), bisect_left(starts, answer.end)
            try:
                if end > self.reading.max_length:
                    self._truncate(start, end, stats)
                spans.append((start, min(end, self.reading.max_length)))
            except BadRow as error:
                stats.drop(each.where, error)
        if not spans:
            return None
        marked = [~token for token in tokens[: spans[-1][1]]]
        for start, end in spans:
            marked[start:end] = tokens[start:end]
        kept = [answer.example for answer in each.answers[: len(spans)]]
        prompt_digest, digest = kept[-1].digests()
        is_cut = len(marked) < bisect_left(starts, each.answers[len(spans) - 1].end)
        digest = formats.digest([digest, [len(example.prompt) for example in kept], is_cut and len(marked)])
        parts = [tokens[: spans[0][0]], marked[spans[0][0] :]]
        gaps = len(parts[1]) - sum(end - start for start, end in spans)
        return Tokenized(prompt_digest, self._with_kwargs(digest), parts, len(spans), gaps, kept[0].weight)

    def _truncate(self, start: int, end: int, stats: RowStats, is_pointless: bool = False) -> None:
        """Count an answer that ends past `max_length` as truncated, or else refuse it."""
        room = self.reading.max_length - start
        if self.reading.overlong == "drop" or room < MIN_TRUNCATED_ANSWER or is_pointless:
            stats.too_long[end] += 1
            raise BadRow("too_long", f"it has {end} tokens and max_length is {self.reading.max_length}")
        stats.truncated += 1

    def _with_kwargs(self, digest: int) -> int:
        kwargs = self.reading.chat_template_kwargs
        return formats.digest([digest, kwargs]) if kwargs else digest

    def _encoded_documents(self, urls: list[str], stats: RowStats) -> Iterator[Tokenized]:
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        start = eos if bos is None else bos
        if start is None:
            raise UsageError("The tokenizer has no token that starts or ends a text. Set lm_eval=null.")
        size = self.reading.max_length - 1
        for text, [tokens] in self._tokenized(self._texts(urls, stats), len):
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
                if not is_blank(value):
                    text = (
                        text_of(value) if isinstance(value, str) else formats.parse_text(self._fields(value))
                    )
                    if text.strip():
                        yield text, [text]
            except BadRow as error:
                stats.drop(where, error)

    def _tokenized[T](
        self, items: Iterable[tuple[T, list[str]]], size: Callable[[T], int]
    ) -> Iterator[tuple[T, list[list[int]]]]:
        """Tokenize texts in batches, which the tokenizer spreads over its threads."""
        for batch in _batches(items, size):
            tokens = iter(encode(self.tokenizer, [text for _, texts in batch for text in texts]))
            for item, texts in batch:
                yield item, list(islice(tokens, len(texts)))

    def _rows(self, urls: list[str], allow_text: bool = False) -> Iterator[Row]:
        return read_rows(urls, known_columns(self.reading.columns), allow_text)

    def _fields(self, value: object, required: bool = False) -> Fields:
        return map_columns(value, self.reading.columns, required)


def _batches[T](
    items: Iterable[tuple[T, list[str]]], size: Callable[[T], int]
) -> Iterator[list[tuple[T, list[str]]]]:
    batch, characters = [], 0
    for item in items:
        batch.append(item)
        if (characters := characters + size(item[0])) >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def is_blank(value: object) -> bool:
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
