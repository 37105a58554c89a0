"""Each kernel against the definition of attention, and what each accelerator is given to run."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from executor import Hardware
from posttrain.hf.families import describe
from posttrain.nn import attention, blockwise, devices
from posttrain.planning.bin_packing import Shape
from posttrain.planning.execution_plan import Kernel, choose_kernel
from posttrain.planning.packing import pack
from tests.posttrain_tests.test_packing import random_examples
from tests.posttrain_tests.tiny import LLAMA_8B, build_tiny_model


def rows_of(shape):
    examples = random_examples(3, 12, vocabulary=4)
    return pack([examples[n] for n in range(len(examples))], [shape])[0].rows


def assert_attends_as_defined(attend, rows, window=None, cap=None):
    count, length = rows.tokens.shape
    rng, places = np.random.RandomState(0), np.arange(length)
    q, weights = rng.normal(size=(2, count, 2, 2, length, 16)).astype(np.float32)
    k, v = rng.normal(size=(2, count, 2, length, 16)).astype(np.float32)
    visible = (places <= places[:, None]) & (places[:, None] < rows.subtree_end[:, None, :])
    if window:
        visible &= rows.positions[:, :, None] - rows.positions[:, None, :] < window

    def defined(q, k, v):
        scores = jnp.einsum("rhgqd,rhkd->rhgqk", q, k)
        scores = cap * jnp.tanh(scores / cap) if cap else scores
        return jnp.einsum("rhgqk,rhkd->rhgqd", jax.nn.softmax(scores, where=visible[:, None, None]), v)

    def with_gradients(function):
        mixed, pull_back = jax.vjp(function, q, k, v)
        return mixed, *pull_back(weights)

    ours, expected = jax.jit(lambda: (with_gradients(attend), with_gradients(defined)))()
    for found, wanted in zip(ours, expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-4)


@pytest.mark.parametrize(("window", "cap"), [(None, None), (9, 2.0)])
def test_blocks_give_the_values_and_gradients_of_whole_attention(window, cap):
    rows = rows_of(Shape(2, 150, 150, shared=True))
    blocks = blockwise.Blocks.of(rows.subtree_end, rows.positions, window, max_size=32)
    assert_attends_as_defined(lambda q, k, v: blockwise.attend(q, k, v, blocks, cap), rows, window, cap)


def test_blocks_that_hold_nothing_visible_are_skipped():
    places = np.arange(1024)[None]
    segments, one = (blockwise.Blocks.of(places // n * n + n, places % n, None, 128) for n in (256, 1024))
    assert segments.counts.tolist() == [1, 2] * 4
    assert one.counts.tolist() == list(range(1, 9))
    assert blockwise.Blocks.of(places * 0 + 1024, places, 100, 128).counts.tolist() == [1, *[2] * 7]


def test_the_call_that_cudnn_gets_gives_them_too_in_xlas_implementation(monkeypatch):
    call = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, call.__name__, lambda *qkv, implementation, **rest: call(*qkv, **rest))
    rows, model = rows_of(Shape(1, 256, 256, shared=True)), SimpleNamespace(window=9, soft_cap=None)
    with devices.use_mesh():
        context = attention.packed(rows.positions, rows.subtree_end, Kernel.FUSED, model)
        assert_attends_as_defined(context.full, rows)
        assert_attends_as_defined(context.window, rows, window=9)


@pytest.mark.parametrize(
    ("kind", "device", "changes", "kernel"),
    [
        ("cpu", "cpu", {}, Kernel.SMALL_BLOCKS),
        ("v5p-8", "tpu", {"model_type": "gemma2", "sliding_window": 512}, Kernel.SPLASH),
        ("NVIDIA H100 80GB HBM3", "gpu", {}, Kernel.FUSED),
        ("A100", "gpu", {"model_type": "mistral", "sliding_window": 512}, Kernel.FUSED),
        ("A100", "gpu", {"head_dim": 256}, Kernel.LARGE_BLOCKS),
        ("A100", "gpu", {"precision": "float32"}, Kernel.LARGE_BLOCKS),
        ("A100", "gpu", {"longest": 32768}, Kernel.LARGE_BLOCKS),
        ("NVIDIA RTX 5000 Ada Generation", "gpu", {}, Kernel.FUSED),
        ("NVIDIA GeForce RTX 5090", "gpu", {}, Kernel.LARGE_BLOCKS),
        ("A100", "gpu", {"model_type": "gemma2", "head_dim": 128}, Kernel.LARGE_BLOCKS),
        ("Tesla T4", "gpu", {}, Kernel.LARGE_BLOCKS),
    ],
)
def test_a_kernel_is_chosen_only_where_it_is_exact(kind, device, changes, kernel):
    precision, longest = changes.pop("precision", "bfloat16"), changes.pop("longest", 4096)
    model = describe(LLAMA_8B | changes)
    assert choose_kernel(model, Hardware(kind, device, 1, 1, 10**11, 1, 1), precision, longest) is kernel


def test_lowered_for_four_accelerators_no_head_has_a_quadratic_array_and_nothing_is_scattered(tmp_path):
    model = build_tiny_model(tmp_path / "model", head_dim=16)
    command = [sys.executable, "-m", "tests.posttrain_tests.lowering", model, tmp_path]
    subprocess.run(
        command, check=True, cwd=Path(__file__).parents[2], env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    )
    for kernel in (Kernel.SPLASH, Kernel.FUSED, Kernel.LARGE_BLOCKS):
        program = (tmp_path / kernel).read_text()
        assert ("tpu_custom_call" in program) == (kernel is Kernel.SPLASH)
        calls = re.findall(r"custom_call @\"?__cudnn\$fmhaScaleBias(\w+)", program)
        assert sorted(calls) == ["Softmax", "SoftmaxBackward"] * (kernel is Kernel.FUSED)  # none is repeated
        assert "stablehlo.scatter" not in program or kernel is not Kernel.FUSED
        assert "4x4096x56xbf16" in program  # the MLP's activations
        quadratic = set(re.findall(r"<([\dx]*)4096x4096x", program))
        assert quadratic <= ({"1x", "1x1x", "4x1x"} if kernel is Kernel.FUSED else set())  # the masks


def test_training_imports_neither_levanter_nor_transformers():
    code = "import sys, posttrain.train.trainer; assert not {'levanter', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
