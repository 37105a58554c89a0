"""Times a LoRA training step of a DeltaNet model and of a mixture of experts, beside transformers with PEFT.

    scripts/run python scripts/bench_layers.py PEER_PYTHON [--model NAME...] [--rounds N]

PEER_PYTHON is the interpreter of another environment, with torch, transformers and peft. Both sides load the
same random weights and the same adapter, and take the gradient of the same SFT batch, in float32 on this
machine's CPU. Their losses must agree. The optimizer and compilation are left out.

The peer computes logits for answers only, sorts the batch by length, and gets its fastest micro-batch size.
It is not compiled, and on a CPU it has no fused DeltaNet kernel. The last table has the temporary memory of
XLA's program for one sequence, with activation checkpointing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from posttrain.nn import devices, models  # isort: skip  (keeps JAX offline)

import jax
import numpy as np

from executor import Hardware
from posttrain import Lora
from posttrain.data.token_cache import TokenDataset
from posttrain.hf import folders
from posttrain.objectives.losses import CrossEntropy
from posttrain.planning.bin_packing import Shape
from posttrain.planning.cost_model import CostModel
from posttrain.planning.execution_plan import Workload, candidate_plans
from posttrain.planning.packing import pack
from posttrain.train import update
from scripts.trainers import FOR_ALL, with_fast_mkl
from tests.posttrain_tests.tiny import build_tiny_model

ADAPTER, BATCH_SIZE, LENGTHS = Lora(rank=16), 8, (1024, 4096, 16384)
SIZES = {"vocab_size": 8192, "hidden_size": 512, "num_attention_heads": 4, "head_dim": 128}
MODELS = {
    "DeltaNet": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 8,
        "intermediate_size": 1792,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
    },
    "MoE": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 4,
        "num_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 256,
        "norm_topk_prob": True,
    },
}

PEER = """
import json, sys, time, torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

base, adapter, examples, rounds = json.load(sys.stdin)
examples.sort(key=lambda each: len(each[0]) + len(each[1]))
scored = sum(len(answer) for _, answer in examples)
model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
adapted = PeftModel.from_pretrained(model, adapter, is_trainable=True).train()

def step(size):
    adapted.zero_grad()
    start, total = time.perf_counter(), 0
    for first in range(0, len(examples), size):
        group = examples[first : first + size]
        rows = [torch.tensor(prompt + answer[:-1]) for prompt, answer in group]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)  # On the right, it needs no mask.
        hidden = model.model(input_ids=tokens, use_cache=False).last_hidden_state
        hidden = torch.cat([row[len(p) - 1 : len(p) + len(a) - 1] for row, (p, a) in zip(hidden, group)])
        targets = torch.tensor([token for _, answer in group for token in answer])
        loss = torch.nn.functional.cross_entropy(model.lm_head(hidden), targets, reduction="sum") / scored
        loss.backward()
        total += loss.item()
    return time.perf_counter() - start, total

if hasattr(model.config, "num_experts_per_tok"):
    model.set_experts_implementation("grouped_mm")  # With adapters, "eager" takes three times as long.
step(1)
(seconds, loss), size = min((step(size), size) for size in (1, 2, 4))
seconds = min([seconds, *(step(size)[0] for _ in range(rounds - 1))])
print(json.dumps([seconds, loss, f"micro-batches of {size}"]))
"""


def dataset() -> TokenDataset:
    """Prompts of 32 to 256 tokens and answers of 64 to 384, with no prefix in common."""
    rng = np.random.RandomState(0)
    lengths = np.column_stack([rng.randint(32, 256, 256), rng.randint(64, 384, 256)])
    sizes = lengths.sum(axis=1)
    tokens = rng.randint(4, SIZES["vocab_size"], sizes.sum())
    return TokenDataset(tokens, np.column_stack([np.cumsum(sizes) - sizes, lengths]))


def measure(name: str, scratch: Path, peer_python: str, rounds: int) -> tuple[str, str]:
    folder = Path(build_tiny_model(scratch / name, spread=0.03, **SIZES, **MODELS[name]))
    examples, indices, cores = dataset(), np.arange(BATCH_SIZE), len(os.sched_getaffinity(0))
    batch, objective = [examples[n] for n in indices], CrossEntropy(examples.answer_lengths[:, 0])
    costs = CostModel(folders.read_architecture(folder), "float32", True, ADAPTER)
    hardware = Hardware("cpu", "cpu", 1, 1, 16 * 10**9, 0, 0, cores)
    plan = next(candidate_plans(costs, Workload((examples,), examples, BATCH_SIZE, 1000), hardware, None))

    frozen, rng = models.load(folder, "float32"), np.random.RandomState(0)
    trained = models.init_adapters(frozen, ADAPTER, np.asarray(0, np.uint32))
    trained = jax.tree.map(lambda x: x + rng.normal(0, 0.01, x.shape).astype(np.float32), trained)
    (adapter := scratch / f"{name}-adapter").mkdir()
    folders.write_trained(adapter, models.to_hf_weights(trained), ADAPTER)
    inputs = update.GradientInputs([], objective.loss, objective.loss_inputs(indices), answers=1)

    def step() -> tuple[float, float]:
        start, packed = time.perf_counter(), inputs._replace(micro_batches=pack(batch, plan.training))
        gradient = jax.block_until_ready(update.accumulate_gradients(frozen, trained, packed, plan))
        return time.perf_counter() - start, objective.metrics(indices, gradient.logprobs)["loss"]

    seconds, loss = min(step() for _ in range(1 + rounds))
    job = (
        str(folder),
        str(adapter),
        [(each.prompt.tolist(), each.answers[0].tolist()) for each in batch],
        rounds,
    )
    quiet = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command = with_fast_mkl([peer_python, "-c", PEER], scratch)
    output = subprocess.check_output(command, input=json.dumps(job).encode(), env=quiet)
    their_seconds, their_loss, way = json.loads(output)
    assert abs(loss - their_loss) < 1e-3, (loss, their_loss)

    def megabytes(length: int) -> str:
        long = replace(plan, recomputes=True, training=(Shape(1, length, 256, shared=False),))
        return f"{update.precompile(frozen, trained, inputs, long) / 1e6:,.0f} MB"

    tokens = sum(len(each.prompt) + each.scored for each in batch)
    return (
        f"| {name} | {costs.model.parameters / 1e6:.0f}M | {tokens:,} | {seconds:.2f} s | "
        f"{their_seconds:.2f} s ({way}) | {their_seconds / seconds:.2f} |",
        f"| {name} | {' | '.join(map(megabytes, LENGTHS))} |",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer_python")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3, help="each side's best of these counts (3)")
    args = parser.parse_args()
    if not FOR_ALL.items() <= os.environ.items():  # Huge pages are asked for when a process starts.
        os.execve(sys.executable, sys.orig_argv, os.environ | FOR_ALL)
    with tempfile.TemporaryDirectory() as scratch, devices.use_mesh():
        rows = [measure(name, Path(scratch), args.peer_python, args.rounds) for name in args.model]
    times, memory = zip(*rows, strict=True)
    print(
        "| Model | Weights | Tokens | Stepwell | transformers with PEFT | Ratio |", "|---" * 6 + "|", sep="\n"
    )
    print(*times, "", f"| Model | {' | '.join(f'{n:,} tokens' for n in LENGTHS)} |", sep="\n")
    print("|---" * (1 + len(LENGTHS)) + "|", *memory, sep="\n")


if __name__ == "__main__":
    main()
