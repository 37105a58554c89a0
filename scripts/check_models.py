"""Holds every family of model against transformers, and Stepwell's exports against transformers and PEFT.

    scripts/run python scripts/check_models.py PEER_PYTHON [--model FOLDER] [--record]

PEER_PYTHON is the interpreter of another environment, with torch, transformers and peft. Without --model,
tiny random models are used, with no square weight and with windows shorter than the text.

Before training, it compares log-probs and greedy answers. Then, in place of training, every trainable weight
is moved at random, which shows a swapped axis more surely. The logits of that policy, with its adapters
unmerged, are held against those of each folder that `export` writes. --record notes what transformers gave
for the tests, which run without it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from posttrain.nn import attention, devices, logprobs, models  # isort: skip  (keeps JAX offline)

import equinox as eqx
import jax
import numpy as np

from executor import Source
from posttrain import Lora, export
from posttrain.hf import folders
from tests.posttrain_tests import tiny
from tests.posttrain_tests.greedy import greedy_answers
from tests.posttrain_tests.stand_in import Bench

TOLERANCE = 1e-3
PAIRS = tiny.probe_pairs()
PROBES = [(PAIRS[n].prompt.tolist(), [side.tolist() for side in PAIRS[n].answers]) for n in range(len(PAIRS))]
TEXT = PROBES[-1][0] + PROBES[-1][1][0]

PEER = f"""
import json, sys, torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

def load(folder):
    # Only the eager kernel caps Gemma 2's attention.
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")

def logits(model, tokens):
    return model(input_ids=torch.tensor([tokens])).logits[0]

def logprob(model, prompt, answer):
    each = logits(model, prompt + answer)[len(prompt) - 1 : -1].log_softmax(-1)
    return round(each[range(len(answer)), answer].sum().item(), 5)

def greedy(model, prompt):
    tokens = list(prompt)
    for _ in range({tiny.GREEDY_TOKENS}):
        tokens.append(logits(model, tokens)[-1].argmax().item())
    return tokens[len(prompt):]

def exported(base, folder):
    assert AutoTokenizer.from_pretrained(folder).chat_template
    model = PeftModel.from_pretrained(load(base), folder) if folder.endswith("adapter") else load(folder)
    return logits(model, {TEXT}).tolist()

torch.set_grad_enabled(False)
found = {{}}
for name, (base, exports) in json.load(sys.stdin).items():
    model = load(base)
    found[name] = dict(
        logprobs=[[logprob(model, prompt, side) for side in sides] for prompt, sides in {PROBES}],
        greedy=[greedy(model, prompt) for prompt, _ in {PROBES}],
        **{{kind: exported(base, folder) for kind, folder in exports.items()}},
    )
json.dump(found, sys.stdout)
"""


@eqx.filter_jit
def logits_of(frozen: models.PyTree, trained: models.PyTree) -> jax.Array:
    model, positions = models.assemble(frozen, trained, "float32"), np.arange(len(TEXT))[None]
    context = attention.explicit(
        positions, positions, np.tri(len(TEXT), dtype=bool)[None], model.architecture
    )
    return model.logits(model(np.array([TEXT]), context)[0])[0]


def ours(folder: Path, bench: Bench) -> tuple[dict, dict[str, str]]:
    """What Stepwell computes, and the folders that it exports."""
    found, exports, rng = {}, {}, np.random.RandomState(0)
    found["greedy"] = greedy_answers(folder)
    with devices.use_mesh():
        base = models.load_cached(folder, "float32")
        found["logprobs"] = logprobs.score_set(None, base, PAIRS, tiny.execution_plan())
        for kind, adapter in [("LoRA", Lora(rank=6, alpha=9)), ("full", None)]:
            frozen = base if adapter else None
            start = models.init_adapters(base, adapter, np.asarray(0, np.uint32)) if adapter else base
            trained = jax.tree.map(lambda x: x + rng.normal(0, 0.01, x.shape).astype(np.float32), start)
            run = Path(tempfile.mkdtemp(dir=bench.folder))
            folders.write_trained(run, models.to_hf_weights(trained), adapter)
            for written in sorted(bench(export(Source(folder), Source(run))).path.iterdir()):
                exports[f"{kind} {written.name}"] = str(written)
                found[f"{kind} {written.name}"] = logits_of(frozen, trained)
    return found, exports


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer_python")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--model", help="a Hugging Face folder")
    choice.add_argument("--record", action="store_true")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        cases = (
            {args.model: args.model}
            if args.model
            else {
                name: tiny.build_tiny_model(f"{scratch}/{name}", **how) for name, how in tiny.FAMILIES.items()
            }
        )
        found, jobs = {}, {}
        for name, folder in cases.items():
            found[name], exports = ours(Path(folder).resolve(), Bench(scratch))
            jobs[name] = os.path.abspath(folder), exports
        quiet = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        command = [args.peer_python, "-c", PEER]
        theirs = json.loads(
            subprocess.check_output(command, input=json.dumps(jobs).encode(), cwd=scratch, env=quiet)
        )

    worst = 0.0
    for name, values in found.items():
        gaps = {kind: float(np.abs(np.subtract(values[kind], theirs[name][kind])).max()) for kind in values}
        print(f"{name}: " + ", ".join(f"{kind} {gap:.1e}" for kind, gap in gaps.items()))
        worst = np.max([worst, *gaps.values()])
    if args.record:
        lines = (
            f'"{name}": {json.dumps({x: each[x] for x in ("logprobs", "greedy")})}'
            for name, each in theirs.items()
        )
        Path(tiny.__file__).with_name("transformers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return 0 if worst < TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
