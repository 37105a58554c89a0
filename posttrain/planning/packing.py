"""Sequence packing: lays examples out in rows of a few fixed shapes, so that a run compiles few programs.

A row is a prefix tree in depth-first order, so sequences share common prefixes: chosen and rejected share
their prompt, and all pairs share the chat template's preamble. One number per token describes the tree: token
q attends to token k when k <= q < subtree_end[k].

A TPU's attention kernel takes only segments. For it nothing is shared, and `subtree_end` is a segment id. A
sequence's last token is only ever a target, so it takes no position in either layout.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from posttrain.data.token_cache import Example
from posttrain.planning.bin_packing import SLOTS, Shape, assign_rows, common_prefix, measure
from posttrain.planning.rollout_shapes import assign_answers


class PackedRows(NamedTuple):
    """The model's input for one micro-batch. The first four are [rows, length], the rest [rows, scored]."""

    tokens: np.ndarray
    positions: np.ndarray
    subtree_end: np.ndarray
    prefix_hashes: np.ndarray  # a hash of the sequence up to each token, which is the same in any layout
    sources: np.ndarray  # the index in the row that predicts each scored token
    targets: np.ndarray  # that token
    answer_ids: np.ndarray  # its answer, as slot * answers + side; -1 for padding


class MicroBatch(NamedTuple):
    shape: Shape
    rows: PackedRows
    indices: np.ndarray  # [rows, SLOTS]: which example is in each slot, or -1; or see `pack_by_token`
    filled: int = 0  # tokens that are not padding
    repeated: int = 0  # of those, the tokens in further copies of the preamble

    def scatter(self, values: np.ndarray, into: np.ndarray) -> None:
        """Copy each slot's value to the index of that slot's example."""
        into[self.indices[self.indices >= 0]] = values[self.indices >= 0]


def pack(examples: Sequence[Example], shapes: Sequence[Shape]) -> list[MicroBatch]:
    sizes, micro_batches = measure(examples, shapes[0].shared), list[MicroBatch]()
    for shape, groups in assign_rows(sizes, shapes):
        packed, filled = empty_micro_batch(shape), 0
        for number, group in enumerate(groups):
            packed.indices[number, : len(group)] = group
            row = PackedRows(*(array[number] for array in packed.rows))
            filled += _lay_out([examples[index] for index in group], row, shape.shared)
        repeated = sizes.preamble * (len(groups) - (not micro_batches))
        micro_batches.append(packed._replace(filled=filled, repeated=repeated))
    return micro_batches


def pack_by_token(examples: Sequence[Example], shapes: Sequence[Shape], lanes: int = 1) -> list[MicroBatch]:
    """Pack sampled answers, one to an example, so that the answers to a prompt share it.

    `indices` is [rows, scored], and numbers the scored tokens of all the examples from first to last.
    """
    starts, micro_batches = np.cumsum([0, *(example.scored for example in examples)]), []
    for shape, rows in assign_answers(examples, shapes, lanes):
        packed, filled = empty_micro_batch(shape, by_token=True), 0
        for number, (group, *_) in enumerate(rows):
            row = PackedRows(*(array[number] for array in packed.rows))
            filled += _lay_out([examples[index] for index in group], row, shape.shared)
            for answer_id, index in enumerate(group):
                packed.indices[number, row.answer_ids == answer_id] = range(*starts[index : index + 2])
        micro_batches.append(packed._replace(filled=filled))
    return micro_batches


def empty_micro_batch(shape: Shape, by_token: bool = False) -> MicroBatch:
    indices = np.full((shape.rows, shape.scored if by_token else SLOTS), -1)
    return MicroBatch(shape, _empty_rows(shape), indices)


def padding_fraction(micro_batches: Sequence[MicroBatch]) -> float:
    """Return the fraction of positions that hold padding."""
    positions = sum(each.rows.tokens.size for each in micro_batches)
    return 1 - sum(each.filled for each in micro_batches) / positions if positions else 0.0


def useful_work(micro_batches: Sequence[MicroBatch]) -> tuple[int, int, int]:
    """Count the tokens, scored tokens and attended pairs, without padding or repeated preambles."""
    tokens = sum(packed.filled - packed.repeated for packed in micro_batches)
    scored = sum(int((packed.rows.answer_ids >= 0).sum()) for packed in micro_batches)
    return tokens, scored, tokens + sum(int(packed.rows.positions.sum()) for packed in micro_batches)


def _empty_rows(shape: Shape) -> PackedRows:
    zeros = np.zeros((shape.rows, shape.length), np.int32)
    scored = np.zeros((shape.rows, shape.scored), np.int32)
    # Padding is one more sequence, to the end of the row, so that every token has something to attend to.
    ends, hashes = zeros + shape.length, zeros.astype(np.uint32)
    return PackedRows(zeros, zeros.copy(), ends, hashes, scored, scored.copy(), scored - 1)


def _lay_out(examples: Sequence[Example], row: PackedRows, shared: bool) -> int:
    answers = [(example, answer) for example in examples for answer in example.answers]
    inputs = [np.concatenate([example.prompt, answer[:-1]]) for example, answer in answers]
    filled = scored = 0
    path = np.empty(0, int)  # the row indices of the previous sequence's tokens
    # In sorted order, a sequence shares the most with the one before it.
    for answer_id in sorted(range(len(inputs)), key=lambda answer_id: inputs[answer_id].tolist()):
        tokens, (example, answer) = inputs[answer_id], answers[answer_id]
        kept = common_prefix(row.tokens[path], tokens) if shared else 0
        new = np.arange(filled, filled + len(tokens) - kept)
        filled += len(new)
        path = np.concatenate([path[:kept], new])
        row.tokens[new] = tokens[kept:]
        row.positions[new] = np.arange(kept, len(tokens))
        row.subtree_end[path] = filled
        row.prefix_hashes[new] = _prefix_hashes(tokens)[kept:]

        sources, targets = path[-len(answer) :][example.is_scored], answer[example.is_scored]
        span = slice(scored, scored + len(targets))
        scored += len(targets)
        row.sources[span], row.targets[span], row.answer_ids[span] = sources, targets, answer_id
    return filled


def _prefix_hashes(tokens: np.ndarray) -> np.ndarray:
    powers = np.cumprod(np.full(len(tokens), 0x9E3779B1, np.uint32), dtype=np.uint32)
    return np.cumsum((tokens.astype(np.uint32) + 1) * powers, dtype=np.uint32)
