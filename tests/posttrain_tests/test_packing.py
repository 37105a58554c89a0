import numpy as np
import pytest

from posttrain.data.cache import Examples
from posttrain.packing import choose_shape, pack


def random_examples(seed, count, answers=2, vocabulary=3):
    """With so few tokens, sequences often begin alike or contain one another."""
    rng = np.random.RandomState(seed)
    lengths = rng.randint(1, rng.choice([3, 12, 60]), (count, 1 + answers))
    offsets = np.cumsum(lengths.sum(axis=1)) - lengths.sum(axis=1)
    return Examples(rng.randint(vocabulary, size=lengths.sum()), np.column_stack([offsets, lengths]))


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_each_answer_token_is_scored_once_and_sees_exactly_its_own_past(seed, shared):
    answers = 1 + seed % 2
    examples = random_examples(seed, 80, answers)
    batch = [examples[n] for n in range(len(examples))]
    shape = choose_shape([examples], 80, rows=1 + seed % 3, shared=shared, limit=40 * seed, multiple=32)

    seen = []
    for rows, members, _ in pack(batch, shape):
        for row, place in np.argwhere(rows.owners >= 0):
            query = rows.sources[row, place]
            visible = np.flatnonzero(query < rows.reach[row, : query + 1])
            assert rows.positions[row, visible].tolist() == list(range(len(visible)))
            if not shared:
                assert len(set(rows.reach[row, visible])) == 1
            slot, side = divmod(rows.owners[row, place], answers)
            seen.append((members[row, slot], side, [*rows.tokens[row, visible], rows.targets[row, place]]))

    assert sorted(seen) == [
        (member, side, [*example.prompt, *answer[: n + 1]])
        for member, example in enumerate(batch)
        for side, answer in enumerate(example.answers)
        for n in range(len(answer))
    ]


def test_a_row_holds_one_copy_of_each_prompt_and_of_the_preamble():
    tokens = np.array([1, 2, 3, 10, 11, 12, 13, 1, 2, 4, 20, 21, 22, 23])
    examples = Examples(tokens, np.array([[0, 3, 2, 2], [7, 3, 2, 2]]))
    shape = choose_shape([examples], 2, rows=1, shared=True, limit=32, multiple=32)
    [only] = pack([examples[0], examples[1]], shape)
    assert only.rows.tokens[0, : only.filled].tolist() == [1, 2, 3, 10, 12, 4, 20, 22]


def test_large_batches_are_nearly_free_of_padding():
    examples = random_examples(1, 640, vocabulary=1000)
    shape = choose_shape([examples], 64, rows=1, shared=True, limit=640, multiple=32)
    batches = ([examples[n] for n in range(first, first + 64)] for first in range(0, 640, 64))
    filled = [each.filled for batch in batches for each in pack(batch, shape)]
    assert np.mean(filled) / shape.length > 0.88
