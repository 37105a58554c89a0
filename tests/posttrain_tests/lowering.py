"""python -m tests.posttrain_tests.lowering MODEL FOLDER [KERNEL...], with JAX_NUM_CPU_DEVICES set.

Writes the program of one training pass, over rows of 4,096 tokens, as each accelerator would be given it.
Only the model's config.json is read.
"""

import sys
from pathlib import Path
from unittest import mock

from posttrain.nn import devices, logprobs, models  # isort: skip  (it keeps JAX off the network)

import equinox as eqx
import haliax as hax
import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import NamedSharding

from posttrain import Lora
from posttrain.hf import folders
from posttrain.nn.decoder import Decoder
from posttrain.planning.bin_packing import Shape
from posttrain.planning.execution_plan import Kernel
from posttrain.planning.packing import empty_micro_batch

PLATFORMS = {Kernel.SPLASH: "tpu", Kernel.FUSED: "cuda", Kernel.LARGE_BLOCKS: "cuda"}


def sharded_shapes(tree, dtype):
    def shape(weight):
        spec = hax.partitioning.pspec_for_axis(weight.axes, devices.FSDP_AXES)
        sharding = NamedSharding(devices.mesh(), spec)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype, sharding=sharding), weight)

    return hax.tree_util.tree_map(shape, tree)


def program(frozen, trained, kernel):
    def loss(trained, frozen, rows):
        return logprobs.answer_logprobs(
            frozen, trained, rows, logprobs.ForwardConfig("bfloat16", kernel, False)
        ).sum()

    rows = devices.shard_batch(
        empty_micro_batch(Shape(jax.device_count(), 4096, 128, kernel.shares_prefixes)).rows
    )
    with mock.patch("jax.default_backend", lambda: "tpu" if kernel is Kernel.SPLASH else "gpu"):
        traced = jax.jit(jax.grad(loss)).trace(trained, frozen, rows)
    return traced.lower(lowering_platforms=(PLATFORMS[kernel],)).as_text()


if __name__ == "__main__":
    cudnn.check_cudnn_version = lambda: (
        91900
    )  # JAX's other checks stay, and take this for a GPU before Hopper.
    with devices.use_mesh():
        frozen = eqx.filter_eval_shape(Decoder.init, folders.read_architecture(Path(sys.argv[1])))
        trained = eqx.filter_eval_shape(models.init_adapters, frozen, Lora(6, 9), np.asarray(0, np.uint32))
        policy = sharded_shapes(frozen, "bfloat16"), sharded_shapes(trained, "float32")
        for kernel in map(Kernel, sys.argv[3:] or PLATFORMS):
            Path(sys.argv[2], kernel).write_text(program(*policy, kernel))
