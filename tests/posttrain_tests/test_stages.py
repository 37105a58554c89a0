"""A stage that starts from an earlier one's export, whose update is too small for bfloat16 weights."""

import shutil
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from executor import UsageError
from executor.identity.graph import Graph
from posttrain import Lora, Sampling, dpo, export
from posttrain.hf import folders, stages
from posttrain.nn import devices, models


@pytest.fixture(scope="module")
def first(config, tmp_path_factory):
    """Like real models, its base is exact in bfloat16."""
    base = shutil.copytree(config.model, tmp_path_factory.mktemp("stages") / "base")
    weights = load_file(base / "model.safetensors")
    save_file({name: x.astype(ml_dtypes.bfloat16) for name, x in weights.items()}, base / "model.safetensors")
    return replace(config, model=str(base), lr=1e-5, lm_eval=None)


@pytest.fixture(scope="module")
def second(first):
    adapter = Lora(3, 12, target_modules=("q_proj", "down_proj"))
    return replace(first, model=dpo(first).export, adapter=adapter, precision="bfloat16", steps=2)


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def test_an_export_says_which_folder_survives_bfloat16(bench, first):
    small, large = (bench(dpo(replace(first, lr=lr)).export).result for lr in (1e-5, 1e-2))
    assert (small["kept_in_bfloat16"] < 0.3, small["serve"]) == (True, "adapter")
    assert (large["kept_in_bfloat16"] > 0.99, large["serve"]) == (True, "merged")
    assert "or adapter/ unmerged on the base model" in export.describe(small)


@pytest.mark.parametrize("layout", ["today", "0.1.0"])
@pytest.mark.parametrize("trains", ["adapter", "all"])
def test_in_bfloat16_a_later_stage_starts_from_the_base_and_the_adapter(
    bench, first, tmp_path, layout, trains
):
    exported = shutil.copytree(bench(dpo(first).export).path, tmp_path / "export")
    shutil.rmtree(exported / ("adapter" if layout == "today" else "merged/all_adapters"))
    merged, base = exported / "merged", weights_of(Path(first.model))
    with devices.use_mesh():
        if trains == "all":
            policy = models.load_earlier_stages(merged, "bfloat16"), models.load(merged, "float32")
        else:
            policy = models.load_policy(merged, None, "bfloat16")
        layer = models.assemble(*policy, "bfloat16").model.layers.get_layer(1).mlp.up_proj
        cast, update = (
            np.asarray(layer.wrapped.weight.array),
            np.asarray(layer.lora.merge().rearrange(("mlp", "embed")).array, float),
        )
    name = "model.layers.1.mlp.up_proj.weight"
    np.testing.assert_array_equal(cast, base[name])
    expected = weights_of(merged)[name] - base[name].astype(np.float32)
    np.testing.assert_allclose(update, expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize("change", [{}, {"adapter": None}], ids=["lora", "full"])
def test_a_second_stage_scores_and_samples_as_the_first_ended(bench, first, second, change):
    before = replace(
        first, lr=1e-2, precision="bfloat16", adapter=Lora(6), prompts=("red cat?",), sampling=Sampling(4, 0)
    )
    after = replace(
        second, model=dpo(before).export, lr=0, prompts=before.prompts, sampling=before.sampling, **change
    )
    one, two = bench([dpo(before), dpo(after)])
    margin = one.eval.result["eval/val/dpo_margin_policy"]
    for name in ("eval/val/dpo_margin_policy", "eval/val/dpo_margin_ref"):
        assert two.eval.result[name] == pytest.approx(margin, abs=0.02)
    [ended], [began] = (folders.read_json(run.generate.path / "samples.json") for run in (one, two))
    assert began["base"] == began["tuned"] == ended["tuned"]


def test_all_adapters_turns_the_first_base_into_the_last_stage(bench, first, second, tmp_path):
    exported = bench(dpo(second).export)
    assert (exported.result["folders"][-1], exported.result["serve"]) == ("all_adapters", "all_adapters")
    assert stages.origin_of(exported.path / "all_adapters") == (first.model, None)
    folders.write_merged(tmp_path, Path(first.model), exported.path / "all_adapters")
    for name, weight in weights_of(exported.path / "merged").items():
        np.testing.assert_allclose(weights_of(tmp_path)[name], weight, atol=2e-7, rtol=0)


def test_only_a_later_stage_in_bfloat16_has_a_new_hash(bench, first, second):
    def is_later(**changes):
        graph = Graph()
        [hash] = graph.add([dpo(replace(second, **changes)).reference])
        return graph.nodes[hash].identity["version"] == "2"

    path = bench(second.model).path
    assert is_later() and is_later(model=str(path)) and is_later(model=str(path / "merged"))
    assert is_later(model=first.model, reference=second.model)
    full = dpo(replace(first, adapter=None)).export
    assert not (is_later(precision="float32") or is_later(model=first.model) or is_later(model=full))


def test_the_adapter_can_be_exported_alone(bench, first):
    alone = dpo(replace(first, adapter_only=True)).export
    assert [folder.name for folder in bench(alone).path.iterdir()] == ["adapter"]
    with pytest.raises(UsageError, match="without adapter_only"):
        bench(export(alone))
    with pytest.raises(UsageError, match="adapter_only"):
        replace(first, adapter=None, adapter_only=True)
