"""Parses chat messages from text, role/content lists, ShareGPT turns and HH-RLHF transcripts."""

import re
from typing import Any

from posttrain.data.rows import column_name

type Message = dict[str, str]

ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
}
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_TRANSCRIPT = re.compile(r"\s*Human:.*?\n\nAssistant:", re.DOTALL)
_LINE_END = re.compile(r"(?<!\r)\r+\n")


class BadRow(Exception):
    """A row that cannot be trained on. It is dropped, and counted under `reason`."""

    def __init__(self, reason: str, detail: str):
        super().__init__(detail)
        self.reason = reason


def fields_of(value: dict) -> dict[str, Any]:
    return {column_name(name): item for name, item in value.items() if item is not None}


def parse_messages(value: Any, role: str) -> list[Message]:
    """Parse a value into messages. Plain text becomes one message from `role`."""
    if not isinstance(value, list | dict):
        return [{"role": role, "content": text_of(value)}]
    if isinstance(value, dict) and "messages" in value:
        if value.get("tools"):
            raise BadRow("unsupported_content", "the chat defines tools")
        value = value["messages"]
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise BadRow("malformed", "expected text, or messages with a role and a content")
    if items and all("type" in item and "role" not in item for item in items):
        return [{"role": role, "content": text_of(items)}]
    return [_message(fields_of(item)) for item in items]


def is_hh(value: Any) -> bool:
    return isinstance(value, str) and "Human:" in value[:32] and bool(_TRANSCRIPT.match(text_of(value)))


def parse_hh(text: str) -> list[Message]:
    """Parse HH-RLHF's `Human:` and `Assistant:` text. Consecutive turns of one speaker are merged."""
    _, *parts = _SPEAKER.split(text_of(text))
    chat: list[Message] = []
    for speaker, said in zip(parts[::2], parts[1::2], strict=True):
        role = ROLES[speaker.lower()]
        if chat and chat[-1]["role"] == role:
            said = f"{chat.pop()['content']}\n\n{said.strip()}"
        chat.append({"role": role, "content": said.strip()})
    return chat


def text_of(value: Any) -> str:
    if isinstance(value, list):
        return "".join(map(_part, value))
    if type(value) is int:  # from Parquet, where a column of whole numbers has a type
        return str(value)
    if not isinstance(value, str):
        raise BadRow("malformed", f"expected text, found {type(value).__name__}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise BadRow("malformed", "the text holds half of a surrogate pair") from None
    # A table that was saved on Windows has these inside its cells too, and must give the same tokens.
    return _LINE_END.sub("\n", value) if "\r" in value else value


def _message(fields: dict[str, Any]) -> Message:
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if fields.get("tool_calls") or fields.get("function_call"):
        raise BadRow("unsupported_content", "a turn calls a tool")
    if not isinstance(role, str) or content is None:
        raise BadRow("malformed", "expected messages with a role and a content, or with from and value")
    if column_name(role) not in ROLES:
        raise BadRow("unsupported_content", f"a turn has the role {role[:40]!r}")
    return {"role": ROLES[column_name(role)], "content": text_of(content)}


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        raise BadRow("malformed", "expected text, or parts with a type and a text")
    if not isinstance(part.get("text"), str):
        raise BadRow("unsupported_content", f"a turn has a part of type {str(part.get('type'))[:40]!r}")
    return text_of(part["text"])
