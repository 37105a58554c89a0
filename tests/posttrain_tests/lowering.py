"""python -m tests.posttrain_tests.lowering MODEL FOLDER, with JAX_NUM_CPU_DEVICES set.

Writes the program of one training pass, over rows of 4,096 tokens, as each accelerator would be given it.
"""

import sys
from pathlib import Path

from posttrain.nn import devices, logprobs, models  # isort: skip  (it keeps JAX off the network)

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from posttrain import Lora
from posttrain.planning.bin_packing import Shape
from posttrain.planning.execution_plan import Kernel
from posttrain.planning.packing import empty_micro_batch

PLATFORMS = {Kernel.SPLASH: "tpu", Kernel.FUSED: "cuda", Kernel.LARGE_BLOCKS: "cuda"}


def program(frozen, trained, kernel):
    def loss(trained, frozen, rows):
        return logprobs.answer_logprobs(
            frozen, trained, rows, logprobs.ForwardConfig("bfloat16", kernel)
        ).sum()

    rows = devices.shard_batch(
        empty_micro_batch(Shape(jax.device_count(), 4096, 128, kernel.shares_prefixes)).rows
    )
    traced = jax.jit(jax.grad(loss)).trace(trained, frozen, rows)
    return traced.lower(lowering_platforms=(PLATFORMS[kernel],)).as_text()


if __name__ == "__main__":
    cudnn.check_cudnn_version = lambda: (
        91900
    )  # JAX's other checks stay, and take this for a GPU before Hopper.
    with devices.use_mesh():
        frozen = models.load(Path(sys.argv[1]), "bfloat16")
        trained = models.init_adapters(frozen, Lora(6, 9), np.asarray(0, np.uint32))
        for kernel in PLATFORMS:
            Path(sys.argv[2], kernel).write_text(program(frozen, trained, kernel))
