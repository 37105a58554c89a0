"""Shows that transformers and PEFT load Stepwell's exports and compute the logits that Stepwell does.

    scripts/run python scripts/check_export.py PEER_PYTHON [--model NAME]

PEER_PYTHON is the interpreter of another environment, with torch, transformers and peft. Without --model,
tiny random models are used, with tied and untied embeddings and no square weight. In place of training, every
trainable weight is moved at random, which shows a swapped axis more surely. The logits of that policy, with
its adapters unmerged, are then held against those of each folder that `export` writes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from executor import Artifact, Context, Resources, run, step
from posttrain import Lora, export
from posttrain.hub import model_artifact

TOLERANCE = 1e-3
CHAT = [{"role": "user", "content": "red cat, blue dog?"}, {"role": "assistant", "content": "sun please"}]

PEER = f"""
import sys
import numpy as np, torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

base, folder, out = sys.argv[1:]
if folder.endswith("adapter"):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), folder)
else:
    model = AutoModelForCausalLM.from_pretrained(folder)
tokens = AutoTokenizer.from_pretrained(folder).apply_chat_template({CHAT!r}, return_dict=True)["input_ids"]
with torch.no_grad():
    np.save(out, model(input_ids=torch.tensor([tokens])).logits[0].numpy())
"""


@step
def moved_at_random(ctx: Context, model: Artifact, adapter: Lora | None) -> dict:
    """Leaves what a training step leaves, and the policy's logits."""
    from posttrain.compute import devices, models  # isort: skip  (first, as it switches off calls to clouds)

    import haliax as hax
    import jax
    from levanter.layers.attention import AttentionMask

    from posttrain import folders
    from posttrain.data.chat import Chat

    tokens = Chat(model.path).tokenizer.apply_chat_template(CHAT)["input_ids"]
    rng = np.random.RandomState(0)
    with devices.on_devices():
        base = models.load(model.path, "vanilla", "float32")
        frozen = base if adapter else None
        start = models.new_adapters(base, adapter, np.asarray(0, np.uint32)) if adapter else base
        trained = jax.tree.map(lambda x: x + rng.normal(0, 0.01, x.shape).astype(np.float32), start)
        before, after = (
            models.assemble(frozen, weights, "float32")(
                hax.named(np.array(tokens), "position"), AttentionMask.causal()
            ).array
            for weights in (start, trained)
        )
        folders.write_trained(ctx.out, models.to_tensors(frozen, trained), adapter)
    np.save(ctx.out / "logits.npy", after)
    return {"base": str(model.path), "moved": float(np.abs(after - before).max())}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer_python")
    parser.add_argument("--model", help="a Hub name or a folder")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        cases = {}
        for name, location in (
            {args.model: args.model} if args.model else tiny_models(Path(scratch))
        ).items():
            model = model_artifact(location)
            for kind, adapter in [("LoRA", Lora(rank=6, alpha=9)), ("full", None)]:
                policy = moved_at_random(model, adapter).options(resources=Resources(accelerator="any"))
                cases[f"{name}, {kind}"] = [policy, export(model=model, run=policy)]

        differences = []
        for name, (policy, exported) in run(cases, store=f"{scratch}/store").items():
            for folder in exported.result["folders"]:
                theirs = f"{scratch}/theirs.npy"
                command = [
                    args.peer_python,
                    "-c",
                    PEER,
                    policy.result["base"],
                    exported.path / folder,
                    theirs,
                ]
                subprocess.run(command, check=True, cwd=scratch, env=os.environ | {"HF_HUB_OFFLINE": "1"})
                differences.append(np.abs(np.load(theirs) - np.load(policy.path / "logits.npy")).max())
                moved = policy.result["moved"]
                print(f"{name}, {folder}/: logits moved by {moved:.1e} and differ by {differences[-1]:.1e}")
    return 0 if all(difference < TOLERANCE for difference in differences) else 1


def tiny_models(folder: Path) -> dict[str, str]:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tests.posttrain_tests.tiny import build_tiny_model

    return {name: build_tiny_model(folder / name, tied=name == "tied") for name in ("tied", "untied")}


if __name__ == "__main__":
    sys.exit(main())
