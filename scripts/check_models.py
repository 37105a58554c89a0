"""Holds every family of model against transformers, and Stepwell's exports against transformers and PEFT.

    scripts/run python scripts/check_models.py PEER_PYTHON [--family NAME...] [--record] [--model FOLDER]

PEER_PYTHON is the interpreter of another environment, with torch, transformers and peft. Without --model,
transformers builds and saves tiny random models, with no square weight and windows shorter than the text.

It compares greedy answers, and the log-probs and gradients of Stepwell's packed rows with those of separate
sequences. Then, in place of training, every trainable weight is moved at random, which shows a swapped axis
more surely. That policy's logits, with its adapters unmerged, are held against those of each folder that
`export` writes, and the adapter's gradients against PEFT's. A gradient's difference is relative to its
largest value. --record only notes what transformers gives, for the tests, which run without it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from posttrain.nn import attention, devices, models  # isort: skip  (keeps JAX offline)

import equinox as eqx
import jax
import numpy as np
from safetensors.numpy import load_file

from executor import Source
from posttrain import Lora, custom_model, export
from posttrain.hf import folders, peft
from posttrain.hf.weights import Weights
from tests.posttrain_tests import probes, tiny
from tests.posttrain_tests.stand_in import Bench

TOLERANCE = 1e-3
CASES = tiny.FAMILIES | {"granite": tiny.GRANITE}
RECORD = Path(tiny.__file__).with_name("transformers.json")
PAIRS = tiny.probe_pairs()
PROBES = [(PAIRS[n].prompt.tolist(), [side.tolist() for side in PAIRS[n].answers]) for n in range(len(PAIRS))]
TEXT = PROBES[-1][0] + PROBES[-1][1][0]

PEER = f"""
import json, shutil, sys, torch, warnings
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, logging

logging.set_verbosity_error()
torch.set_num_threads(1)
warnings.filterwarnings("error", ".*missing adapter keys")

def is_vision(name):
    return any(part in name for part in ("vision_tower", "visual", "multi_modal"))

def load(folder, has_vision=True):
    multimodal = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    # Only the eager kernel caps Gemma 2's attention.
    model, report = (AutoModelForImageTextToText if multimodal else AutoModelForCausalLM).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    odd = [name for name in (*report["missing_keys"], *report["unexpected_keys"])]
    assert not [name for name in odd if has_vision or not is_vision(name)], (folder, odd)
    return model

def save(source, folder):
    shutil.copytree(source, folder)
    load(source, has_vision=False).save_pretrained(folder)

def logits(model, tokens):
    return model(input_ids=torch.tensor([tokens])).logits[0]

def logprobs(model):
    def of(prompt, answer):
        each = logits(model, prompt + answer)[len(prompt) - 1 : -1].log_softmax(-1)
        (total := each[range(len(answer)), answer].sum()).backward()
        return round(total.item(), 5)

    return [[of(prompt, side) for side in sides] for prompt, sides in {PROBES}]

def gradients(model):
    return {{name: each.grad for name, each in model.named_parameters() if each.grad is not None}}

def greedy(model, prompt):
    tokens = list(prompt)
    for _ in range({tiny.GREEDY_TOKENS}):
        tokens.append(logits(model, tokens)[-1].argmax().item())
    return tokens[len(prompt):]

def measure(base, exports, out):
    model = load(base)
    found = dict(logprobs=logprobs(model), greedy=[greedy(model, prompt) for prompt, _ in {PROBES}])
    save_file(gradients(model), out + "/full")
    for kind, folder in exports.items():
        assert AutoTokenizer.from_pretrained(folder).chat_template
        if folder.endswith("adapter"):
            exported = PeftModel.from_pretrained(load(base), folder, is_trainable=True)
            logprobs(exported)
            named = get_peft_model_state_dict(exported, gradients(exported), save_embedding_layers=False)
            save_file(named, out + "/LoRA")
        else:
            exported, original = load(folder), model.state_dict()
            assert type(exported) is type(model)
            assert all(x.equal(original[key]) for key, x in exported.state_dict().items() if is_vision(key))
        found[kind] = logits(exported, {TEXT}).tolist()
    return found

json.dump([globals()[sys.argv[1]](*job) for job in json.load(sys.stdin)], sys.stdout)
"""


@eqx.filter_jit
def logits_of(frozen: models.PyTree, trained: models.PyTree) -> jax.Array:
    model, positions = models.assemble(frozen, trained, "float32"), np.arange(len(TEXT))[None]
    context = attention.explicit(
        positions, positions, np.tri(len(TEXT), dtype=bool)[None], model.architecture
    )
    return model.logits(model(np.array([TEXT]), context)[0])[0]


def in_peft_format(tensors: dict, adapter: Lora, scratch: Path) -> dict:
    peft.write_adapter(scratch, Weights({name: x.shape for name, x in tensors.items()}, tensors.get), adapter)
    return load_file(scratch / peft.ADAPTER_WEIGHTS)


def ours(folder: Path, bench: Bench) -> tuple[dict, dict, dict[str, str]]:
    """What Stepwell computes, its gradients, and the folders that it exports."""
    found, gradients, exports, rng = {}, {}, {}, np.random.RandomState(0)
    found["greedy"] = probes.greedy_answers(folder)
    with devices.use_mesh():
        base = models.load_cached(folder, "float32")
        found["logprobs"], gradients["full"] = probes.logprobs_and_gradients(None, base)
        for kind, adapter in [("LoRA", Lora(rank=6, alpha=9)), ("full", None)]:
            frozen = base if adapter else None
            start = models.init_adapters(base, adapter, np.asarray(0, np.uint32)) if adapter else base
            trained = jax.tree.map(lambda x: x + rng.normal(0, 0.01, x.shape).astype(np.float32), start)
            if adapter:
                _, found_gradients = probes.logprobs_and_gradients(frozen, trained)
                gradients[kind] = in_peft_format(found_gradients, adapter, bench.folder)
            run = Path(tempfile.mkdtemp(dir=bench.folder))
            folders.write_trained(run, models.to_hf_weights(trained), adapter)
            for written in sorted(bench(export(Source(folder), Source(run))).path.iterdir()):
                exports[f"{kind} {written.name}"] = str(written)
                found[f"{kind} {written.name}"] = logits_of(frozen, trained)
    return found, gradients, exports


def relative_gap(ours: dict, theirs: dict) -> float:
    assert ours.keys() == theirs.keys(), sorted(ours.keys() ^ theirs.keys())
    return max(float(abs(ours[name] - each).max() / abs(each).max()) for name, each in theirs.items())


def record(jobs: dict, measured: list[dict]) -> None:
    noted = json.loads(RECORD.read_text())
    for (name, (*_, out)), theirs in zip(jobs.items(), measured, strict=True):
        noted[name] = theirs | {"gradient": probes.sketch(load_file(f"{out}/full")).round(4).tolist()}
    lines = (f'"{name}": {json.dumps(each)}' for name, each in noted.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer_python")
    parser.add_argument("--family", nargs="+", choices=CASES, default=list(CASES))
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--model", help="a Hugging Face folder")
    choice.add_argument("--record", action="store_true")
    args = parser.parse_args()

    def peer(function: str, jobs: list) -> list:
        quiet = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        command = [args.peer_python, "-c", PEER, function]
        return json.loads(subprocess.check_output(command, input=json.dumps(jobs).encode(), env=quiet))

    with tempfile.TemporaryDirectory() as scratch:
        cases = {name: f"{scratch}/{name}" for name in args.family}
        if args.model:
            cases = {args.model: os.path.abspath(args.model)}
        else:
            peer(
                "save",
                [(tiny.build_tiny_model(f"{to}-raw", **CASES[name]), to) for name, to in cases.items()],
            )
        jobs = {name: [folder, {}, tempfile.mkdtemp(dir=scratch)] for name, folder in cases.items()}
        if args.record:
            record(jobs, peer("measure", list(jobs.values())))
            return 0
        results, bench, worst = {}, Bench(scratch), 0.0
        for name, folder in cases.items():
            if family := CASES.get(name, {}).get("family"):
                folder = bench(custom_model(Source(folder), family)).path
            *results[name], jobs[name][1] = ours(Path(folder), bench)
        for name, theirs in zip(jobs, peer("measure", list(jobs.values())), strict=True):
            found, gradients = results[name]
            gaps = {kind: float(np.abs(np.subtract(found[kind], theirs[kind])).max()) for kind in found}
            for kind, each in gradients.items():
                gaps[f"{kind} gradients"] = relative_gap(each, load_file(f"{jobs[name][2]}/{kind}"))
            print(f"{name}: " + ", ".join(f"{kind} {gap:.1e}" for kind, gap in gaps.items()))
            worst = np.max([worst, *gaps.values()])
    return 0 if worst < TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
