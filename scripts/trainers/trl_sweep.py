"""Runs `job.json` with TRL's DPOTrainer or SFTTrainer.

The reference is scored once for all members. Each batch is sorted and cut into micro-batches, which gives the
same gradient with less padding; that counts on a file that is in order of length.

`torch.compile` is off unless asked for. On short pairs and one core, compiling took about 100 CPU seconds,
and made a step at most 6% faster.
"""

import json
import random
import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

from datasets import Dataset
from peer import serve
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, set_seed
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer


class Clock(TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.marks = [time.perf_counter()]

    def on_step_end(self, *_, **__):
        self.marks.append(time.perf_counter())


def read(file: str | None) -> Dataset | None:
    return file and Dataset.from_list([json.loads(line) for line in Path(file).read_text().splitlines()])


def new_model(job: SimpleNamespace, seed: int) -> PeftModel:
    base = AutoModelForCausalLM.from_pretrained(job.model, dtype=job.precision, attn_implementation="sdpa")
    if job.compile:  # Layers and members share the code, and so do all lengths.
        for layer in base.model.layers:
            layer.compile(dynamic=True)
    if job.adapter:
        return PeftModel.from_pretrained(base, job.adapter, is_trainable=True)
    set_seed(seed)
    lora = LoraConfig(
        task_type="CAUSAL_LM", r=job.rank, lora_alpha=job.rank, target_modules=job.target_modules
    )
    return get_peft_model(base, lora)


def shuffled(pairs: Dataset, batch_size: int, seed: int) -> Dataset:
    order = random.Random(seed).sample(range(len(pairs)), len(pairs))
    batches = (order[start : start + batch_size] for start in range(0, len(order), batch_size))
    return pairs.select([number for batch in batches for number in sorted(batch)])


def train(job: SimpleNamespace, tokenizer, sets: dict, lr: float, seed: int) -> dict:
    """The first member to train replaces `sets` by copies with tokens and the reference's log-probs."""
    folder, clock = Path(f"lr{lr}_seed{seed}").absolute(), Clock()
    is_dpo, scored = job.method == "dpo", "ref_chosen_logps" in sets["train_dataset"].column_names
    dpo = partial(DPOConfig, beta=job.beta, precompute_ref_log_probs=not scored)
    settings = (dpo if is_dpo else SFTConfig)(
        str(folder),
        seed=seed,
        learning_rate=lr,
        lr_scheduler_type="cosine",
        warmup_steps=0,
        max_grad_norm=1.0,
        weight_decay=job.weight_decay,
        max_steps=job.steps,
        per_device_train_batch_size=job.micro_batch,
        per_device_eval_batch_size=job.micro_batch,
        gradient_accumulation_steps=job.batch_size // job.micro_batch,
        train_sampling_strategy="sequential",
        max_length=None,
        gradient_checkpointing=job.recompute,
        bf16=job.precision == "bfloat16",
        use_cpu=True,
        dataloader_pin_memory=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = (DPOTrainer if is_dpo else SFTTrainer)(
        model=new_model(job, seed), args=settings, processing_class=tokenizer, callbacks=[clock], **sets
    )
    sets.update(train_dataset=trainer.train_dataset, eval_dataset=trainer.eval_dataset)
    if (
        is_dpo
    ):  # TRL's own cache of these columns is keyed by the adapter, so it would miss for each new seed.
        trainer.precompute_ref_logps = True
    if job.shuffle:
        trainer.train_dataset = shuffled(trainer.train_dataset, job.batch_size, seed)
    trainer.train()

    held_out = trainer.eval_dataset
    member = {
        "losses": [row["loss"] for row in trainer.state.log_history if "loss" in row],
        "seconds": [end - start for start, end in pairwise(clock.marks)],
        "held_out_loss": held_out and trainer.evaluate()["eval_loss"],
        "reference_margin": None,
        "exports": [],
    }
    if held_out and is_dpo:
        member["reference_margin"] = mean(x["ref_chosen_logps"] - x["ref_rejected_logps"] for x in held_out)
    elif held_out:
        member["scored_tokens"] = sum(label != -100 for x in held_out for label in x["labels"])
    if job.export:
        member["exports"] = adapter, merged = str(folder / "adapter"), str(folder / "merged")
        trainer.save_model(adapter)
        trainer.model.merge_and_unload().save_pretrained(merged)
        tokenizer.save_pretrained(merged)
    return member


def sweep(job: SimpleNamespace) -> Iterator[dict]:
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    sets = {"train_dataset": read(job.train), "eval_dataset": read(job.held_out)}
    return (train(job, tokenizer, sets, lr, seed) for lr, seed in job.members)


if __name__ == "__main__":
    serve(sweep, ["trl", "transformers", "peft", "torch"])
