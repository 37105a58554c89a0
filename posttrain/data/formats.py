"""Parses dataset formats (prompt columns, ShareGPT, OpenAI, Alpaca, HH-RLHF) into `ChatExample`s.

Each answer is first completed to a whole chat. A pair's two chats must then differ only in their last turn.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from posttrain.data.messages import BadRow, Message, fields_of, is_hh, parse_hh, parse_messages, text_of
from posttrain.data.rows import column_name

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

_PAIR_FORMATS = (
    "chosen and rejected beside prompt, question, instruction and input, messages or conversations; chosen "
    "and rejected as whole chats or Human:/Assistant: text; input, preferred_output and non_preferred_output"
)
_SFT_FORMATS = (
    "messages or conversations; completion, response, output, answer or chosen beside prompt, question, or "
    "instruction and input"
)

type Fields = dict[str, Any]


class ChatExample(NamedTuple):
    prompt: list[Message]
    answers: tuple[str, ...]  # chosen and rejected, or the one to imitate
    opening: int | None = None  # in a multi-turn chat, the number of turns before its first answer

    def digests(self) -> tuple[int, int]:
        """Return 64-bit hashes of the prompt and of the example, whatever the format or tokenizer."""
        turns = [(message["role"], message["content"]) for message in self.prompt]
        # Many templates trim each turn, so surrounding whitespace must not change a prompt's hash.
        trimmed = [(role, content.strip()) for role, content in turns[: self.opening]]
        return digest(trimmed), digest([turns, self.answers])


def digest(value: Any) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(value).encode()).digest()[:8], signed=True)


def known_columns(columns: dict[str, str]) -> frozenset[str]:
    return COLUMNS | set(map(column_name, columns.values()))


def map_columns(row: Any, columns: dict[str, str], required: bool = False) -> Fields:
    """Return the row's fields, renamed by the user's `columns` mapping."""
    if not isinstance(row, dict):
        raise BadRow("malformed", "the row is not an object with named fields")
    fields = fields_of(row)
    mapped = {name: column_name(own) for name, own in columns.items()}
    for name, own in mapped.items():
        if required and name != "text" and own not in map(column_name, row):
            raise BadRow("missing_field", f"columns.{name} is {own!r}, but its columns are {_listed(fields)}")
    present = {name: own for name, own in mapped.items() if own in map(column_name, row)}
    if not present:
        return fields
    # No column that happens to have a usual name may win over one that the user has named.
    replaced = {*present.values(), *(other for name in present for other in _SYNONYMS.get(name, [name]))}
    kept = {name: value for name, value in fields.items() if name not in replaced}
    return kept | {name: fields[own] for name, own in present.items() if own in fields}


def parse_pair(fields: Fields) -> Iterator[ChatExample]:
    sides = _first(fields, _CHOSEN), _first(fields, _REJECTED)
    if None in sides:
        raise BadRow("missing_field", _unknown_format(fields, _PAIR_FORMATS))
    chosen, rejected = _full_chats(sides, fields)
    if chosen[:-1] != rejected[:-1]:
        raise BadRow("different_prompts", "chosen and rejected differ before their last turn")
    example = _validated(ChatExample(chosen[:-1], (chosen[-1]["content"], rejected[-1]["content"])), fields)
    if example.answers[0] == example.answers[1]:
        raise BadRow("identical_answers", "chosen and rejected are the same")
    yield example


def parse_demonstrations(fields: Fields) -> Iterator[ChatExample]:
    """Yield a row's SFT examples: in a whole chat, each assistant turn whose `weight` is not 0."""
    if (answer := _first(fields, (*_COMPLETION, *_CHOSEN))) is not None:
        [chat] = _full_chats([answer], fields)
        yield _validated(ChatExample(chat[:-1], (chat[-1]["content"],)), fields, _SFT_FORMATS)
        return
    if (whole := _first(fields, _CHAT)) is None:
        raise BadRow("missing_field", _unknown_format(fields, _SFT_FORMATS))
    chat = _with_system(parse_hh(whole) if is_hh(whole) else parse_messages(whole, "user"), fields)
    roles = [message["role"] for message in chat]
    asked = roles.index("user") + 1 if "user" in roles else len(chat)
    answered = [at for at in range(asked, len(chat)) if roles[at] == "assistant"]
    if not answered:
        raise BadRow("empty_answer", "the assistant never answers the user")
    # Counted from the end, as a system turn may have been put before them.
    weights = [turn.get("weight") for turn in whole] if isinstance(whole, list) else []
    unweighted = {at for at, w in enumerate(weights, len(chat) - len(weights)) if w in (0, "0", "0.0")}
    if unweighted.issuperset(answered):
        raise BadRow("empty_answer", "every answer has the weight 0")
    for at in (at for at in answered if at not in unweighted):
        yield _validated(ChatExample(chat[:at], (chat[at]["content"],), answered[0]), fields, _SFT_FORMATS)


def parse_prompt(fields: Fields) -> list[Message]:
    """Return the prompt of a row in any format, without its answers."""
    side = _first(fields, _CHOSEN)
    chat = _with_system(_prompt(fields), fields) if side is None else _full_chats([side], fields)[0]
    while chat and chat[-1]["role"] == "assistant":
        chat.pop()
    return _validated(ChatExample(chat, ()), fields).prompt


def is_text(fields: Fields) -> bool:
    return "text" in fields and _first(fields, (*_CHOSEN, *_CHAT, *_COMPLETION)) is None


def parse_text(fields: Fields) -> str:
    if "text" not in fields:
        raise BadRow("missing_field", _unknown_format(fields, "plain text, or rows with a column text"))
    return text_of(fields["text"])


def _first(fields: Fields, names: tuple[str, ...]) -> Any:
    """Return the first of these fields that is not empty, since a CSV has empty cells for unused columns."""
    found = None
    for name in names:
        if found := fields.get(name, found):
            break
    return found


def _full_chats(sides: Sequence[Any], fields: Fields) -> list[list[Message]]:
    given, prompt, chats = _first(fields, _PROMPT) or "", None, []
    for side in sides:
        if is_hh(side) and (not isinstance(given, str) or _words(given) in _words(side)):
            chat = parse_hh(side)
        elif isinstance(side, str) and isinstance(given, str) and _continues_a_transcript(given, side):
            chat = parse_hh(given if given.rstrip().endswith("Assistant:") else f"{given}\n\nAssistant:")
            answer = text_of(side).strip().removeprefix("Assistant:").strip()
            chat[-1]["content"] = f"{chat[-1]['content']}\n\n{answer}".strip()
        else:
            chat = parse_messages(side, "assistant")
            if "user" not in [message["role"] for message in chat]:
                prompt = prompt or _prompt(fields)
                chat = prompt + chat
            elif given and (not isinstance(given, str) or chat[0]["role"] == "assistant"):
                with suppress(BadRow):  # Beside a whole chat, a column that holds no turns is ignored.
                    chat = _joined(_prompt(fields), chat)
        if not chat or chat[-1]["role"] != "assistant":
            raise BadRow("empty_answer", "a side does not end with a turn of the assistant")
        chats.append(_with_system(chat, fields))
    return chats


def _joined(prompt: list[Message], chat: list[Message]) -> list[Message]:
    """Join a prompt to an answer's chat, which may repeat all, the last or none of the prompt's turns."""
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
    return is_hh(prompt) or answer.lstrip().startswith("Assistant:")


def _prompt(fields: Fields) -> list[Message]:
    if given := _first(fields, _PROMPT):
        chat = parse_hh(given) if is_hh(given) else parse_messages(given, "user")
    elif isinstance(fields.get("input"), list | dict):
        chat = parse_messages(fields["input"], "user")
    else:
        parts = [text_of(fields[name]) for name in _INSTRUCTION if name in fields]
        chat = parse_messages("\n\n".join(part for part in parts if part.strip()), "user")
    return _history(fields.get("history") or []) + chat


def _history(earlier: Any) -> list[Message]:
    """Parse Alpaca's `history`, a list of earlier questions and answers."""
    if not (isinstance(earlier, list) and all(isinstance(x, list) and len(x) == 2 for x in earlier)):
        raise BadRow("malformed", "history must be a list of [question, answer]")
    return [turn for q, a in earlier for turn in parse_messages(q, "user") + parse_messages(a, "assistant")]


def _with_system(chat: list[Message], fields: Fields) -> list[Message]:
    system = _first(fields, _SYSTEM)
    missing = system and chat and chat[0]["role"] != "system"
    return parse_messages(system, "system") + chat if missing else chat


def _validated(example: ChatExample, fields: Fields, formats: str = _PAIR_FORMATS) -> ChatExample:
    if not any(message["role"] == "user" and message["content"].strip() for message in example.prompt):
        raise BadRow("empty_prompt", f"no user turn has any text; {_unknown_format(fields, formats)}")
    if (tools := fields.get("tools")) and re.match(r"\s*\[\s*\{", str(tools)):
        raise BadRow("unsupported_content", "the chat defines tools")
    if example.prompt[-1]["role"] == "assistant":
        raise BadRow("malformed", "the prompt ends with a turn of the assistant")
    if not all(answer.strip() for answer in example.answers):
        raise BadRow("empty_answer", "an answer is blank")
    return example


def _unknown_format(fields: Fields, formats: str) -> str:
    return (
        f"its columns are {_listed(fields)}. The known formats are: {formats}. "
        "Other names can be mapped, as in columns.prompt=NAME"
    )


def _listed(fields: Fields) -> str:
    return ", ".join(fields)[:300] or "none"
