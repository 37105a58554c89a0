"""GRPO over several turns: a wrong capital gets a hint and another try, and earlier success scores higher.

It is sized for a laptop, and uses the model-written `capitals.jsonl`.
"""

from pathlib import Path

from executor import main
from posttrain import GrpoConfig, Holdout, Lora, grpo


class Quiz:
    """One episode. `start` is given the columns of its row."""

    def start(self, answer: str) -> None:
        self.city, self.tries, self.solved = answer, 0, False

    def reply(self, said: str) -> str | None:
        self.tries, self.solved = self.tries + 1, self.city in said
        return None if self.solved else f"No. It starts with {self.city[: 2 * self.tries]!r}. Try again."

    def score(self) -> float:
        return 1 / self.tries if self.solved else 0.0


DEFAULT = GrpoConfig(
    train_data=str(Path(__file__).with_name("capitals.jsonl")),
    holdout=Holdout(fraction=0.2),
    environment=Quiz,
    max_turns=3,
    max_tokens=24,
    episode_tokens=128,
    batch_size=4,
    steps=12,
    eval_every=6,
    lr=2e-4,
    adapter=Lora(rank=16),
)

if __name__ == "__main__":
    main(grpo, DEFAULT)
