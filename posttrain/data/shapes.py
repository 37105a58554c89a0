"""Shapes: the ways in which a row can spell a preference pair, all reduced to one `Pair`.

Each side is first completed to a whole chat. The two chats must then differ in their last turn alone.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

KNOWN_SHAPES = "prompt/chosen/rejected, instruction/input/chosen/rejected, or chosen/rejected as whole chats"

type Message = dict[str, str]


class Unusable(Exception):
    """A row that gives no pair to learn from. Rows are counted by `reason`."""

    def __init__(self, reason: str, detail: str):
        super().__init__(detail)
        self.reason = reason


@dataclass(frozen=True)
class Pair:
    prompt: list[Message]
    answers: tuple[str, str]  # chosen, rejected

    def digests(self) -> tuple[int, int]:
        """64 bits for the prompt, and 64 for the whole pair. Both are free of shape and tokenizer."""
        turns = [(message["role"], message["content"]) for message in self.prompt]
        return _digest(turns), _digest([turns, self.answers])


def to_pair(row: Any) -> Pair:
    if not isinstance(row, dict):
        raise Unusable("malformed", "the row is not an object with named fields")
    fields = {name.strip().lower(): value for name, value in row.items() if value is not None}
    if "chosen" not in fields or "rejected" not in fields:
        raise Unusable("missing_field", _unknown_shape(fields))

    prompt = _prompt(fields)
    chosen, rejected = (_chat(fields[side], prompt, fields.get("system")) for side in ("chosen", "rejected"))
    if chosen[:-1] != rejected[:-1]:
        raise Unusable("different_prompts", "chosen and rejected differ before their last turn")
    if not any(message["role"] == "user" and message["content"].strip() for message in chosen):
        raise Unusable("empty_prompt", f"no user turn has any text; {_unknown_shape(fields)}")
    answers = chosen[-1]["content"], rejected[-1]["content"]
    if not all(answer.strip() for answer in answers):
        raise Unusable("empty_answer", "chosen or rejected is empty")
    if answers[0] == answers[1]:
        raise Unusable("identical_answers", "chosen and rejected are the same")
    return Pair(chosen[:-1], answers)


def _unknown_shape(fields: dict[str, Any]) -> str:
    return f"its fields are {', '.join(fields) or 'none'}, and the shapes known are {KNOWN_SHAPES}"


def _prompt(fields: dict[str, Any]) -> list[Message]:
    if "prompt" in fields:
        return _messages(fields["prompt"], "user")
    parts = [_text(fields[name]) for name in ("instruction", "input") if name in fields]
    text = "\n\n".join(part for part in parts if part.strip())
    return _messages(text, "user") if text else []


def _chat(side: Any, prompt: list[Message], system: Any) -> list[Message]:
    chat = _messages(side, "assistant")
    if not chat or chat[-1]["role"] != "assistant":
        raise Unusable("empty_answer", "chosen or rejected does not end with an assistant turn")
    if not any(message["role"] == "user" for message in chat):
        chat = prompt + chat
    if system and chat[0]["role"] != "system":
        chat = _messages(system, "system") + chat
    return chat


def _messages(value: Any, role: str) -> list[Message]:
    if isinstance(value, str):
        return [{"role": role, "content": _text(value)}]
    messages = value if isinstance(value, list) else [value]
    if not all(isinstance(message, dict) and {"role", "content"} <= message.keys() for message in messages):
        raise Unusable("malformed", "expected text, or messages with a role and a content")
    return [{"role": _text(each["role"]).lower(), "content": _text(each["content"])} for each in messages]


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise Unusable("malformed", f"expected text, found {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise Unusable("malformed", "the text holds half of a surrogate pair") from None
    return value


def _digest(value: Any) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(value).encode()).digest()[:8], signed=True)
