"""What one chat template understands: how it takes reasoning and tool calls, and what it leaves out.

Templates do not declare any of this, so it is found by rendering chats of markers.
"""

import base64
import hashlib
import json
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from posttrain.data.messages import AS_GIVEN, Message
from posttrain.data.rows import BadRow

type Render = Callable[..., str]  # takes a chat, and the template's variables as keywords

THINK, END_THINK = "<think>", "</think>"
_ID_LENGTH = 9  # Mistral's templates refuse any other.
_ASKED: Message = {"role": "user", "content": "Hello"}


class CallStyle(NamedTuple):
    fixed_ids: bool = False
    as_text: bool = False  # The arguments are JSON, and an empty content is None.


class Dialect:
    def __init__(self, render: Render) -> None:
        self._render = render
        self._lost = lru_cache(maxsize=1024)(self._lost_from_shape)

    def adapted(self, chat: list[Message]) -> list[Message]:
        """Rewrite reasoning and tool calls as this template takes them."""
        if all(len(message) == 2 and message["role"] != "tool" for message in chat):
            return chat
        return _in_style(list(map(self._with_reasoning, chat)), self._call_style)

    def lost(self, chat: list[Message], has_tools: bool, generating: bool = False) -> str | None:
        """Name the first piece of a chat that the template does not print.

        Reasoning does not count: templates drop it from earlier turns on purpose, and at inference too.
        """
        shape = tuple(
            (
                m["role"],
                bool(m["content"]),
                len(m.get("tool_calls", ())),
                tuple(k for k in AS_GIVEN if k in m),
            )
            for m in chat
        )
        return self._lost(shape, has_tools, generating)

    def _lost_from_shape(self, shape: tuple, has_tools: bool, generating: bool) -> str | None:
        pieces: dict[str, str] = {}

        def marker(piece: str) -> str:
            pieces[text := f"STEPWELL{len(pieces)}PIECE"] = piece
            return text

        chat = []
        for role, has_text, calls, keys in shape:
            piece = {"system": "the system prompt", "tool": "a tool's result"}.get(
                role, f"a turn of the {role}"
            )
            piece = "the text beside a tool call" if calls else piece
            message: Message = {"role": role, "content": marker(piece) if has_text else ""}
            message |= {key: marker(f"a turn's {key}") for key in keys}
            if calls:
                message["tool_calls"] = [
                    _call(marker("a tool call"), marker("a tool call")) for _ in range(calls)
                ]
            chat.append(message)
        variables = {"tools": [_tool(marker("the tool definitions"))]} if has_tools else {}
        text = self._render(self.adapted(chat), add_generation_prompt=generating, **variables)
        return next((piece for mark, piece in pieces.items() if mark not in text), None)

    def _with_reasoning(self, message: Message) -> Message:
        if "reasoning_content" not in message:
            return message
        rest = {key: value for key, value in message.items() if key != "reasoning_content"}
        if self._reasoning_key:
            return rest | {self._reasoning_key: message["reasoning_content"]}
        return rest | {"content": "".join(split_reasoning(message))}

    @cached_property
    def _reasoning_key(self) -> str | None:
        for key in ("reasoning_content", "thinking", "reasoning"):
            if self._prints(
                "STEPWELL0THOUGHT", [_ASKED, {"role": "assistant", "content": "Hi", key: "STEPWELL0THOUGHT"}]
            ):
                return key
        return None

    @cached_property
    def _call_style(self) -> CallStyle:
        chat = [_ASKED, {"role": "assistant", "content": "", "tool_calls": [_call("f", "STEPWELL0VALUE")]}]
        styles = CallStyle(), CallStyle(fixed_ids=True), CallStyle(as_text=True)
        return next(
            (each for each in styles if self._prints("STEPWELL0VALUE", _in_style(chat, each))), styles[0]
        )

    def _prints(self, text: str, chat: list[Message]) -> bool:
        with suppress(BadRow):
            return text in self._render(chat)
        return False


def has_reasoning(answer: Message) -> bool:
    return "reasoning_content" in answer or END_THINK in answer["content"]


def split_reasoning(answer: Message) -> tuple[str, str]:
    """Return an answer's reasoning, written out with its tags, and the text that follows it."""
    content = answer["content"]
    rest = content.rpartition(END_THINK)[2].lstrip() if END_THINK in content else content
    thought = content.removesuffix(rest)
    if "reasoning_content" in answer:
        thought = f"{THINK}\n{answer['reasoning_content'].strip()}\n{END_THINK}\n\n{thought}"
    return thought, rest


def _in_style(chat: list[Message], style: CallStyle) -> list[Message]:
    """Give calls and results the form of `style`. A result without an id answers the oldest open call."""
    if style == CallStyle():
        return chat
    styled, unanswered = [], deque[str]()
    for turn, message in enumerate(map(dict, chat)):
        calls = [dict(call) for call in message.get("tool_calls", ())]
        for number, call in enumerate(calls):
            if style.fixed_ids:
                call["id"] = _fixed_id(call.get("id") or f"{turn}.{number} {call['function']}")
            if style.as_text and not isinstance(arguments := call["function"]["arguments"], str):
                call["function"] = call["function"] | {"arguments": json.dumps(arguments, ensure_ascii=False)}
        if calls:
            unanswered = deque(call.get("id", "") for call in calls)
            message |= {"tool_calls": calls, "content": message["content"] or (None if style.as_text else "")}
        elif message["role"] == "tool" and style.fixed_ids:
            oldest = unanswered.popleft() if unanswered else ""
            message["tool_call_id"] = _fixed_id(message.get("tool_call_id") or oldest)
        styled.append(message)
    return styled


def _fixed_id(given: str) -> str:
    if len(given) == _ID_LENGTH and given.isalnum():
        return given
    return base64.b32encode(hashlib.sha256(given.encode()).digest()).decode()[:_ID_LENGTH]


def _call(name: str, value: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": {"value": value}}}


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, "required": []}
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}
