"""Trains each loss in `losses.json` with TRL, from one adapter on one order of pairs."""

import json
from pathlib import Path

import torch
from datasets import Dataset
from peft import PeftModel
from torch.utils.data import SequentialSampler
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer


class OrpoOnAnswers(ORPOTrainer):
    """TRL's ORPO, but with its cross-entropy on the chosen answer only. TRL's own includes the prompt."""

    def concatenated_forward(self, model, batch):
        *found, _ = super().concatenated_forward(model, batch)
        lengths = (batch["chosen_labels"] != -100).sum(dim=1)
        return *found, -(found[0] * lengths).sum() / lengths.sum()


TRAINERS = {
    "dpo": (DPOTrainer, DPOConfig),
    "cpo": (CPOTrainer, CPOConfig),
    "orpo": (ORPOTrainer, ORPOConfig),
    "orpo on answers": (OrpoOnAnswers, ORPOConfig),
}


def train(job: dict, trainer: str, settings: dict) -> list[float]:
    trainer_class, config_class = TRAINERS[trainer]
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    tokenizer.pad_token = tokenizer.eos_token
    if trainer != "dpo":  # These add an EOS unless the answer ends in one, so name the answers' last token.
        tokenizer.eos_token = tokenizer.tokenize("\n")[0]
    base = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    config = config_class(
        "trl",
        **job["shared"] | settings,
        lr_scheduler_type="cosine",
        gradient_checkpointing=False,
        remove_unused_columns=trainer == "dpo",
        bf16=False,
        use_cpu=True,
        dataloader_pin_memory=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    model = PeftModel.from_pretrained(base, job["adapter"], is_trainable=True)
    run = trainer_class(
        model, args=config, processing_class=tokenizer, train_dataset=Dataset.from_list(job["rows"])
    )
    run._get_train_sampler = lambda *_: SequentialSampler(run.train_dataset)
    run.train()
    return [row["loss"] for row in run.state.log_history if "loss" in row]


if __name__ == "__main__":
    torch.set_num_threads(1)  # For a tiny model, threads only wait for each other.
    job = json.loads(Path("losses.json").read_text())
    curves = {name: train(job, *case) for name, case in job["cases"].items()}
    Path("curves.json").write_text(json.dumps(curves))
