"""Distils SmolLM2-360M into SmolLM2-135M, on the student's own answers.

It is sized for a laptop, and uses the model-written questions in `capitals.jsonl`. To learn from a served
model, give `teacher=Endpoint(url="http://host:8000/v1", model="big")`.
"""

from pathlib import Path

from executor import main
from posttrain import DistillConfig, Holdout, Lora, distill

DEFAULT = DistillConfig(
    teacher="HuggingFaceTB/SmolLM2-360M-Instruct",
    train_data=str(Path(__file__).with_name("capitals.jsonl")),
    holdout=Holdout(fraction=0.2),
    batch_size=8,
    group_size=2,
    max_tokens=24,
    steps=20,
    eval_every=10,
    lr=2e-4,
    adapter=Lora(rank=16),
)

if __name__ == "__main__":
    main(distill, DEFAULT)
