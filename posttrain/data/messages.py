"""Parses chat messages from text, role/content lists, ShareGPT turns and HH-RLHF transcripts.

A parsed message has a `role` and a text `content`. Where the row gives them, it also has `reasoning_content`,
`tool_calls`, a tool's `name` and `tool_call_id`, and a `weight` other than 1.
"""

import json
import math
import re
from typing import Any, overload

from posttrain.data.rows import BadRow, column_name, with_numbers
from posttrain.data.tools import parse_calls

type Message = dict[str, Any]

_CALLERS = ("function_call", "tool_call")  # ShareGPT's speakers for a turn that only calls tools
ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool", "environment")},
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model", *_CALLERS), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_FLAGS = ("weight", "loss_weight", "loss", "train", "training", "label")
_CALLS = ("tool_calls", "function_call")
AS_GIVEN = ("functions", "function_calls")  # text that OLMo's template prints
_OF_A_TOOL = ("name", "tool_call_id")
_USUAL_KEYS = frozenset(["role", "content", "from", "value"])
_KEYS = _USUAL_KEYS.union(_FLAGS, AS_GIVEN)
_KEYS_OF = {"assistant": _KEYS.union(_REASONING, _CALLS), "tool": _KEYS.union(_OF_A_TOOL)}
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_TRANSCRIPT = re.compile(r"\s*Human:.*?\n\nAssistant:", re.DOTALL)
_LINE_END = re.compile(r"(?<!\r)\r+\n")


def fields_of(value: dict) -> dict[str, Any]:
    return {column_name(name): item for name, item in value.items() if item is not None}


def parse_messages(value: Any, role: str) -> list[Message]:
    """Parse a value into messages. Plain text becomes one message from `role`."""
    if not isinstance(value, list | dict):
        return [{"role": role, "content": text_of(value)}]
    if isinstance(value, dict) and "messages" in value:
        value = value["messages"]
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise BadRow("malformed", "expected text, or messages with a role and a content")
    if items and all("type" in item and "role" not in item for item in items):
        items = [{"role": role, "content": items}]
    chat: list[Message] = []
    for fields in map(fields_of, items):
        message = _message(fields)
        is_call = "tool_calls" in message and column_name(fields.get("role", fields.get("from"))) in _CALLERS
        is_same_turn = chat and all(chat[-1].get(key) == message.get(key) for key in ("role", "weight"))
        if is_call and is_same_turn and not (message["content"] or "reasoning_content" in message):
            chat[-1]["tool_calls"] = chat[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            chat.append(message)
    return chat


def unused_keys(value: Any) -> list[str]:
    """Name the keys of a list's messages that `parse_messages` does not read."""
    if not isinstance(value, list):
        return []
    turns = (fields_of(turn) for turn in value if isinstance(turn, dict) and not turn.keys() <= _USUAL_KEYS)
    unused: list[str] = []
    for turn in turns:
        if speaker := turn.get("role", turn.get("from")):
            role = ROLES.get(column_name(str(speaker)), "")
            unused += [key for key in turn if key not in _KEYS_OF.get(role, _KEYS)]
            if role != "assistant":  # Only answers are trained, whatever another turn's flags ask for.
                unused += [f"{key} of a {role}'s turn" for key in _FLAGS if number_of(turn.get(key))]
    return unused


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
        return "".join(map(_part_text, value))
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


@overload
def number_of(value: Any) -> float | None: ...
@overload
def number_of(value: Any, default: float) -> float: ...
def number_of(value: Any, default: float | None = None) -> float | None:
    """Read a flag, weight or score, however its file wrote it. True is 1, and false is 0."""
    word = str(value).strip().lower()
    try:
        return _TRUTH[word] if word in _TRUTH else float(word.replace(",", "."))
    except ValueError:
        return default


def _message(fields: dict[str, Any]) -> Message:
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if not isinstance(role, str) or (content is None and not any(map(fields.get, _CALLS))):
        raise BadRow("malformed", "expected messages with a role and a content, or with from and value")
    if (speaker := column_name(role)) not in ROLES:
        raise BadRow("unsupported_content", f"a turn has the role {role[:40]!r}")
    if isinstance(content, str) and fields.keys() <= _USUAL_KEYS and speaker not in _CALLERS:
        return {"role": ROLES[speaker], "content": text_of(content)}
    if ROLES[speaker] == "assistant":
        message = _answer(fields, content, only_calls=speaker in _CALLERS)
    elif ROLES[speaker] == "tool" and isinstance(content, dict):
        message = {"role": "tool", "content": json.dumps(with_numbers(content), ensure_ascii=False)}
    else:
        message = {"role": ROLES[speaker], "content": text_of(content)}
    extras = (*AS_GIVEN, *_OF_A_TOOL) if message["role"] == "tool" else AS_GIVEN
    return message | {key: text_of(fields[key]) for key in extras if fields.get(key)}


def _answer(fields: dict[str, Any], content: Any, only_calls: bool) -> Message:
    thoughts = [text_of(fields[key]) for key in _REASONING if fields.get(key)][:1]
    calls = [call for key in _CALLS if fields.get(key) for call in parse_calls(fields[key])]
    if only_calls:
        thought, end, called = (
            content.rpartition("</think>") if isinstance(content, str) else ("", "", content)
        )
        content, calls = thought + end, calls + parse_calls(called)
    elif isinstance(content, list):
        parts, content = content, []
        for part in parts:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind in _REASONING:
                thoughts.append(_part_text({"type": "text", "text": part.get(kind) or _payload(part)}))
            elif kind in _CALLERS:
                calls += parse_calls(_payload(part) or part.get(kind) or part)
            else:
                content.append(part)
    message: Message = {"role": "assistant", "content": text_of("" if content is None else content)}
    if (reasoning := "".join(thoughts)).strip():
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message | ({"weight": weight} if (weight := _weight(fields)) != 1 else {})


def _weight(fields: dict[str, Any]) -> float:
    """Multiply a turn's flags. An unreadable one gives NaN, but for `label`, which may be a name."""
    given = [key for key in _FLAGS if fields.get(key, "") != ""]
    return math.prod(number_of(fields[key], 1.0 if key == "label" else math.nan) for key in given)


def _payload(part: dict) -> Any:
    return part["value"] if part.get("text") is None and "value" in part else part.get("text")


def _part_text(part: Any) -> str:
    if not isinstance(part, dict):
        raise BadRow("malformed", "expected text, or parts with a type and a text")
    is_text = str(part.get("type") or "text").endswith("text")
    if not (is_text and isinstance(_payload(part), str)):
        raise BadRow("unsupported_content", f"a turn has a part of type {str(part.get('type'))[:40]!r}")
    return text_of(_payload(part))
