"""Trains one tiny random model on the same batches here and with two other trainers, and compares the losses.

    scripts/run python scripts/check_training.py PEER_PYTHON [--only trl|levanter]

PEER_PYTHON is the interpreter of another environment, with torch, transformers, peft and trl. TRL's
DPOTrainer gets Stepwell's starting adapter, and Levanter's own `train_dpo` trains all the weights. Each peer
tokenizes the chats itself, and is given them in the order of Stepwell's batches.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tests.conftest  # noqa: F401  (keeps this process and the peers away from outside hosts)
from posttrain import DpoConfig, dpo
from posttrain.data.chat import load_tokenizer
from posttrain.planning.schedule import Schedule
from scripts.trainers import Job, marked_template, peer_command, run_peer
from tests.posttrain_tests import tiny
from tests.posttrain_tests.histories import curve
from tests.posttrain_tests.stand_in import Bench

TOLERANCE = 1e-3


def compare(name: str, python: str, config: DpoConfig, bench: Bench) -> bool:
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
    folder = Path(tempfile.mkdtemp(dir=bench.folder))
    job = Job(
        model=config.model,
        train=tiny.write_rows(folder / "batches.jsonl", rows),
        members=[(config.lr, config.seed)],
        batch_size=config.batch_size,
        steps=config.steps,
        beta=config.beta,
        weight_decay=config.weight_decay,
        shuffle=False,
        micro_batch=config.batch_size // 2,
        length=64,
        template=marked_template(load_tokenizer(Path(config.model))),
    )
    if config.adapter:  # A run with no learning rate ends with the adapter that it started with.
        job = replace(job, adapter=str(bench(dpo(replace(config, lr=0, steps=1)).export).path / "adapter"))
    ours = [loss for _, loss in curve(bench(train).history, "train/loss")]
    [member], _ = run_peer(peer_command(name, python), job, folder)
    theirs = member.losses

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
            model=tiny.build_tiny_model(f"{scratch}/peer", head_dim=8),
            val_data=tiny.write_rows(f"{scratch}/val.jsonl", tiny.tiny_pairs(4, seed=1)),
            lm_eval=None,
            steps=20,
            warmup=0,
        )
        checks = {
            "trl": ("TRL", args.peer_python, replace(config, weight_decay=0.1)),
            "levanter": ("Levanter", sys.executable, replace(config, adapter=None, lr=1e-3)),
        }
        bench = Bench(scratch)
        agreed = [compare(*check, bench) for name, check in checks.items() if args.only in (None, name)]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
