"""Each family of model against transformers, whose numbers `scripts/check_models.py --record` noted."""

import json
from pathlib import Path

import numpy as np
import pytest

from posttrain import Compute, Sampling
from posttrain.nn import devices, logprobs, models
from posttrain.sampling import sampler
from tests.posttrain_tests.stand_in import Context
from tests.posttrain_tests.tiny import FAMILIES, GREEDY_TOKENS, build_tiny_model, execution_plan, probe_pairs

RECORDED = json.loads(Path(__file__).with_name("transformers.json").read_text())


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_are_those_of_transformers(family, tmp_path):
    with devices.use_mesh():
        model = models.load(Path(build_tiny_model(tmp_path, **FAMILIES[family])), "float32")
        found = logprobs.score_set(None, model, probe_pairs(), execution_plan())
    np.testing.assert_allclose(found, RECORDED[family]["logprobs"], atol=1e-3)


def test_greedy_answers_are_those_of_transformers_and_end_at_a_stop_token(tmp_path):
    folder, pairs = Path(build_tiny_model(tmp_path, **FAMILIES["gemma3"])), probe_pairs()
    prompts, expected = [pairs[n].prompt.tolist() for n in range(len(pairs))], RECORDED["gemma3"]["greedy"]
    stop = expected[0][3]
    answers, _ = sampler.sample_answers(
        Context(tmp_path), folder, None, prompts, [stop], Sampling(GREEDY_TOKENS, temperature=0), Compute()
    )
    assert answers == [tokens[: tokens.index(stop)] if stop in tokens else tokens for tokens in expected]
    assert any(len(answer) == GREEDY_TOKENS for answer in answers)
