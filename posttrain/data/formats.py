"""Parses dataset formats (prompt columns, ShareGPT, OpenAI, Alpaca, HH-RLHF) into `ChatExample`s.

Each answer is first completed to a whole chat. A pair's two chats must then differ only in their last turn.
A change here that gives any row other tokens needs a new version in `versions`.
"""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from posttrain.data import fields as names
from posttrain.data.fields import Fields
from posttrain.data.messages import (
    Message,
    fields_of,
    is_hh,
    number_of,
    parse_hh,
    parse_messages,
    text_of,
)
from posttrain.data.rows import BadRow, with_numbers
from posttrain.data.tools import parse_tools

NOT_FOR_TRAINING = "labelled_false"  # the reason for dropping a row at the user's own wish

_PROMPT_FORMATS = "prompt, question, instruction and input, messages or conversations; or lines of text"
_PAIR_FORMATS = (
    "chosen and rejected beside prompt, question, instruction and input, messages or conversations; chosen "
    "and rejected as whole chats or Human:/Assistant: text; input, preferred_output and "
    "non_preferred_output; completions with scores"
)
_SFT_FORMATS = (
    "messages or conversations; completion, response, output, answer or chosen beside prompt, question, or "
    "instruction and input"
)
_VERDICTS = {
    **dict.fromkeys(("good", "desirable", "correct", "chosen"), 1),
    **dict.fromkeys(("bad", "undesirable", "incorrect", "rejected"), 0),
}
_SCORE = ("overall_score", "score", "rating", "reward")
_SCORES = ("scores", "ratings", "rewards")
_CANDIDATE_TEXT = (*names.COMPLETION, "text", "content")
# Where LLaVA's and LLaMA-Factory's data put a picture. Text about HTML or XML quotes or closes such a tag.
_PLACEHOLDER = re.compile(r"(?<!`)<image>|^\s*<(?:video|audio)>")


class ChatExample(NamedTuple):
    prompt: list[Message]
    answers: tuple[Message, ...]  # chosen and rejected, or the one to imitate, or none for generation
    variables: dict[str, Any]  # for the chat template: `tools`, and the row's `chat_template_kwargs`
    opening: int | None = None  # in a multi-turn chat, the number of turns before its first answer
    weight: float = 1.0  # multiplies the answer's loss

    def digests(self) -> tuple[int, int]:
        """Return 64-bit hashes of the prompt and of the example, whatever the format or tokenizer."""
        turns = [(message["role"], _said(message)) for message in self.prompt]
        whole = [turns, list(map(_said, self.answers)), *filter(None, [self.variables])]
        whole += [self.weight] if self.weight != 1 else []
        # Many templates trim each turn, so surrounding whitespace must not change a prompt's hash.
        return digest([(m["role"], m["content"].strip()) for m in self.prompt[: self.opening]]), digest(whole)


def digest(value: Any) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(value, default=str).encode()).digest()[:8], signed=True)


def parse_pair(fields: Fields) -> list[ChatExample]:
    variables = _variables(fields)
    # Beside a pair, `label` often says which answer won.
    if _row_weight(fields, ("train", "loss", "loss_weight", "weight")) != 1:
        raise BadRow("unsupported_content", "a pair's loss_weight must be 0 or 1 (or set columns.label=)")
    sides = fields.take(names.CHOSEN), fields.take(names.REJECTED)
    if None in sides:
        if not (ranked := _ranked(fields)):
            raise _unknown_format(fields, _PAIR_FORMATS)
        if ranked[0][0] == ranked[-1][0]:
            raise BadRow("equal_scores", "no completion has a higher score than another")
        sides = ranked[0][1], ranked[-1][1]
    chats = _full_chats(sides, fields)
    _check_turn_flags(*chats, fields=fields)
    chosen, rejected = map(_unweighted, chats)
    _check_no_placeholder(chosen, fields)
    if chosen[:-1] != rejected[:-1]:
        raise BadRow("different_prompts", "chosen and rejected differ before their last turn")
    _check_asked(chosen, fields, _PAIR_FORMATS)
    return [ChatExample(chosen[:-1], (chosen[-1], rejected[-1]), variables)]


def parse_demonstrations(fields: Fields) -> list[ChatExample]:
    """Return an SFT example for each answer in a row that is not flagged to be left out."""
    variables = _variables(fields)
    row_weight = _row_weight(fields, names.LABEL)
    chat, start = _demonstration(fields)
    roles = [message["role"] for message in chat]
    asked = roles.index("user") + 1 if "user" in roles else len(chat)
    answered = [at for at in range(max(asked, start), len(chat)) if roles[at] == "assistant"]
    if not answered:
        raise BadRow("empty_answer", "the assistant never answers the user")
    _check_asked(chat[: answered[0]], fields, _SFT_FORMATS)
    weights = {at: row_weight * chat[at].get("weight", 1) for at in answered}
    if not all(0 <= weight < math.inf for weight in weights.values()):
        raise BadRow("malformed", "a weight is not true, false or a number of 0 or more")
    if not any(weights.values()):
        raise BadRow(NOT_FOR_TRAINING, "every answer is flagged to be left out")
    _check_no_placeholder(chat, fields)
    if answered[-1] < len(chat) - 1:
        fields.left_out.append("turns after a chat's last answer")
    chat = _unweighted(chat)
    trained = filter(weights.get, answered)
    return [ChatExample(chat[:at], (chat[at],), variables, answered[0], weights[at]) for at in trained]


def parse_prompt(fields: Fields) -> ChatExample:
    """Return the prompt of a row in any format, without its answers."""
    variables, side = _variables(fields), fields.take(names.CHOSEN)
    chat = _with_system(_prompt(fields), fields) if side is None else _full_chats([side], fields)[0]
    while chat and chat[-1]["role"] == "assistant":
        chat.pop()
    _check_asked(chat, fields, _PROMPT_FORMATS)
    return ChatExample(_unweighted(chat), (), variables)


def is_text(fields: Fields) -> bool:
    return "text" in fields and fields.find((*names.CHOSEN, *names.CHAT, *names.COMPLETION)) is None


def parse_text(fields: Fields) -> str:
    if "text" not in fields:
        raise _unknown_format(fields, "plain text, or rows with a column text")
    return text_of(fields["text"])


def _demonstration(fields: Fields) -> tuple[list[Message], int]:
    """Return the chat to imitate, and the index of the first turn that may be trained."""
    column = fields.find((*names.COMPLETION, *names.CHOSEN))
    answer = fields[column] if column else next((text for _, text in _ranked(fields)), None)
    if answer is not None:
        [chat] = _full_chats([answer], fields)
        own = parse_messages(answer, "assistant")
        turns = 1 if any(turn["role"] == "user" for turn in own) else len(own)
        # Beside a chat that has its answer already, such a column holds the ground truth or the like.
        is_answered = len(chat) > turns and chat[-turns - 1]["role"] == "assistant"
        if not (is_answered and fields.find(names.PROMPT) in names.CHAT):
            fields.used.update(filter(None, [column]))
            return [*chat[:-1], _with_reasoning(chat[-1], fields)], len(chat) - turns
    if (whole := fields.take(names.CHAT)) is None:
        raise _unknown_format(fields, _SFT_FORMATS)
    return _with_system(parse_hh(whole) if is_hh(whole) else parse_messages(whole, "user"), fields), 0


def _with_reasoning(answer: Message, fields: Fields) -> Message:
    for name in fields.filled(names.REASONING):
        if isinstance(fields[name], str) and number_of(fields[name]) is None:  # or it is a mere flag
            if _quotes(answer["content"], fields[name]) or "reasoning_content" in answer:
                continue
            return answer | {"reasoning_content": text_of(fields.take((name,)))}
    return answer


def _row_weight(fields: Fields, flags: tuple[str, ...]) -> float:
    """Return a row's `loss_weight`, and refuse the row if a flag is false."""
    for name in fields.filled(flags):
        label = _VERDICTS.get(str(fields[name]).strip().lower(), number_of(fields[name]))
        if name == "label" and label == -1:
            raise BadRow(
                "malformed", "its label is -1. To leave the row out, make that 0, or else set columns.label="
            )
        if label in (0, 1):
            fields.used.add(name)
            if not label:
                raise BadRow(NOT_FOR_TRAINING, f"its {name} is {fields[name]}")
    return number_of(fields.take(("loss_weight",)), math.nan) if fields.filled(("loss_weight",)) else 1.0


def _check_turn_flags(*chats: list[Message], fields: Fields) -> None:
    """Honour the flags on a pair's turns, or account for them. Its history is never trained in any case."""
    chosen, rejected = (chat[-1].get("weight", 1) for chat in chats)
    if chosen == 0:
        raise BadRow(NOT_FOR_TRAINING, "its chosen answer is flagged to be left out")
    if chosen != 1 or rejected not in (0, 1):
        raise BadRow("unsupported_content", "the weight of a pair's answer must be 0 or 1")
    if rejected == 0:  # This says no more than that it is the worse one.
        fields.left_out.append("the flag on a rejected answer")
    if any(turn.get("weight") for chat in chats for turn in chat[:-1]):
        fields.left_out.append("the weights of a pair's earlier turns")


def _check_no_placeholder(chat: list[Message], fields: Fields) -> None:
    for text in (turn["content"] for turn in chat if turn["role"] == "user" and "<" in turn["content"]):
        found = None if fields.ignores_media else _PLACEHOLDER.search(text)
        if found and (tag := found[0].strip()).replace("<", "</") not in text:
            raise BadRow(
                "unsupported_content",
                f"a turn has the placeholder {tag}, but pictures, video and sound are not supported (to "
                "train on it as text, set columns.images=)",
            )


def _ranked(fields: Fields) -> list[tuple[float, Any]]:
    """Return the row's scored completions, best first. Those with no score or no text are left out."""
    column, scores = fields.find(names.CANDIDATES), fields.find(_SCORES)
    if not isinstance(candidates := fields.structure(column), list):
        return []
    if isinstance(listed := fields.structure(scores), list):
        if len(listed) != len(candidates):
            raise BadRow("malformed", f"it has {len(candidates)} {column} and {len(listed)} {scores}")
        scored = list(zip(listed, candidates, strict=True))
        fields.used.add(str(scores))
    else:
        objects = [Fields(fields_of(each)) for each in candidates if isinstance(each, dict)]
        scored = [(each.take(_SCORE), each.take(_CANDIDATE_TEXT)) for each in objects]
    ranked = [(n, text) for score, text in scored if text and math.isfinite(n := number_of(score, math.nan))]
    fields.used.update([str(column)] if ranked else [])
    return sorted(ranked, key=lambda candidate: -candidate[0])


def _variables(fields: Fields) -> dict[str, Any]:
    """Return what a row gives the chat template besides its messages."""
    if media := fields.filled(names.MEDIA):
        raise BadRow(
            "unsupported_content",
            f"it has the column {media[0]}, but pictures, video and sound are not supported (to train on the "
            "text alone, set columns.images=)",
        )
    variables = {}
    for name in fields.filled(("chat_template_kwargs",)):
        if not isinstance(given := fields.structure(name), dict):
            raise BadRow("malformed", f"{name} must be an object")
        variables = {key: with_numbers(value) for key, value in given.items() if value is not None}
        fields.used.add(name)
    column = fields.find(names.TOOLS)
    if tools := parse_tools(fields.structure(column)):
        fields.used.add(str(column))
    elif isinstance(holder := fields.get(fields.find((*names.PROMPT, "input")) or ""), dict):
        tools = parse_tools(holder.get("tools"))  # OpenAI's preference format
    elif column and re.match(r"\s*\[\s*\{", str(fields[column])):
        raise BadRow("malformed", f"{column} is not valid JSON")
    return variables | ({"tools": tools} if tools else {})


def _full_chats(sides: Sequence[Any], fields: Fields) -> list[list[Message]]:
    given, prompt, chats = fields.take(names.PROMPT) or "", None, []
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


def _quotes(whole: str, part: str) -> bool:
    """Whether a text holds another. A short one must stand alone, or "42" would hold "4"."""
    gap = " " if len(part) < 20 else ""
    return f"{gap}{_words(part)}{gap}" in f" {_words(whole)} "


def _continues_a_transcript(prompt: str, answer: str) -> bool:
    if not re.match(r"\s*Human:", prompt):
        return False
    return is_hh(prompt) or answer.lstrip().startswith("Assistant:")


def _prompt(fields: Fields) -> list[Message]:
    given = fields.take(names.PROMPT)
    if not given and isinstance(fields.get("input"), list | dict):
        given = fields.take(("input",))
    if is_hh(given):
        chat = parse_hh(given)
    elif given and not isinstance(given, str):
        chat = parse_messages(given, "user")
    else:
        chat = parse_messages(_question(text_of(given or ""), fields), "user")
    return _history(fields.take(("history",)) or []) + chat


def _question(given: str, fields: Fields) -> str:
    """Join a prompt to the instruction, input and context beside it, unless it holds them already."""

    def part(name: str) -> str:
        if name not in fields:
            return ""
        value = fields[name]
        if isinstance(value, list) and all(isinstance(passage, str) for passage in value):
            value = "\n\n".join(value)
        elif given and isinstance(value, list | dict):
            return ""  # and so it is reported as unused
        fields.used.add(name)
        return "" if given and _quotes(given, text_of(value)) else text_of(value)

    parts = part("instruction"), given, part("input"), part("context")
    return "\n\n".join(filter(str.strip, parts))


def _history(earlier: Any) -> list[Message]:
    """Parse Alpaca's `history`, a list of earlier questions and answers."""
    if not (isinstance(earlier, list) and all(isinstance(x, list) and len(x) == 2 for x in earlier)):
        raise BadRow("malformed", "history must be a list of [question, answer]")
    return [turn for q, a in earlier for turn in parse_messages(q, "user") + parse_messages(a, "assistant")]


def _with_system(chat: list[Message], fields: Fields) -> list[Message]:
    if not (chat and chat[0]["role"] != "system" and (system := fields.take(names.SYSTEM))):
        return chat
    return parse_messages(system, "system") + chat


def _unweighted(chat: list[Message]) -> list[Message]:
    return [{k: v for k, v in turn.items() if k != "weight"} if "weight" in turn else turn for turn in chat]


def _said(message: Message) -> str | Message:
    return message["content"] if len(message) == 2 else message


def _check_asked(chat: list[Message], fields: Fields, formats: str) -> None:
    if not any(message["role"] == "user" and message["content"].strip() for message in chat):
        raise BadRow("empty_prompt", f"no user turn has any text; {_unknown_format(fields, formats)}")


def _unknown_format(fields: Fields, formats: str) -> BadRow:
    return BadRow(
        "missing_field",
        f"its columns are {fields.listed()}. The known formats are: {formats}. "
        "Other names can be mapped, as in columns.prompt=NAME",
    )
