import numpy as np
import pytest

from posttrain import DpoConfig, dpo
from posttrain.planning.schedule import Schedule


def schedule(pairs, **settings):
    return Schedule(dpo(DpoConfig(train_data="pairs.jsonl", **settings)).train.arguments["training"], pairs)


@pytest.mark.parametrize(
    ("pairs", "settings", "evaluations"),
    [
        (108_765, {"batch_size": 64}, [0, 425, 850, 1275, 1700]),
        (108_765, {"batch_size": 128}, [0, 213, 426, 639, 850]),
        (800, {"epochs": 1.1, "eval_every": 50}, [0, 50, 100, 110]),
        (800, {"steps": 2}, [0, 1, 2]),
        (3, {}, [0, 1]),
    ],
)
def test_validation_runs_at_the_start_at_even_points_and_at_the_end(pairs, settings, evaluations):
    plan = schedule(pairs, **settings)
    assert [step for step in range(plan.steps + 1) if plan.evaluates(step)] == evaluations


def test_each_epoch_visits_every_pair_once_in_an_order_of_its_own():
    plan = schedule(10, batch_size=4, epochs=2)
    first, second = np.concatenate([plan.batch(step) for step in range(1, 6)]).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_data_seed_alone_decides_the_order():
    orders = [schedule(100, **seeds).batch(1).tolist() for seeds in ({"seed": 1}, {"data_seed": 1}, {})]
    assert orders[0] == orders[1] != orders[2]


@pytest.mark.parametrize(
    ("decay", "after_warmup"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])],
)
def test_the_learning_rate_warms_up_then_decays(decay, after_warmup):
    plan = schedule(10, lr=1, steps=5, warmup=0.4, decay=decay)
    assert [plan.learning_rate(step) for step in range(1, 6)] == pytest.approx([0.5, 1, *after_warmup])


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"warmup_steps": 4, "decay": "constant"}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"warmup_steps": 0, "decay": "linear", "min_lr_ratio": 0.4}, [1, 0.9, 0.8, 0.7, 0.6, 0.5]),
        ({"warmup_steps": 2, "decay": "wsd", "decay_fraction": 0.5}, [0.5, 1, 1, 1, 2 / 3, 1 / 3]),
        ({"warmup_steps": 2, "decay": "wsd", "decay_fraction": 0}, [0.5, 1, 1, 1, 1, 1]),
    ],
)
def test_warm_up_in_steps_a_floor_and_a_stable_phase(settings, rates):
    plan = schedule(10, lr=1, steps=6, **settings)
    assert [plan.learning_rate(step) for step in range(1, 7)] == pytest.approx(rates)
