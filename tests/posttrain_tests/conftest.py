import os
from dataclasses import replace
from pathlib import Path

import pytest

from executor import run
from posttrain import dpo
from tests.posttrain_tests.tiny import build_tiny_model, tiny_config, tiny_pairs, write_rows

# A tiny model takes far longer to compile than to run.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


@pytest.fixture(scope="session")
def config(tmp_path_factory):
    return tiny_config(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="session")
def runs(config, store):
    """Finished pipelines by name. They run as one graph, since starting a JAX worker is most of the cost."""
    folder = Path(config.model).parent
    other = build_tiny_model(folder / "other", seed=1)
    sets = {
        "near": write_rows(folder / "near", tiny_pairs(7, 1)),
        "far": write_rows(folder / "far", tiny_pairs(3, 2)),
    }
    changes = {
        "lora": {},
        "swept": {
            "lr": 3e-3,
            "beta": 0.3,
            "seed": 5,
            "weight_decay": 0.1,
            "max_grad_norm": None,
            "steps": 24,
        },
        "full": {"adapter": None, "lr": 1e-3},
        "other_reference": {"reference": other, "steps": 2},
        "named_sets": {"val_data": sets, "steps": 2},
        "smoke": {"smoke": True},
    }
    return run({name: dpo(replace(config, **change)) for name, change in changes.items()}, store=store)
