"""Matches the tokens that a server echoes to the text that it was sent.

A reply's `text_offset` cannot do it: vLLM only adds up the lengths of the tokens' strings, which a BOS token
or a split character shifts.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

_PARTIAL = "\N{REPLACEMENT CHARACTER}"  # what part of a character decodes to


class Span(NamedTuple):
    """The characters `text[start:end]`: one token, or the few that split a character between them."""

    start: int
    end: int
    logprob: float  # NaN for a text's first token, unless the server has put a BOS before it


def align(text: str, tokens: Sequence[str], logprobs: Sequence[float | None]) -> list[Span] | None:
    """Return spans that cover the text with no gap, or None if the tokens do not spell it."""
    pieces = [_PARTIAL if token.startswith("bytes:\\x") else token for token in tokens]
    spans, start, first = [], 0, 0
    for last, piece in enumerate(pieces):
        following = pieces[last + 1] if last + 1 < len(pieces) else None
        if following is not None and (not piece or (_PARTIAL in piece and not _is_whole(following))):
            continue
        group = "".join(pieces[first : last + 1])
        ahead = "" if _is_whole(group) else r"\Z" if following is None else f"(?={_pattern(following)})"
        if text.startswith(group, start) and not ahead:
            end = start + len(group)
        elif match := re.compile(_pattern(group) + ahead).match(text, start):
            end = match.end()
        else:
            return None
        total = sum(math.nan if each is None else each for each in logprobs[first : last + 1])
        spans.append(Span(start, end, total))
        start, first = end, last + 1
    return spans if start == len(text) else None


def _is_whole(piece: str) -> bool:
    return bool(piece) and _PARTIAL not in piece


def _pattern(piece: str) -> str:
    """Match a token's text. SentencePiece loses a leading space when it decodes one token."""
    return " *?" + r"[^\0-\x7f]+?".join(map(re.escape, re.split(f"{_PARTIAL}+", piece)))
