"""LoRA-DPO on a small chat model, sized so that a whole sweep runs on a laptop.

`friendly_answers.jsonl` is model-written: 120 short questions, each with a friendly and a rude answer that
state the same fact. A fifth of it is held out, which leaves 12 steps of 8 pairs.
"""

from pathlib import Path

from posttrain import DpoConfig, Holdout, Lora, Pipeline, dpo

DEFAULT = DpoConfig(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    train_data=str(Path(__file__).with_name("friendly_answers.jsonl")),
    holdout=Holdout(fraction=0.2),
    adapter=Lora(rank=64, alpha=64),
    beta=0.1,
    batch_size=8,
    epochs=1,
)


def build(config: DpoConfig = DEFAULT) -> Pipeline:
    return dpo(config)
