"""Fine-tunes a model on friendly answers, then runs DPO from that model, and samples from both.

It is sized for a laptop. The data is that of tune_lora/, which is model-written: fine-tuning imitates the
chosen side, and DPO sets it against the rejected one. Both hold out the same prompts.
Override any field: `sft_then_dpo.py model=Qwen/Qwen3-0.6B dpo.beta=0.2 sft.steps=12`.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from executor import main, setting
from posttrain import DpoConfig, Lora, Pipeline, Sampling, SftConfig, dpo, sft

DATA = str(Path(__file__).with_name("tune_lora") / "friendly_answers.jsonl")
SMALL = {"train_data": DATA, "adapter": Lora(rank=16), "steps": 4, "eval_every": 4}
PROMPTS = ("What is the capital of Kenya?", "How many days has a leap year?", "Who painted the Mona Lisa?")


@dataclass(frozen=True)
class Config:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    sft: SftConfig = setting(SftConfig(**SMALL, lr=1e-3))
    dpo: DpoConfig = setting(
        DpoConfig(**SMALL, lr=5e-4, prompts=PROMPTS, sampling=Sampling(16, temperature=0))
    )


def build(config: Config) -> dict[str, Pipeline]:
    tuned = sft(replace(config.sft, model=config.model))
    return {"sft": tuned, "dpo": dpo(replace(config.dpo, model=tuned.export))}


if __name__ == "__main__":
    main(build, Config())
