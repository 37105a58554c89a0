"""The prompts that `generate` answers: lines of text, or rows of any shape that training takes."""

from collections.abc import Iterable, Iterator
from itertools import islice

from executor import UsageError
from posttrain.data import shapes
from posttrain.data.readers import read_rows
from posttrain.data.rows import Prose, Row
from posttrain.data.turns import Message, Unusable

MAX_PROMPTS = 1000


def read_prompts(urls: list[str]) -> list[list[Message]]:
    return _chats(read_rows(urls, shapes.COLUMNS, prose=True))


def given_prompts(texts: list[str]) -> list[list[Message]]:
    return _chats(Row(f"Prompt {number}", text) for number, text in enumerate(texts, 1))


def as_text(chat: list[Message]) -> str:
    if len(chat) == 1:
        return chat[0]["content"]
    return "\n\n".join(f"{message['role'].title()}: {message['content']}" for message in chat)


def _chats(rows: Iterable[Row]) -> list[list[Message]]:
    chats = list(islice((chat for row in rows for chat in _of_row(row)), MAX_PROMPTS + 1))
    if not 0 < len(chats) <= MAX_PROMPTS:
        raise UsageError(f"There are {'too many' if chats else 'no'} prompts. Give 1 to {MAX_PROMPTS:,}.")
    return chats


def _of_row(row: Row) -> Iterator[list[Message]]:
    values = (
        filter(None, map(str.strip, row.value.splitlines())) if isinstance(row.value, Prose) else [row.value]
    )
    try:
        for value in values:
            yield shapes.question({"prompt": value} if isinstance(value, str) else shapes.named(value, {}))
    except Unusable as why:
        raise UsageError(f"{row.place} is no prompt: {why}.") from None
