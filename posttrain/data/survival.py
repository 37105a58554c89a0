"""Checks that a rendered chat holds the text of each of its turns.

`dialect` finds what a template leaves out whatever a turn says. This finds what it cuts by content.
"""

import json
import re

from posttrain.data.dialect import split_reasoning
from posttrain.data.messages import Message

# </think>, </thought>, </seed:think>, [/THINK], <|end_of_thought|> and the like.
_END_OF_REASONING = re.compile(r"(?:/|end_of_)(?:\w{1,12}:)?(?:think|thought|reason)\w{0,8}\|?[>\]▷]", re.I)


class TurnChecker:
    def __init__(self, template: str) -> None:
        # Words such as SmolLM3's /no_think, which the template obeys and does not print.
        switches = sorted(set(re.findall(r"[\"'](/\w+)[\"']", template)), reverse=True)
        self._switch = re.compile("|".join(switches) or "(?!)")

    def cut(self, text: str, prompt: list[Message], answer: Message | None = None) -> str | None:
        """Name the first turn that `text` lacks part of. Whitespace, escaping and reasoning do not count."""
        turns = [*prompt, answer] if answer else prompt
        if _first_missing(text, [(turn["role"], turn["content"].strip()) for turn in turns]) is None:
            return None
        said = [(turn["role"], _without_reasoning(turn)) for turn in prompt]
        said += [("assistant", split_reasoning(answer)[1])] if answer else []
        pieces = [(role, piece.strip()) for role, content in said for piece in self._switch.split(content)]
        if missing := _first_missing(_squeezed(text), pieces, loosely=True):
            return f"part of the {missing[0]}'s turn that begins {missing[1][:40]!r}"
        return None


def _first_missing(text: str, pieces: list[tuple[str, str]], loosely: bool = False) -> tuple[str, str] | None:
    """Look for the pieces in order, so that a turn that quotes another cannot stand in for it."""
    at = 0
    for role, piece in pieces:
        for form in _forms(piece) if loosely else (piece,):
            if role == "system":  # Templates move it, as to the user's last turn, so it is counted instead.
                quoted = sum(other.count(piece) for speaker, other in pieces if speaker != "tool")
                if not piece or text.count(form) >= quoted:
                    break
            elif (found := text.find(form, at)) >= 0:
                at = found + len(form)
                break
        else:
            return role, piece
    return None


def _forms(piece: str) -> list[str]:
    escaped = (json.dumps(piece, ensure_ascii=as_ascii)[1:-1] for as_ascii in (False, True))
    return list(map(_squeezed, [piece, *escaped]))


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _without_reasoning(turn: Message) -> str:
    return _END_OF_REASONING.split(turn["content"])[-1] if turn["role"] == "assistant" else turn["content"]
