"""Chooses the version of a step that reads chats, so that only data that was misread is read again.

Version 1 lost reasoning, tools, contexts, labels and some system prompts. It was right for plain questions
and answers, which therefore keep their hashes. Where that cannot be seen quickly the version is 2, and what
was trained stays cached if the tokens come out the same. The rules below are hashed, in effect: keep them.
"""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import Any

import fsspec

from executor import Source, UsageError
from posttrain.data.fields import known_columns, map_columns
from posttrain.data.files import data_files
from posttrain.data.readers import read_rows
from posttrain.data.rows import BadRow

_MAX_BYTES, _MAX_ROWS = 2**22, 2**14
_MISREAD_COLUMNS = re.compile(
    r"reasoning(_content)?|thinking|tools|functions|chat_template_kwargs|label|kto_tag|train|loss(_weight)?"
    r"|weight|(image|video|audio)s?|image_url|completions|responses|generations|(chosen|rejected)_messages"
)
_MISREAD_TOGETHER = [
    ({"prompt", "question"}, {"instruction", "input", "context"}),
    ({"messages", "conversations", "conversation"}, {"completion", "response", "output", "answer", "chosen"}),
]
# A template with no branch on roles or positions prints every turn.
_BRANCH = re.compile(r"\bif\b(?!\s+add_generation_prompt)|messages\s*[\[|]")
# One that was given in place of the model's may cut even a single turn.
_CUT = re.compile(r"split\(|partition\(|replace\(|truncate|content\W{0,2}\[")
_MISREAD_TEXT = re.compile(r"think>|<(image|video|audio)>")


def data_version(
    datasets: Iterable[Any], columns: dict[str, str], tokenizer: Any, template: str | None
) -> str | None:
    """Return the version for a step that reads these datasets, or None if version 1 read them right."""
    found = {_classify(data, columns) for data in datasets}
    if template and _CUT.search(template):
        return "2"
    if "unsure" in found or ("chats" in found and _BRANCH.search(template or _own_template(tokenizer))):
        return "2"
    return None


def has_only_single_turns(datasets: Iterable[Any], columns: dict[str, str]) -> bool:
    return all(_classify(data, columns) == "single turns" for data in datasets)


def _classify(data: Any, columns: dict[str, str]) -> str:
    try:
        if isinstance(data, Source) and data.is_copied and data.size <= _MAX_BYTES:
            return _classify_files(tuple(data_files(data, quiet=True)), data.pin(), tuple(columns.items()))
    except (UsageError, BadRow, OSError, RecursionError):
        pass  # The plan or the step reports it.
    return "unsure"


@lru_cache(maxsize=64)  # `content` is there to be part of the key.
def _classify_files(files: tuple[str, ...], content: str, mapping: tuple[tuple[str, str], ...]) -> str:
    columns, found = dict(mapping), "single turns"
    rows = read_rows(files, known_columns(columns), allow_text=True)
    for _, value in islice(rows, _MAX_ROWS):
        kind = _classify_row(
            {"prompt": value} if isinstance(value, str) else map_columns(value or {}, columns)
        )
        if kind == "unsure":
            return kind
        found = kind if kind == "chats" else found
    return "unsure" if next(rows, None) else found


def _classify_row(row: dict[str, Any]) -> str:
    filled, text = {name for name, value in row.items() if value != ""}, json.dumps(row, default=str)
    together = any(filled & ones and filled & others for ones, others in _MISREAD_TOGETHER)
    if together or _MISREAD_TEXT.search(text) or any(map(_MISREAD_COLUMNS.fullmatch, filled)):
        return "unsure"
    if "rejected" in filled and '"weight": ' in text:
        return "unsure"
    chats = [_speakers(value) for value in row.values() if isinstance(value, list | dict)]
    if not all(re.fullmatch(r"s?(ua)*u?|a", chat) for chat in chats):
        return "unsure"
    is_single = {"", "u", "a", "ua"}.issuperset(chats) and filled.isdisjoint(("system", "system_prompt"))
    return "single turns" if is_single and "Human:" not in text else "chats"


def _speakers(chat: Any) -> str:
    """Return a letter for each turn: its role's, or `?` if it has more than text and a weight of 0 or 1."""

    def letter(turn: Any) -> str:
        if not (isinstance(turn, dict) and turn.keys() <= {"role", "content", "weight"}):
            return "?"
        has_text = isinstance(turn.get("content"), str) and turn["content"].strip()
        is_plain = has_text and str(turn.get("weight", 1)) in ("0", "1")
        return turn["role"][0] if is_plain and turn.get("role") in ("system", "user", "assistant") else "?"

    return "".join(map(letter, chat))


def _own_template(tokenizer: Any) -> str:
    """Return the template of a model's folder. One that is not at hand counts as having a branch."""
    if isinstance(tokenizer, Source) and tokenizer.is_copied:
        files, file = fsspec.url_to_fs(f"{tokenizer.url}/chat_template.jinja")
        if files.isfile(file):
            return files.read_text(file, "utf-8", "replace")
    return "if"
