"""Trains one tiny random model on the same batches here and with two other trainers, and compares the losses.

    scripts/run python scripts/check_training.py PEER_PYTHON [--only trl|levanter]

PEER_PYTHON is the interpreter of another environment, with torch, transformers, peft and trl. TRL's
DPOTrainer gets Stepwell's starting adapter, and Levanter's own `train_dpo` trains all the weights. Each peer
tokenizes the chats itself, and is given them in the order of Stepwell's batches.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tests.conftest  # noqa: F401  (keeps this process and the peers away from outside hosts)
from posttrain import DpoConfig, dpo
from posttrain.schedule import Schedule
from tests.posttrain_tests import tiny
from tests.posttrain_tests.histories import curve
from tests.posttrain_tests.stand_in import Bench

TOLERANCE = 1e-3
# Levanter finds the answer only by generation markers.
TEMPLATE = tiny.CHATML.replace(
    "{{ m.content }}<|im_end|>\n",
    "{% set said = m.content + '<|im_end|>\\n' %}{% if m.role == 'assistant' %}"
    "{% generation %}{{ said }}{% endgeneration %}{% else %}{{ said }}{% endif %}",
).replace("{{ m.role }}\n", "{{ m.role + '\\n' }}")

TRL = """
import json, sys, torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

job = json.load(sys.stdin)
base = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)

class InOrder(DPOTrainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)

trainer = InOrder(
    model=PeftModel.from_pretrained(base, job["adapter"], is_trainable=True),
    processing_class=AutoTokenizer.from_pretrained(job["model"]),
    train_dataset=Dataset.from_list(job["rows"]),
    args=DPOConfig(
        "out", per_device_train_batch_size=job["batch_size"], max_steps=job["steps"], beta=job["beta"],
        learning_rate=job["lr"], lr_scheduler_type="cosine", warmup_steps=0, max_grad_norm=1.0,
        weight_decay=job["weight_decay"], bf16=False, use_cpu=True, gradient_checkpointing=False,
        logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True,
    ),
)
trainer.train()
json.dump([row["loss"] for row in trainer.state.log_history if "loss" in row], open("losses.json", "w"))
"""

LEVANTER = """
import json, logging, os, sys
import draccus
from levanter.main import train_dpo

job, losses = json.load(sys.stdin), {}
with open("chats.jsonl", "w") as file:
    for row in job["rows"]:
        print(json.dumps({side: row["prompt"] + row[side] for side in ("chosen", "rejected")}), file=file)

class Losses(logging.Handler):
    def emit(self, record):
        event = json.loads(record.getMessage())
        if "train/loss" in event.get("metrics", {}):
            losses[event["step"]] = event["metrics"]["train/loss"]

logging.getLogger("levanter.json_logger").addHandler(Losses())
chats = {"type": "preference_chat", "chat_template": job["template"]}
source = {"type": "url", "train_urls": [os.path.abspath("chats.jsonl")], "format": chats}
train_dpo.main(draccus.decode(train_dpo.TrainDpoConfig, {
    "data": {
        "tokenizer": job["model"], "cache_dir": os.path.abspath("cache"), "shuffle": False,
        "mixture_block_size": job["batch_size"], "components": {"pairs": {"source": source, "format": chats}},
    },
    "model": {"type": "llama", "reference_checkpoint": job["model"], "tokenizer": job["model"]},
    "initialize_from_hf": job["model"], "use_hf_model_config": True, "train_seq_len": 64,
    "reference": {"type": "separate", "model_path": job["model"]},
    "validation_split_fraction": None, "beta": job["beta"],
    "optimizer": {
        "learning_rate": job["lr"], "lr_schedule": "cosine", "warmup": 0, "min_lr_ratio": 0.0,
        "beta2": 0.999, "max_grad_norm": 1.0, "weight_decay": job["weight_decay"],
    },
    "trainer": {
        "train_batch_size": job["batch_size"], "num_train_steps": job["steps"], "require_accelerator": False,
        "tracker": {"type": "json_logger"}, "distributed": {"initialize_jax_distributed": False},
        "checkpointer": {"base_path": os.path.abspath("checkpoints")},
        "log_jaxprs": False, "log_xla_hlo": False,
    },
}))
json.dump([losses[step] for step in sorted(losses)], open("losses.json", "w"))
"""


def compare(name: str, command: list[str], config: DpoConfig, bench: Bench) -> bool:
    train, pairs = (
        dpo(config).train,
        [json.loads(line) for line in Path(config.train_data).read_text().splitlines()],
    )
    schedule = Schedule(train.arguments["training"], len(pairs))
    rows = [
        {
            part: [{"role": "user" if part == "prompt" else "assistant", "content": text}]
            for part, text in pairs[n].items()
        }
        for step in range(1, schedule.steps + 1)
        for n in schedule.batch(step)
    ]
    job = {
        field: getattr(config, field)
        for field in ("model", "batch_size", "steps", "beta", "lr", "weight_decay")
    }
    job |= {"rows": rows, "template": TEMPLATE}
    if config.adapter:  # A run with no learning rate ends with the adapter that it started with.
        job["adapter"] = str(bench(dpo(replace(config, lr=0, steps=1)).export).path / "adapter")
    ours = [loss for _, loss in curve(bench(train).history, "train/loss")]

    folder = Path(tempfile.mkdtemp(dir=bench.folder))
    offline = {"WANDB_MODE": "disabled", "MARIN_PREFIX": str(folder)}
    peer = subprocess.run(
        command, input=json.dumps(job), text=True, cwd=folder, env=os.environ | offline, capture_output=True
    )
    if peer.returncode:
        sys.exit(peer.stderr)
    theirs = json.loads((folder / "losses.json").read_text())

    print(f"\nstep  Stepwell  {name}")
    for step, (our, their) in enumerate(zip(ours, theirs, strict=True), 1):
        print(f"{step:4}  {our:.6f}  {their:.6f}")
    gaps = [abs(our - their) for our, their in zip(ours, theirs, strict=True)]
    print(f"The largest difference from {name} is {max(gaps):.1e}.")
    return all(gap < TOLERANCE for gap in gaps)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer_python")
    parser.add_argument("--only", choices=["trl", "levanter"])
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        config = replace(
            tiny.tiny_config(scratch),
            # Levanter's Llama takes a head to be the width over the number of heads.
            model=tiny.build_tiny_model(f"{scratch}/peer", template=TEMPLATE, head_dim=8),
            val_data=tiny.write_rows(f"{scratch}/val.jsonl", tiny.tiny_pairs(4, seed=1)),
            lm_eval=None,
            steps=20,
            warmup=0,
        )
        checks = {
            "trl": ("TRL", [args.peer_python, "-c", TRL], replace(config, weight_decay=0.1)),
            "levanter": (
                "Levanter",
                [sys.executable, "-c", LEVANTER],
                replace(config, adapter=None, lr=1e-3),
            ),
        }
        bench = Bench(scratch)
        agreed = [compare(*check, bench) for name, check in checks.items() if args.only in (None, name)]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
