"""Lays examples out in rows of one fixed shape, so that one compiled program serves a whole run.

A row is a prefix tree in depth-first order. Sequences that begin alike share those tokens: the two sides of
a pair share their prompt, and all pairs in the row share the chat template's preamble. One number for each
token describes the tree: `reach`, the end of its subtree. Token q attends to token k when k <= q < reach[k].

Fused attention kernels take only segments. For them nothing is shared, the tree is a list of chains, and
`reach` is a segment id. A sequence's last token is only ever a target, so it takes no place in either layout.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np

from posttrain.data.cache import Example, Examples

SLOTS = 64  # the most examples in one row
_SAMPLED_BATCHES = 16


@dataclass(frozen=True)
class Shape:
    rows: int  # in one pass
    length: int  # tokens in a row
    scored: int  # places in a row that get logits
    shared: bool  # whether sequences share their common beginnings


class Rows(NamedTuple):
    """The model's input for one pass. The first four are [rows, length], the rest [rows, scored]."""

    tokens: np.ndarray
    positions: np.ndarray
    reach: np.ndarray
    prefixes: np.ndarray  # a hash of the sequence up to each token, which is the same in any layout
    sources: np.ndarray  # the place in the row that predicts each scored token
    targets: np.ndarray  # that token
    owners: np.ndarray  # its answer, as slot * answers + side; -1 for padding


class Pass(NamedTuple):
    rows: Rows
    members: np.ndarray  # [rows, SLOTS]: which of the packed examples is in each slot, or -1
    filled: int  # tokens that are not padding

    def scatter(self, values: np.ndarray, into: np.ndarray) -> None:
        """Puts what the pass computed for each slot at the place of that slot's example."""
        into[self.members[self.members >= 0]] = values[self.members >= 0]


def pack(examples: Sequence[Example], shape: Shape) -> Iterator[Pass]:
    for groups in batched(_fit(_measure(examples, shape.shared), shape), shape.rows):
        rows = _empty_rows(shape)
        members = np.full((shape.rows, SLOTS), -1)
        filled = 0
        for number, group in enumerate(groups):
            members[number, : len(group)] = group
            row = Rows(*(array[number] for array in rows))
            filled += _lay_out([examples[member] for member in group], row, shape.shared)
        yield Pass(rows, members, filled)


def longest(examples: Examples, shared: bool) -> int:
    """A row length that holds any one of these examples."""
    answers = examples.answer_lengths
    copies = 1 if shared else answers.shape[1]
    return int((copies * examples.prompt_lengths + (answers - 1).sum(axis=1)).max())


def fits(examples: Examples, shape: Shape) -> bool:
    return longest(examples, shape.shared) <= shape.length and _most_scored(examples) <= shape.scored


def choose_shape(
    sets: Sequence[Examples], batch_size: int, *, rows: int, shared: bool, limit: int, multiple: int
) -> Shape:
    """The shape that takes batches of the largest set through the model at least cost, and fits any example.

    Rows are at most `limit` long unless one example needs more. The batches tried are a fixed sample, so
    every seed gets the same shape.
    """
    shortest = _round_up(max(longest(examples, shared) for examples in sets), multiple)
    most_scored = max(map(_most_scored, sets))
    largest = max(sets, key=len)
    order = np.random.RandomState(0).permutation(len(largest))
    draws = np.resize(order, (_SAMPLED_BATCHES, batch_size))
    batches = [_measure([largest[number] for number in draw.tolist()], shared) for draw in draws]
    density = sum(sum(batch.scored) for batch in batches) / sum(sum(batch.tokens) for batch in batches)

    def shape_of(length: int) -> Shape:
        return Shape(rows, length, _round_up(max(most_scored, int(1.1 * density * length)), 32), shared)

    def cost(shape: Shape) -> float:
        passes = sum(-(-len(_fit(batch, shape)) // rows) for batch in batches)
        # In tokens: a pass reads all weights however short it is, and attention grows with the square.
        return passes * (48 + shape.length + shape.length**2 / 4096)

    lengths = range(shortest, max(shortest, limit) + 1, multiple)
    return min(map(shape_of, lengths), key=cost)


def _most_scored(examples: Examples) -> int:
    return int(examples.answer_lengths.sum(axis=1).max())


class _Sizes(NamedTuple):
    preamble: int  # tokens that all the examples begin with, which a row holds once
    tokens: list[int]  # the most that each example adds to that
    scored: list[int]


def _measure(examples: Sequence[Example], shared: bool) -> _Sizes:
    first = examples[0].prompt
    preamble = min(_common(first, example.prompt) for example in examples) if shared else 0
    tokens = []
    for example in examples:
        inputs = [answer[:-1] for answer in example.answers]
        size = len(inputs) * len(example.prompt) + sum(map(len, inputs))
        if shared:
            size -= sum(len(example.prompt) + _common(inputs[0], other) for other in inputs[1:])
        tokens.append(size - preamble)
    return _Sizes(preamble, tokens, [sum(map(len, example.answers)) for example in examples])


def _fit(sizes: _Sizes, shape: Shape) -> list[list[int]]:
    """First fit, longest first."""
    groups: list[list[int]] = []
    room: list[tuple[int, int]] = []
    for member in sorted(range(len(sizes.tokens)), key=lambda member: -sizes.tokens[member]):
        tokens, scored = sizes.tokens[member], sizes.scored[member]
        fitting = (
            row
            for row, left in enumerate(room)
            if tokens <= left[0] and scored <= left[1] and len(groups[row]) < SLOTS
        )
        row = next(fitting, len(groups))
        if row == len(groups):
            groups.append([])
            room.append((shape.length - sizes.preamble, shape.scored))
        groups[row].append(member)
        room[row] = room[row][0] - tokens, room[row][1] - scored
    return groups


def _empty_rows(shape: Shape) -> Rows:
    places = np.zeros((shape.rows, shape.length), np.int32)
    scored = np.zeros((shape.rows, shape.scored), np.int32)
    # Padding is one more chain, to the end of the row, so that no token has nothing to attend to.
    return Rows(
        places,
        places.copy(),
        places + shape.length,
        places.astype(np.uint32),
        scored,
        scored.copy(),
        scored - 1,
    )


def _lay_out(examples: Sequence[Example], row: Rows, shared: bool) -> int:
    answers = [(example.prompt, answer) for example in examples for answer in example.answers]
    inputs = [np.concatenate([prompt, answer[:-1]]) for prompt, answer in answers]
    filled = scored = 0
    path = np.empty(0, int)  # the places of the previous sequence's tokens
    # In sorted order, a sequence shares the most with the one before it.
    for owner in sorted(range(len(inputs)), key=lambda owner: inputs[owner].tolist()):
        tokens, answer = inputs[owner], answers[owner][1]
        kept = _common(row.tokens[path], tokens) if shared else 0
        new = np.arange(filled, filled + len(tokens) - kept)
        filled += len(new)
        path = np.concatenate([path[:kept], new])
        row.tokens[new] = tokens[kept:]
        row.positions[new] = np.arange(kept, len(tokens))
        row.reach[path] = filled
        row.prefixes[new] = _prefix_hashes(tokens)[kept:]

        places = slice(scored, scored + len(answer))
        scored += len(answer)
        row.sources[places], row.targets[places], row.owners[places] = path[-len(answer) :], answer, owner
    return filled


def _prefix_hashes(tokens: np.ndarray) -> np.ndarray:
    powers = np.cumprod(np.full(len(tokens), 0x9E3779B1, np.uint32), dtype=np.uint32)
    return np.cumsum((tokens.astype(np.uint32) + 1) * powers, dtype=np.uint32)


def _common(left: np.ndarray, right: np.ndarray) -> int:
    length = min(len(left), len(right))
    differences = np.flatnonzero(left[:length] != right[:length])
    return int(differences[0]) if len(differences) else length


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
