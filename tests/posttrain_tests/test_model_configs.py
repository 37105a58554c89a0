"""config.json as checkpoints and people really write it: each key is obeyed, or the model is refused."""

import json
from dataclasses import replace
from unittest import mock

import pytest

from executor import CannotRun, Source
from posttrain import dpo, export
from posttrain.hf.families import describe
from posttrain.hf.families.common import attention, decoder, mlp
from posttrain.settings import Compute
from posttrain.steps import models
from tests.posttrain_tests.tiny import LLAMA_8B

QWEN = LLAMA_8B | {"model_type": "qwen3", "num_hidden_layers": 2, "max_position_embeddings": 4096}
GEMMA = LLAMA_8B | {"model_type": "gemma", "hidden_act": "gelu"}
PLAIN = {"rope_type": "default", "rope_theta": 1e6}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
LINEAR = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6}


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_parameters": YARN | {"rope_theta": 1e6}},
        {"rope_parameters": YARN | {"rope_theta": 1e6}, "rope_scaling": None},
        {"rope_parameters": PLAIN, "rope_scaling": YARN, "rope_theta": 1e6},
        {"rope_parameters": PLAIN, "rope_scaling": YARN | {"rope_theta": 1e6}},
    ],
)
def test_each_spelling_of_yarn_gives_the_same_model(spelling):
    assert describe(QWEN | spelling) == describe(QWEN | {"rope_scaling": YARN, "rope_theta": 1e6})
    assert describe(QWEN | spelling).context == 4 * 4096


def test_olmos_sliding_layers_are_stretched_only_by_settings_of_their_own():
    def stretched(**rope):
        layers = describe(QWEN | {"model_type": "olmo3", "num_hidden_layers": 4} | rope).attention
        return [each.rope.frequencies[0] < 1 for each in layers[2:]]

    assert stretched(rope_parameters=LINEAR) == stretched(rope_scaling=LINEAR) == [False, True]
    assert stretched(rope_parameters={"sliding_attention": LINEAR, "full_attention": PLAIN}) == [True, False]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": PLAIN, "rope_scaling": YARN}, "lose the rope_theta"),
        ({"partial_rotary_factor": 0.5}, "ignores in a qwen3"),
        ({"layer_types": ["full_attention"]}, "has 2 layers, but only 1"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "type 'linear_attention'"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"is_causal": False}, "bidirectional"),
        ({"model_type": "qwen3_5_text", "hidden_act": "gelu"}, "DeltaNet with the activation 'gelu'"),
        ({"model_type": "gemma3", "text_config": {"quantization_config": {"bits": 4}}}, "quantized"),
        ({"model_type": "mixtral"}, "has no 'num_experts'"),
    ],
)
def test_a_key_that_would_not_be_obeyed_is_refused(changes, message):
    with pytest.raises(CannotRun, match=message):
        describe(QWEN | changes)


def test_a_users_family_may_rotate_part_of_each_head():
    partly = describe(QWEN | {"partial_rotary_factor": 0.5}, lambda c: decoder(c, attention(c), mlp(c)))
    assert len(partly.attention[0].rope.frequencies) == 32


def test_gemma_1_means_the_tanh_approximation_by_gelu():
    assert describe(GEMMA) == describe(GEMMA | {"hidden_act": "gelu_pytorch_tanh"})
    assert describe(GEMMA | {"model_type": "llama"}).layers[0].mlp.activation == "gelu"


def test_only_what_was_computed_with_the_exact_gelu_has_a_new_version(config, tmp_path):
    def version(model):
        return models.model_version({"model": model, "compute": Compute()})

    (tmp_path / "config.json").write_text(json.dumps(GEMMA))
    assert version(Source(tmp_path)) == version(export(Source(tmp_path))) == "3"
    (tmp_path / "config.json").write_text(json.dumps(GEMMA | {"hidden_act": "gelu_pytorch_tanh"}))
    assert version(Source(tmp_path)) is None

    names = {"google/gemma-2b": "3", "org/CodeGemma-7b": "3", "google/gemma-2-2b": None, "org/llama": None}
    with mock.patch.object(models, "hub_config", return_value=GEMMA) as fetch:
        for name, expected in names.items():
            train = dpo(replace(config, model=f"{name}@{'a' * 40}")).train
            assert train.function.version_for(train.arguments) == expected
    assert fetch.call_count == 2
