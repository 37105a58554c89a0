"""Shapes: the ways in which a row can spell a preference pair or a demonstration, all reduced to `Exchange`.

Each side is first completed to a whole chat. A pair's two chats must then differ in their last turn alone.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from posttrain.data.rows import column_name
from posttrain.data.turns import Message, Unusable, fields_of, is_transcript, messages, text_of, transcript

# The names that a column goes by, in order of preference.
_CHAT = ("messages", "conversations", "conversation")
_PROMPT = ("prompt", *_CHAT, "question")
_INSTRUCTION = ("instruction", "input", "context")
_CHOSEN = ("chosen", "preferred_output")
_REJECTED = ("rejected", "non_preferred_output")
_COMPLETION = ("completion", "response", "output", "answer")
_SYSTEM = ("system", "system_prompt")
_SYNONYMS = {
    "prompt": (*_PROMPT, *_INSTRUCTION),
    "messages": (*_PROMPT, *_COMPLETION),
    "chosen": (*_CHOSEN, *_COMPLETION),
    "rejected": _REJECTED,
    "completion": _COMPLETION,
    "system": _SYSTEM,
}
COLUMNS = frozenset([*_PROMPT, *_INSTRUCTION, *_CHOSEN, *_REJECTED, *_COMPLETION, *_SYSTEM, "text"])

_PAIR_SHAPES = (
    "chosen and rejected beside prompt, question, instruction and input, messages or conversations; chosen "
    "and rejected as whole chats or Human:/Assistant: text; input, preferred_output and non_preferred_output"
)
_DEMONSTRATION_SHAPES = (
    "messages or conversations; completion, response, output, answer or chosen beside prompt, question, or "
    "instruction and input"
)

type Fields = dict[str, Any]


class Exchange(NamedTuple):
    prompt: list[Message]
    answers: tuple[str, ...]  # chosen and rejected, or the one to imitate
    opening: int | None = None  # in a chat that gives several exchanges, the turns before its first answer

    def digests(self) -> tuple[int, int]:
        """64 bits for the prompt, and 64 for the whole. Both are free of shape and tokenizer."""
        turns = [(message["role"], message["content"]) for message in self.prompt]
        # Many templates trim each turn, so the space around it must not make a prompt another.
        trimmed = [(role, content.strip()) for role, content in turns[: self.opening]]
        return digest(trimmed), digest([turns, self.answers])


def digest(value: Any) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(value).encode()).digest()[:8], signed=True)


def named(row: Any, columns: dict[str, str], required: bool = False) -> Fields:
    """The row's fields, with the file's own columns under the names that `columns` gives them."""
    if not isinstance(row, dict):
        raise Unusable("malformed", "the row is not an object with named fields")
    fields = fields_of(row)
    mapped = {name: column_name(own) for name, own in columns.items()}
    for name, own in mapped.items():
        if required and name != "text" and own not in map(column_name, row):
            raise Unusable(
                "missing_field", f"columns.{name} is {own!r}, but its columns are {_listed(fields)}"
            )
    present = {name: own for name, own in mapped.items() if own in map(column_name, row)}
    if not present:
        return fields
    # No column that happens to have a usual name may win over one that the user has named.
    replaced = {*present.values(), *(other for name in present for other in _SYNONYMS.get(name, [name]))}
    kept = {name: value for name, value in fields.items() if name not in replaced}
    return kept | {name: fields[own] for name, own in present.items() if own in fields}


def pair(fields: Fields) -> Iterator[Exchange]:
    sides = _first(fields, _CHOSEN), _first(fields, _REJECTED)
    if None in sides:
        raise Unusable("missing_field", _unknown_shape(fields, _PAIR_SHAPES))
    chosen, rejected = _whole_chats(sides, fields)
    if chosen[:-1] != rejected[:-1]:
        raise Unusable("different_prompts", "chosen and rejected differ before their last turn")
    exchange = _checked(Exchange(chosen[:-1], (chosen[-1]["content"], rejected[-1]["content"])), fields)
    if exchange.answers[0] == exchange.answers[1]:
        raise Unusable("identical_answers", "chosen and rejected are the same")
    yield exchange


def demonstrations(fields: Fields) -> Iterator[Exchange]:
    """A whole chat gives one for each turn of the assistant, unless that has OpenAI's `weight` of 0."""
    if (answer := _first(fields, (*_COMPLETION, *_CHOSEN))) is not None:
        [chat] = _whole_chats([answer], fields)
        yield _checked(Exchange(chat[:-1], (chat[-1]["content"],)), fields, _DEMONSTRATION_SHAPES)
        return
    if (whole := _first(fields, _CHAT)) is None:
        raise Unusable("missing_field", _unknown_shape(fields, _DEMONSTRATION_SHAPES))
    chat = _with_system(transcript(whole) if is_transcript(whole) else messages(whole, "user"), fields)
    roles = [message["role"] for message in chat]
    asked = roles.index("user") + 1 if "user" in roles else len(chat)
    answered = [at for at in range(asked, len(chat)) if roles[at] == "assistant"]
    if not answered:
        raise Unusable("empty_answer", "the assistant never answers the user")
    # Counted from the end, as a system turn may have been put before them.
    weights = [turn.get("weight") for turn in whole] if isinstance(whole, list) else []
    unweighted = {
        len(chat) - len(weights) + at for at, weight in enumerate(weights) if weight in (0, "0", "0.0")
    }
    if unweighted.issuperset(answered):
        raise Unusable("empty_answer", "every answer has the weight 0")
    for at in (at for at in answered if at not in unweighted):
        yield _checked(
            Exchange(chat[:at], (chat[at]["content"],), answered[0]), fields, _DEMONSTRATION_SHAPES
        )


def question(fields: Fields) -> list[Message]:
    """The prompt of a row of any shape, without its answers."""
    side = _first(fields, _CHOSEN)
    chat = _with_system(_prompt(fields), fields) if side is None else _whole_chats([side], fields)[0]
    while chat and chat[-1]["role"] == "assistant":
        chat.pop()
    return _checked(Exchange(chat, ()), fields).prompt


def is_text(fields: Fields) -> bool:
    return "text" in fields and _first(fields, (*_CHOSEN, *_CHAT, *_COMPLETION)) is None


def document(fields: Fields) -> str:
    if "text" not in fields:
        raise Unusable("missing_field", _unknown_shape(fields, "plain text, or rows with a column text"))
    return text_of(fields["text"])


def _first(fields: Fields, names: tuple[str, ...]) -> Any:
    """In a table, a column that the row does not use is an empty cell."""
    found = None
    for name in names:
        if found := fields.get(name, found):
            break
    return found


def _whole_chats(sides: Sequence[Any], fields: Fields) -> list[list[Message]]:
    given, prompt, chats = _first(fields, _PROMPT) or "", None, []
    for side in sides:
        if is_transcript(side) and (not isinstance(given, str) or _words(given) in _words(side)):
            chat = transcript(side)
        elif isinstance(side, str) and isinstance(given, str) and _continues_a_transcript(given, side):
            chat = transcript(given if given.rstrip().endswith("Assistant:") else f"{given}\n\nAssistant:")
            answer = text_of(side).strip().removeprefix("Assistant:").strip()
            chat[-1]["content"] = f"{chat[-1]['content']}\n\n{answer}".strip()
        else:
            chat = messages(side, "assistant")
            if "user" not in [message["role"] for message in chat]:
                prompt = prompt or _prompt(fields)
                chat = prompt + chat
            elif given and (not isinstance(given, str) or chat[0]["role"] == "assistant"):
                with suppress(Unusable):  # Beside a whole chat, a column that holds no turns is no prompt.
                    chat = _joined(_prompt(fields), chat)
        if not chat or chat[-1]["role"] != "assistant":
            raise Unusable("empty_answer", "a side does not end with a turn of the assistant")
        chats.append(_with_system(chat, fields))
    return chats


def _joined(prompt: list[Message], chat: list[Message]) -> list[Message]:
    """A side with turns of the user may be the whole chat, lack the prompt's first turns, or follow it."""
    if not prompt or prompt[-1]["role"] == "assistant":
        return chat
    ours, theirs = ([(turn["role"], _words(turn["content"])) for turn in turns] for turns in (prompt, chat))
    if ours[-1] in theirs:
        overlaps = (n for n in range(min(len(ours), len(theirs)), 0, -1) if ours[-n:] == theirs[:n])
        return prompt[: -next(overlaps, len(prompt))] + chat
    follows = (prompt[-1]["role"], chat[0]["role"]) in [("system", "user"), ("user", "assistant")]
    return prompt + chat if follows else chat


def _words(text: str) -> str:
    return " ".join(text.split())


def _continues_a_transcript(prompt: str, answer: str) -> bool:
    if not re.match(r"\s*Human:", prompt):
        return False
    return is_transcript(prompt) or answer.lstrip().startswith("Assistant:")


def _prompt(fields: Fields) -> list[Message]:
    if given := _first(fields, _PROMPT):
        chat = transcript(given) if is_transcript(given) else messages(given, "user")
    elif isinstance(fields.get("input"), list | dict):
        chat = messages(fields["input"], "user")
    else:
        parts = [text_of(fields[name]) for name in _INSTRUCTION if name in fields]
        chat = messages("\n\n".join(part for part in parts if part.strip()), "user")
    return _history(fields.get("history") or []) + chat


def _history(earlier: Any) -> list[Message]:
    """Alpaca's earlier turns, as pairs of question and answer."""
    if not isinstance(earlier, list) or not all(
        isinstance(each, list) and len(each) == 2 for each in earlier
    ):
        raise Unusable("malformed", "history must be a list of [question, answer]")
    return [turn for asked, said in earlier for turn in messages(asked, "user") + messages(said, "assistant")]


def _with_system(chat: list[Message], fields: Fields) -> list[Message]:
    system = _first(fields, _SYSTEM)
    return messages(system, "system") + chat if system and chat and chat[0]["role"] != "system" else chat


def _checked(exchange: Exchange, fields: Fields, shapes: str = _PAIR_SHAPES) -> Exchange:
    if not any(message["role"] == "user" and message["content"].strip() for message in exchange.prompt):
        raise Unusable("empty_prompt", f"no user turn has any text; {_unknown_shape(fields, shapes)}")
    if (tools := fields.get("tools")) and re.match(r"\s*\[\s*\{", str(tools)):
        raise Unusable("unsupported_content", "the chat defines tools")
    if exchange.prompt[-1]["role"] == "assistant":
        raise Unusable("malformed", "the prompt ends with a turn of the assistant")
    if not all(answer.strip() for answer in exchange.answers):
        raise Unusable("empty_answer", "an answer is blank")
    return exchange


def _unknown_shape(fields: Fields, shapes: str) -> str:
    return (
        f"its columns are {_listed(fields)}. The shapes known are: {shapes}. "
        "Other names can be mapped, as in columns.prompt=NAME"
    )


def _listed(fields: Fields) -> str:
    return ", ".join(fields)[:300] or "none"
