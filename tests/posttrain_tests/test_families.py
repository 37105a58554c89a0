"""Each family of model against transformers, whose numbers `scripts/check_models.py --record` noted."""

import json
from pathlib import Path

import numpy as np
import pytest

from posttrain.nn import devices, logprobs, models
from tests.posttrain_tests.probes import greedy_answers
from tests.posttrain_tests.tiny import FAMILIES, build_tiny_model, plan_for, probe_pairs

RECORDED = json.loads(Path(__file__).with_name("transformers.json").read_text())


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_are_those_of_transformers(family, tmp_path):
    with devices.use_mesh():
        model = models.load(Path(build_tiny_model(tmp_path, **FAMILIES[family])), "float32")
        found = logprobs.score_set(None, model, probe_pairs(), plan_for(model))
    np.testing.assert_allclose(found, RECORDED[family]["logprobs"], atol=1e-3)


@pytest.mark.parametrize(
    "family", [name if name == "gemma3" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_greedy_answers_are_those_of_transformers(family, tmp_path):
    assert greedy_answers(Path(build_tiny_model(tmp_path, **FAMILIES[family]))) == RECORDED[family]["greedy"]
