"""Reads the prompts for `generate`: lines of text, or rows in any format that training takes."""

from collections.abc import Iterable, Iterator
from itertools import islice

from executor import UsageError
from posttrain.data import formats
from posttrain.data.fields import COLUMNS, map_columns
from posttrain.data.formats import ChatExample
from posttrain.data.readers import read_rows
from posttrain.data.rows import BadRow, PlainText, Row


def read_prompts(urls: list[str]) -> list[ChatExample]:
    return _chats(read_rows(urls, COLUMNS, allow_text=True))


def first_prompts(urls: list[str], rows: int) -> tuple[list[ChatExample], list[Row]]:
    """Return the prompts of the first rows, and those rows."""
    first = list(islice(read_rows(urls, COLUMNS, allow_text=True), rows))
    return _chats(first), first


def given_prompts(texts: list[str]) -> list[ChatExample]:
    return _chats(Row(f"Prompt {number}", text) for number, text in enumerate(texts, 1))


def as_text(example: ChatExample) -> str:
    if len(chat := example.prompt) == 1:
        return chat[0]["content"]
    return "\n\n".join(f"{message['role'].title()}: {message['content']}" for message in chat)


def _chats(rows: Iterable[Row]) -> list[ChatExample]:
    if not (chats := [chat for row in rows for chat in _row_prompts(row)]):
        raise UsageError("There are no prompts. Give at least one.")
    return chats


def _row_prompts(row: Row) -> Iterator[ChatExample]:
    values = [row.value]
    if isinstance(row.value, PlainText):
        values = list(filter(None, map(str.strip, row.value.splitlines())))
    try:
        for value in values:
            yield formats.parse_prompt(
                map_columns({"prompt": value} if isinstance(value, str) else value, {})
            )
    except BadRow as error:
        raise UsageError(f"{row.where} is not a prompt: {error}.") from None
