"""Teaches a small model with GRPO to name a capital and then stop, which it often fails to do.

It is sized for a laptop. `capitals.jsonl` is model-written: 50 questions, of which a fifth is held out.
Override any field: `grpo_capitals.py lr=1e-4 loss=dr_grpo`.
"""

from pathlib import Path

from executor import main
from posttrain import GrpoConfig, Holdout, Lora, Pipeline, grpo

MAX_TOKENS = 24


def correct(completions: list[list[dict]], answer: list[str], **_: object) -> list[float]:
    return [float(city in said[0]["content"]) for said, city in zip(completions, answer, strict=True)]


def stops(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [float(len(ids) < MAX_TOKENS) for ids in completion_ids]


DEFAULT = GrpoConfig(
    train_data=str(Path(__file__).with_name("capitals.jsonl")),
    holdout=Holdout(fraction=0.2),
    rewards=(correct, stops),
    reward_weights=(0.5, 0.5),
    batch_size=4,
    group_size=8,
    max_tokens=MAX_TOKENS,
    steps=20,
    lr=2e-4,
    adapter=Lora(rank=16),
)


def build(config: GrpoConfig = DEFAULT) -> Pipeline:
    return grpo(config)


if __name__ == "__main__":
    main(build, DEFAULT)
