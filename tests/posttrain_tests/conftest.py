import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from posttrain import dpo
from tests.posttrain_tests.stand_in import Bench
from tests.posttrain_tests.tiny import tiny_config, tiny_pairs, write_rows

# A tiny model takes far longer to compile than to run. JAX reads the variable when it is imported, which
# another folder's tests may have done already. Child processes inherit it.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
if jax := sys.modules.get("jax"):
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session")
def config(tmp_path_factory):
    """With a suite short enough to be scored in the rows of the validation set, which saves compiling."""
    folder = tmp_path_factory.mktemp("tiny")
    texts = [{"text": text} for text in ("red cat, blue dog", "月 moon", "one two three")]
    return replace(tiny_config(folder), lm_eval={"words": write_rows(folder / "words", texts)})


@pytest.fixture(scope="session")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"))


@pytest.fixture(scope="session")
def variants(config):
    """Configs by name."""
    folder = Path(config.model).parent
    sets = {
        name: write_rows(folder / name, tiny_pairs(*how)) for name, how in [("near", (7, 1)), ("far", (3, 2))]
    }
    swept = {"lr": 3e-3, "beta": 0.3, "seed": 5, "weight_decay": 0.1, "max_grad_norm": None, "steps": 24}
    changes = {
        "lora": {},
        "swept": swept,
        "full": {"adapter": None, "lr": 1e-3},
        "named_sets": {"val_data": sets, "steps": 2},
        "keeping": {"keep_every": 4, "keep_best": "lm_eval/words/bpb", "eval_every": 1},
    }
    return {name: replace(config, **change) for name, change in changes.items()}


@pytest.fixture(scope="session")
def finished(bench, variants):
    """Gives the finished pipeline of a variant, with any further changes."""
    return lambda name, **changes: bench(dpo(replace(variants[name], **changes)))
