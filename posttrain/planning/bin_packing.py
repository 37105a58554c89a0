"""Bin packing: assigns examples to rows and chooses row lengths, from sizes alone. `packing` fills the rows.

Each row shape costs a compilation, and padding costs as much as tokens. So a run uses a few shapes, chosen
from its data, and each batch is packed into the cheapest mix of them.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from posttrain.data.token_cache import Example, TokenDataset

SLOTS = 64  # the most examples in one row
MAX_SHAPES = 3
_SAMPLE_EXAMPLES = 192
_SAMPLE_ROWS = 4
_LENGTHS_TRIED = 16
_SEARCH_MOVES = 128


@dataclass(frozen=True)
class Shape:
    """The shape of a micro-batch. Its field names are stored in profile.json."""

    rows: int  # one for each device
    length: int  # tokens in a row
    scored: int  # tokens in a row that get logits
    shared: bool  # whether sequences share common prefixes
    toll: int = 32  # a micro-batch's fixed cost, in tokens: it has to read all the weights

    @property
    def cost(self) -> float:
        """The cost in tokens. Attention grows with the square of the length."""
        return self.toll + self.length + self.length**2 / 8192 + self.scored / 8


class ShapeLimits(NamedTuple):
    """The shapes that the hardware and the attention kernel allow."""

    rows: int
    shared: bool
    max_length: int  # Rows are at most this long, unless an example needs more.
    multiple: int = 16
    toll: int = Shape.toll


class ExampleSizes(NamedTuple):
    preamble: int  # tokens that all the examples begin with, which a row holds once
    tokens: list[int]  # the most that each example adds to that
    scored: list[int]


class Assignment(NamedTuple):
    """One micro-batch: its shape, and the examples in each row that is in use."""

    shape: Shape
    rows: list[list[int]]


def measure(examples: Sequence[Example], shared: bool) -> ExampleSizes:
    first = examples[0].prompt
    preamble = min(common_prefix(first, example.prompt) for example in examples) if shared else 0
    tokens = []
    for example in examples:
        inputs = [answer[:-1] for answer in example.answers]
        size = len(inputs) * len(example.prompt) + sum(map(len, inputs))
        if shared:
            size -= sum(len(example.prompt) + common_prefix(inputs[0], other) for other in inputs[1:])
        tokens.append(size - preamble)
    return ExampleSizes(preamble, tokens, [example.scored for example in examples])


def common_prefix(left: np.ndarray, right: np.ndarray) -> int:
    """Return the length of two sequences' common prefix."""
    length = min(len(left), len(right))
    differences = np.flatnonzero(left[:length] != right[:length])
    return int(differences[0]) if len(differences) else length


def row_length(examples: TokenDataset, shared: bool) -> int:
    """Return a row length that holds any one of these examples."""
    answers = examples.answer_lengths
    copies = 1 if shared else answers.shape[1]
    return int((copies * examples.prompt_lengths + (answers - 1).sum(axis=1)).max())


def fits(examples: TokenDataset, shape: Shape) -> bool:
    return row_length(examples, shape.shared) <= shape.length and _max_scored(examples) <= shape.scored


def assign_rows(sizes: ExampleSizes, shapes: Sequence[Shape]) -> list[Assignment]:
    """Pack greedily: each micro-batch starts with the longest example left, in the cheapest shape."""
    left = sorted(range(len(sizes.tokens)), key=lambda index: -sizes.tokens[index])
    cost_of_rest = _cost_of_rest(shapes, sizes.preamble)
    micro_batches, to_place = [], sum(sizes.tokens)
    while left:
        options = []
        for shape in shapes:
            rows: list[list[int]] = []
            rest = left.copy()
            while rest and len(rows) < shape.rows and (row := _fullest_row(rest, sizes, shape)):
                rows.append([rest.pop(at) for at in reversed(row)])
            if rows:
                tokens = to_place - sum(sizes.tokens[index] for row in rows for index in row)
                cost = shape.cost + cost_of_rest(max(tokens, len(rest)))
                options.append((cost, Assignment(shape, rows), rest, tokens))
        _, best, left, to_place = min(options, key=lambda option: option[0])
        micro_batches.append(best)
    return micro_batches


@lru_cache(maxsize=64)  # The members of a sweep pass the same arguments.
def choose_shapes(
    sets: tuple[TokenDataset, ...], batch_size: int, limits: ShapeLimits, min_saving: float = math.inf
) -> tuple[Shape, ...]:
    """Choose the shapes in which batches of the largest set cost least.

    The first holds any example. Each further one must save `min_saving` tokens per batch. The batches tried
    are a fixed sample, so every seed gets the same shapes.
    """
    largest, rows = max(sets, key=len), min(limits.rows, _SAMPLE_ROWS)
    size = min(-(-batch_size * rows // limits.rows), _SAMPLE_EXAMPLES)
    draws = np.resize(np.random.RandomState(0).permutation(len(largest)), (_SAMPLE_EXAMPLES // size, size))
    batches = [measure([largest[number] for number in draw.tolist()], limits.shared) for draw in draws]
    scored = [sum(batch.scored) for batch in batches]
    density = sum(scored) / max(1, sum(sum(batch.tokens) for batch in batches))
    preamble = min(batch.preamble for batch in batches)
    needed = _round_up(max(row_length(examples, limits.shared) for examples in sets), limits.multiple)

    def candidates(shortest: int, least_scored: int = 1) -> list[Shape]:
        spread = np.geomspace(shortest, max(shortest, needed, limits.max_length), _LENGTHS_TRIED)
        lengths = {round(length) // limits.multiple * limits.multiple for length in spread}
        wanted = [(n, int(margin * density * (n - preamble))) for n in lengths for margin in (1.1, 1.5)]
        sizes = {(n, _round_up(max(least_scored, min(max(scored), count)), 16)) for n, count in wanted}
        return [Shape(rows, *size, limits.shared, limits.toll) for size in sorted(sizes)]

    def cost(shapes: Sequence[Shape]) -> float:
        total = sum(each.shape.cost for batch in batches for each in assign_rows(batch, shapes))
        return total * rows * batch_size / draws.size

    shapes = min(([shape] for shape in candidates(needed, max(map(_max_scored, sets)))), key=cost)
    others = candidates(min(needed, _round_up(preamble + 32, limits.multiple)))
    while len(shapes) < MAX_SHAPES and min_saving < (now := cost(shapes)):
        wider = min(([*shapes, shape] for shape in others), key=cost)
        if now - cost(wider) < max(min_saving, now / 100):
            break
        shapes = wider
    return tuple(replace(shape, rows=limits.rows) for shape in shapes)


def _fullest_row(left: list[int], sizes: ExampleSizes, shape: Shape) -> list[int]:
    """Search for the fullest row with `left[0]` in it. `left` is longest first; returns indices into it."""
    room = shape.length - sizes.preamble - sizes.tokens[left[0]]
    scored_room = shape.scored - sizes.scored[left[0]]
    if room < 0 or scored_room < 0:
        return []
    row, best, least_room, start = [0], [0], room, 1
    for _ in range(_SEARCH_MOVES):
        start = bisect_left(left, -room, start, key=lambda index: -sizes.tokens[index])
        nearby = range(len(left))[start : start + SLOTS]
        at = next((at for at in nearby if sizes.scored[left[at]] <= scored_room), None)
        if at is not None and len(row) < SLOTS:
            row.append(at)
            room, scored_room = room - sizes.tokens[left[at]], scored_room - sizes.scored[left[at]]
            if (room, -len(row)) < (least_room, -len(best)):
                best, least_room = row.copy(), room
        elif len(row) > 1 and least_room > shape.length / 100:
            at = row.pop()
            room, scored_room = room + sizes.tokens[left[at]], scored_room + sizes.scored[left[at]]
        else:
            break
        start = at + 1
    return best


def _cost_of_rest(shapes: Sequence[Shape], preamble: int) -> Callable[[int], float]:
    """Return a function that gives the cost of a number of tokens, if they could be split anywhere."""
    rooms = [(shape.rows * (shape.length - preamble), shape.cost) for shape in shapes]
    rooms = [(room, cost) for room, cost in rooms if room > 0] or [(1, 0.0)]
    near_the_end = min(3 * max(rooms)[0], 64 * min(rooms)[0])  # which also bounds the recursion
    rate = min(cost / room for room, cost in rooms)

    @cache
    def of(tokens: int) -> float:
        if tokens > near_the_end:
            return tokens * rate
        return min(cost + of(tokens - room) for room, cost in rooms) if tokens > 0 else 0

    return of


def _max_scored(examples: TokenDataset) -> int:
    return int(examples.answer_lengths.sum(axis=1).max())


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
