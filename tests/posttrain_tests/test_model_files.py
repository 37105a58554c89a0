"""Weights as checkpoints really spell them: loading them, and writing them back whole."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from executor import UsageError
from posttrain import Lora
from posttrain.hf import folders, peft, stages, tensor_names
from posttrain.hf.weights import Weights, open_weights
from posttrain.nn import devices, models
from tests.posttrain_tests.tiny import FAMILIES, VISION_WEIGHT, build_tiny_model


def as_published(weights):
    """Respell fused experts as Mixtral's are stored, and a text model as Gemma 3's is."""
    for name, tensor in weights.items():
        name = name.replace("model.language_model.", "language_model.model.")
        if not (match := re.fullmatch(r"(.*)\.mlp\.experts\.(\w+)", name)):
            yield name, tensor
            continue
        parts = ["w2"] if match[2] == "down_proj" else ["w1", "w3"]
        for number, expert in enumerate(tensor):
            for part, block in zip(parts, np.split(expert, len(parts)), strict=True):
                yield f"{match[1]}.block_sparse_moe.experts.{number}.{part}.weight", block


def in_memory(tensors):
    return Weights({name: each.shape for name, each in tensors.items()}, tensors.__getitem__)


def weights_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture
def base(tmp_path):
    """A folder in the published spelling, and the same weights in transformers' own."""
    folder = Path(build_tiny_model(tmp_path / "base", **FAMILIES["qwen3_5_moe_multimodal"] | {"tied": True}))
    fused = weights_of(folder)
    head = {"lm_head.weight": fused["model.language_model.embed_tokens.weight"].copy()}
    save_file(dict(as_published(fused)) | head, folder / "model.safetensors")
    return folder, fused


def random_adapter(folder, fused, rank, expert_rank, scale):
    """Write an adapter, and return what it adds to each weight."""
    rng, factors, updates = np.random.RandomState(rank), {}, {}
    for name, weight in fused.items():
        if re.search(r"experts\.|in_proj_z", name):
            *stack, outputs, inputs = weight.shape
            shapes = [(n := expert_rank if stack else rank, inputs), (outputs, n)]
            a, b = (rng.normal(size=(*stack, *shape)).astype(np.float32) for shape in shapes)
            layer, updates[name] = name.removesuffix(".weight"), scale * b @ a
            factors |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
    folder.mkdir()
    peft.write_adapter(folder, in_memory(factors), Lora(rank, scale * rank))
    return updates


def test_an_export_keeps_the_spelling_and_the_vision_weights_but_no_stale_head(base, tmp_path):
    folder, fused = base
    with open_weights(folder) as stored:
        standard = tensor_names.standardized(stored)
        for name, weight in fused.items():
            np.testing.assert_array_equal(standard.read(tensor_names.standard_name(name)), weight)
    trained = {name: weight + 1 for name, weight in fused.items() if name != VISION_WEIGHT}
    folders.write_trained(tmp_path, in_memory(trained), None)
    (folder / "preprocessor_config.json").write_text("{}")
    folders.write_merged(out := tmp_path / "merged", folder, tmp_path)
    folders.write_chat_files(out, folder, folder, "{{ messages }}", [])
    np.testing.assert_equal(weights_of(out), dict(as_published(fused | trained)))
    assert (out / "preprocessor_config.json").exists() and (out / "chat_template.jinja").exists()


def test_the_experts_adapters_of_two_stages_merge_as_one(base, tmp_path):
    folder, fused = base
    one = random_adapter(tmp_path / "one", fused, rank=4, expert_rank=2, scale=0.5)
    two = random_adapter(tmp_path / "two", fused, rank=3, expert_rank=1, scale=3.0)
    stages.write_all_adapters(tmp_path / "both", [tmp_path / "one", tmp_path / "two"], None)
    assert peft.read_lora_config(tmp_path / "both").target_modules == ("experts", "in_proj_z")
    folders.write_merged(tmp_path / "merged", folder, tmp_path / "both")
    merged = weights_of(tmp_path / "merged")
    for name, weight in as_published({name: fused[name] + one[name] + two[name] for name in one}):
        np.testing.assert_allclose(merged[name], weight, atol=1e-4)


def test_a_tied_model_may_store_a_copy_of_its_embeddings_but_no_other_head(tmp_path):
    stored = weights_of(folder := Path(build_tiny_model(tmp_path, tied=True)))
    head = stored["lm_head.weight"] = stored["model.embed_tokens.weight"].copy()
    with devices.use_mesh():
        save_file(stored, folder / "model.safetensors")
        assert models.load(folder, "float32").lm_head is None
        head[-1] += 1
        save_file(stored, folder / "model.safetensors")
        with pytest.raises(UsageError, match="set tie_word_embeddings to false"):
            models.load(folder, "float32")


def test_a_large_stack_of_layers_is_never_whole_on_the_host(tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 24, "intermediate_size": 4096}
    folder = Path(build_tiny_model(tmp_path, **sizes))
    monkeypatch.setattr(models, "_MAX_STAGED_BYTES", 10**6)
    with devices.use_mesh():
        models.load(folder, "float32")  # to compile
        tracemalloc.start()  # It counts NumPy's arrays, but not the devices'.
        model = models.load(folder, "float32")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 4 * model.architecture.parameters / 6
    loaded = models.to_hf_weights(model)
    np.testing.assert_equal({name: loaded.read(name) for name in loaded.shapes}, weights_of(folder))
