"""What the GPU check's own steps do on the device."""

import json
import time
from collections.abc import Callable
from pathlib import Path

from posttrain.nn import attention, devices, kernel_check, models  # isort: skip  (it configures JAX)

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from executor import Context, Hardware
from executor.hardware.chips import MFU
from posttrain import Lora, Sampling, Training
from posttrain.data.token_cache import TRAIN, Example, TokenDataset, open_datasets
from posttrain.hf.folders import read_architecture
from posttrain.objectives import scores
from posttrain.planning.cost_model import CostModel
from posttrain.planning.execution_plan import Workload, candidate_plans
from posttrain.planning.packing import pack
from posttrain.planning.schedule import Schedule
from posttrain.sampling.sampler import Prompt, Sampler
from posttrain.train import update

PRECISION = "bfloat16"


def errors(model: Path, data: Path, rank: int) -> dict:
    """Compare the attention kernel, and then a whole gradient, with plain float32."""
    dims, pairs = read_architecture(model), open_datasets(data)["val"]
    examples, device = [pairs[n] for n in range(len(pairs))], jax.devices()[0]
    hardware = Hardware(device.device_kind, device.platform, 1, 1, 2**50, 0, 0)
    costs, workload = CostModel(dims, PRECISION, True, Lora(rank)), Workload((pairs,), pairs, len(pairs))
    plan = next(candidate_plans(costs, workload, hardware, None))
    with devices.use_mesh():
        frozen, random = models.load(model, PRECISION), np.random.default_rng(0)
        adapters = models.init_adapters(frozen, Lora(rank), np.asarray(0, np.uint32))
        # B starts at zero, which would leave A no gradient.
        adapters = jax.tree.map(lambda x: x + random.normal(0, 0.01, x.shape).astype(x.dtype), adapters)
        signs = {"sign": np.tile([1.0, -1.0], (len(examples), 1))}
        inputs = update.GradientInputs(pack(examples, plan.training), _margin, signs, answers=2)
        ours = update.accumulate_gradients(frozen, adapters, inputs, plan).grads
        with jax.default_matmul_precision("highest"):
            exact = _plain_gradient(adapters, frozen, *_padded(examples))
        error = optax.tree.norm(optax.tree.sub(ours, exact)) / optax.tree.norm(exact)
    return {"attention": kernel_check.compare(dims.layers[0].mixer), "gradient": float(error)}


def _margin(logprobs: jax.Array, inputs: dict) -> jax.Array:
    return (inputs["sign"] * logprobs).sum(axis=-1)


def _padded(pairs: list[Example]) -> tuple[np.ndarray, np.ndarray]:
    """Give each answer a row of its own, and each of its tokens its sign in the margin."""
    sides = [(pair.prompt, *side) for pair in pairs for side in zip(pair.answers, (1, -1), strict=True)]
    tokens = np.zeros((len(sides), max(len(prompt) + len(answer) for prompt, answer, _ in sides)), np.int32)
    signs = np.zeros(tokens.shape, np.float32)
    for row, (prompt, answer, sign) in enumerate(sides):
        tokens[row, : len(prompt) + len(answer)] = [*prompt, *answer]
        signs[row, len(prompt) : len(prompt) + len(answer)] = sign
    return tokens, signs


@eqx.filter_jit
@jax.grad
def _plain_gradient(adapters, frozen, tokens: jax.Array, signs: jax.Array) -> jax.Array:
    model, (rows, length) = models.assemble(frozen, adapters, "float32"), tokens.shape
    positions, causal = jnp.indices(tokens.shape)[1], jnp.tile(jnp.tri(length, dtype=bool), (rows, 1, 1))
    hidden, _ = model(tokens, attention.explicit(positions, positions, causal, model.architecture))
    logprobs = jax.nn.log_softmax(model.logits(hidden[:, :-1]))
    return (jnp.take_along_axis(logprobs, tokens[:, 1:, None], axis=-1)[..., 0] * signs[:, 1:]).sum()


def sample(ctx: Context, model: Path, runs: dict, reference: Path, training: Training, job: dict) -> dict:
    """Time the sampler and a large matrix product, and write the baseline's `job.json`."""
    sets = {method: open_datasets(data.path)[TRAIN] for method, (data, _) in runs.items()}
    order = [Schedule(training, len(sets["dpo"])).batch(step + 1) for step in range(training.steps)]
    batches = {method: [_as_lists(examples, batch) for batch in order] for method, examples in sets.items()}
    prompts = [prompt for prompt, *_ in batches["dpo"][0]]
    (ctx.out / "job.json").write_text(json.dumps(job | batches | {"prompts": prompts, "model": str(model)}))
    logprobs = scores.find([reference], scores.REFERENCE, {TRAIN: sets["dpo"]})[TRAIN]

    sizes = {"longest_prompt": max(map(len, prompts)), "prompts": len(prompts), "hardware": ctx.hardware}
    seeded = [Prompt(prompt, [(0, number)]) for number, prompt in enumerate(prompts)]
    is_gpu = jax.default_backend() != "cpu"
    with devices.use_mesh():
        sampler = Sampler(model, Sampling(job["new_tokens"], temperature=1), PRECISION, [], str, **sizes)
        policy = models.load_policy(model, runs["dpo"][1].path, PRECISION)
        seconds = _seconds(lambda: sampler.sample(policy, seeded))
        square = jax.random.normal(jax.random.key(0), (side := 8192 if is_gpu else 256, side), PRECISION)
        product = min(_seconds(lambda: (square @ square).block_until_ready()) for _ in range(5))
    return {
        "sampling_seconds": seconds,
        "reference": logprobs[order[0]].tolist(),
        "device": jax.devices()[0].device_kind,
        "product_flops": 2 * side**3 / product,
        "peak_flops": ctx.hardware.bfloat16_flops / MFU if is_gpu and ctx.hardware else None,
    }


def _as_lists(examples: TokenDataset, batch: np.ndarray) -> list[list[list[int]]]:
    return [[part.tolist() for part in (examples[n].prompt, *examples[n].answers)] for n in batch]


def _seconds(work: Callable) -> float:
    work()  # compiles
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
