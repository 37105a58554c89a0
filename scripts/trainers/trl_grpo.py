"""Runs `grpo.json` with TRL's GRPOTrainer, and leaves `result.json`.

With `cases`, it replays Stepwell's rollouts and saves each update's gradient. Otherwise it samples its own,
and is timed: in float32, with SDPA, no gradient checkpointing, and a whole rollout in one call of `generate`.
"""

import json
import runpy
import time
from itertools import pairwise
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Clock(TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.marks = [time.perf_counter()]

    def on_step_end(self, *_, **__):
        self.marks.append(time.perf_counter())


class SaveGradients(TrainerCallback):
    def __init__(self, name: str):
        self.name = name

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        gradients = {
            name.removeprefix("base_model.model.").replace(".default", ""): weight.grad.contiguous()
            for name, weight in model.named_parameters()
            if weight.grad is not None
        }
        save_file(gradients, f"{self.name}-{state.global_step}.safetensors")


def train(job: dict, settings: dict, rows: list[dict], **more) -> list[dict]:
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    base = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32, attn_implementation="sdpa")
    if "adapter" in job:
        model = PeftModel.from_pretrained(base, job["adapter"], is_trainable=True)
    else:
        lora = LoraConfig(
            task_type="CAUSAL_LM", r=job["rank"], lora_alpha=job["rank"], target_modules="all-linear"
        )
        model = get_peft_model(base, lora)
    config = GRPOConfig(
        "trl",
        **job["settings"] | settings,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        dataloader_pin_memory=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data = Dataset.from_list([row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows])
    trainer = GRPOTrainer(model, args=config, processing_class=tokenizer, train_dataset=data, **more)
    trainer.train()
    return [row for row in trainer.state.log_history if "loss" in row]


def replay(job: dict, name: str, settings: dict, rollouts: list[dict]) -> list[float]:
    remaining = iter(rollouts)
    history = train(
        job,
        settings,
        [{"prompt": "unused"}] * 64,
        rollout_func=lambda prompts, trainer: next(remaining),
        reward_funcs=lambda recorded_reward, **_: recorded_reward,
        callbacks=[SaveGradients(name)],
    )
    return [row["loss"] for row in history]


def timed(job: dict) -> dict:
    functions, clock = runpy.run_path(job["rewards_file"]), Clock()
    history = train(
        job, {}, job["rows"], reward_funcs=[functions[n] for n in job["rewards"]], callbacks=[clock]
    )
    return {
        "seconds": [end - start for start, end in pairwise(clock.marks)],
        "rewards": [row["reward"] for row in history],
        "lengths": [row["completions/mean_length"] for row in history],
    }


if __name__ == "__main__":
    job = json.loads(Path("grpo.json").read_text())
    if "cases" in job:
        torch.set_num_threads(1)  # For a tiny model, threads only wait for each other.
        result = {name: replay(job, name, *case) for name, case in job["cases"].items()}
    else:
        result = timed(job)
    Path("result.json").write_text(json.dumps(result))
