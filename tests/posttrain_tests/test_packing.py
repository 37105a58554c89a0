from dataclasses import replace

import numpy as np
import pytest

from posttrain import dpo
from posttrain.data.token_cache import TokenDataset, open_datasets
from posttrain.planning.bin_packing import MAX_SHAPES, Shape, ShapeLimits, choose_shapes
from posttrain.planning.packing import pack, padding_fraction, useful_work


def random_examples(seed, count, answers=2, vocabulary=3):
    """With so few tokens, sequences often begin alike or contain one another."""
    rng = np.random.RandomState(seed)
    lengths = rng.randint(1, rng.choice([3, 12, 60]), (count, 1 + answers))
    offsets = np.cumsum(lengths.sum(axis=1)) - lengths.sum(axis=1)
    return TokenDataset(rng.randint(vocabulary, size=lengths.sum()), np.column_stack([offsets, lengths]))


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_each_answer_token_is_scored_once_and_sees_exactly_its_own_past(seed, shared):
    answers = 1 + seed % 2
    examples = random_examples(seed, 80, answers)
    batch = [examples[n] for n in range(len(examples))]
    shapes = choose_shapes((examples,), 80, ShapeLimits(1 + seed % 3, shared, 40 * seed), min_saving=0)

    seen = []
    for _, rows, indices, *_ in pack(batch, shapes):
        for row, place in np.argwhere(rows.answer_ids >= 0):
            query = rows.sources[row, place]
            visible = np.flatnonzero(query < rows.subtree_end[row, : query + 1])
            assert rows.positions[row, visible].tolist() == list(range(len(visible)))
            if not shared:
                assert len(set(rows.subtree_end[row, visible])) == 1
            slot, side = divmod(rows.answer_ids[row, place], answers)
            seen.append((indices[row, slot], side, [*rows.tokens[row, visible], rows.targets[row, place]]))

    assert sorted(seen) == [
        (index, side, [*example.prompt, *answer[: n + 1]])
        for index, example in enumerate(batch)
        for side, answer in enumerate(example.answers)
        for n in range(len(answer))
    ]


def test_a_row_holds_one_copy_of_each_prompt_and_of_the_preamble():
    tokens = np.array([1, 2, 3, 10, 11, 12, 13, 1, 2, 4, 20, 21, 22, 23])
    examples = TokenDataset(tokens, np.array([[0, 3, 2, 2], [7, 3, 2, 2]]))
    [only] = pack([examples[0], examples[1]], [Shape(1, 32, 16, shared=True)])
    assert only.rows.tokens[0, : only.filled].tolist() == [1, 2, 3, 10, 12, 4, 20, 22]


def test_the_needed_work_counts_the_preamble_once_however_many_rows_hold_it():
    tokens = np.array([1, 2, 3, 10, 11, 12, 13, 1, 2, 4, 20, 21, 22, 23])
    examples = TokenDataset(tokens, np.array([[0, 3, 2, 2], [7, 3, 2, 2]]))
    batch = [examples[0], examples[1]]
    for shape in (Shape(1, 32, 16, True), Shape(1, 5, 16, True), Shape(2, 5, 16, True)):
        assert useful_work(pack(batch, [shape]))[:2] == (8, 8)


def mean_padding(examples, batch_size):
    shapes = choose_shapes((examples,), batch_size, ShapeLimits(1, True, 320), min_saving=1)
    assert len(shapes) <= MAX_SHAPES
    order = np.resize(np.random.RandomState(7).permutation(len(examples)), (640 // batch_size, batch_size))
    return padding_fraction([each for batch in order for each in pack([examples[n] for n in batch], shapes)])


@pytest.mark.parametrize(("batch_size", "most"), [(8, 0.15), (64, 0.05)])
@pytest.mark.parametrize("typical", [15, 70], ids=["short", "long"])
def test_rows_hold_little_padding(typical, batch_size, most):
    rng = np.random.RandomState(0)
    lengths = np.clip(rng.lognormal(np.log(typical), 0.7, (500, 3)).astype(int), 2, 6 * typical)
    offsets = np.cumsum(lengths.sum(axis=1)) - lengths.sum(axis=1)
    examples = TokenDataset(rng.randint(1000, size=lengths.sum()), np.column_stack([offsets, lengths]))
    assert mean_padding(examples, batch_size) < most


@pytest.mark.parametrize("name", ["polite_instructions.json", "hh_helpful_500.jsonl"])
def test_rows_of_real_pairs_hold_little_padding(name, public_data, config, bench):
    real = replace(config, train_data=str(public_data / "preferences" / name))
    examples = open_datasets(bench(dpo(real).tokenize).path)["train"]
    assert mean_padding(examples, 8) < 0.15
    assert mean_padding(examples, 64) < 0.05


def of_lengths(lengths):
    sizes = np.sum(lengths, axis=1)
    return TokenDataset(np.arange(sizes.sum()), np.column_stack([np.cumsum(sizes) - sizes, lengths]))


def test_one_huge_pair_among_ordinary_ones_is_fitted():
    examples = of_lengths([[30, 20, 20]] * 200 + [[100, 3500, 3400]])
    shapes = choose_shapes((examples,), 64, ShapeLimits(1, True, 320), min_saving=1)
    micro_batches = pack([examples[n] for n in range(137, 201)], shapes)
    assert sum((each.indices >= 0).sum() for each in micro_batches) == 64


def test_a_batch_of_one_gets_no_more_logits_than_its_answers_need():
    [shape] = choose_shapes((of_lengths([[600, 1, 1]] * 20),), 1, ShapeLimits(1, True, 320))
    assert shape.scored == 16


def test_examples_that_add_no_tokens_share_a_row():
    same = of_lengths([[5, 1, 1]])[0]
    assert len(pack([same] * 8, [Shape(1, 16, 16, shared=True)])) == 1
