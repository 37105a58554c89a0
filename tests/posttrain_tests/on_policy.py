"""Tasks that a tiny random model can learn from its own answers."""

import json
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer, normalizers

from posttrain import DistillConfig, GrpoConfig, Holdout, Lora
from tests.posttrain_tests.tiny import CHATML, TURN_END, build_tiny_model, tiny_pairs, write_rows

MAX_TOKENS = 6


def low_ids(completion_ids, limit, **_):
    """The share of an answer's tokens that lie below the row's limit."""
    return [sum(token < n for token in ids) / len(ids) for ids, n in zip(completion_ids, limit, strict=True)]


def only_on_the_first_host(completions):
    import jax

    assert jax.process_index() == 0
    return [None] * len(completions)


class Echo:
    """Says each answer's length back, for as many turns as the row asks."""

    def start(self, turns):
        self.left, self.said = turns, []
        return f"You have {turns} turns."

    async def reply(self, answer):
        self.left, self.said = self.left - 1, [*self.said, answer]
        return f"That was {len(answer)}." if self.left else None

    def score(self):
        return len("".join(self.said))


def prompt_rows(count=24, seed=0):
    pairs = tiny_pairs(count, seed)
    return [{"prompt": pair["prompt"], "limit": 160, "turns": 2 + n % 2} for n, pair in enumerate(pairs)]


def stopping_model(folder, **changes):
    """A random model stops once in 160 tokens. This one has so many stop tokens that most answers end."""
    model = build_tiny_model(folder, **changes)
    Path(model, "generation_config.json").write_text(
        json.dumps({"eos_token_id": [TURN_END, *range(200, 250)]})
    )
    return model


def grpo_config(folder):
    return GrpoConfig(rewards=[low_ids], **_shared(Path(folder)))


def distill_config(folder):
    teacher = build_tiny_model(Path(folder) / "teacher", seed=1, template="<s>" + CHATML)
    return replace(DistillConfig(teacher=teacher, **_shared(Path(folder))), steps=40, eval_every=40)


def other_tokenizer(folder):
    """A model with no merges, and other ids for the same special tokens."""
    model = Path(build_tiny_model(folder, seed=1))
    saved = json.loads((model / "tokenizer.json").read_text())
    vocab = saved["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    saved["model"]["merges"] = []
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.save(str(model / "tokenizer.json"))
    return str(model)


def _shared(folder):
    return {
        "model": stopping_model(folder / "student"),
        "train_data": write_rows(folder / "prompts.jsonl", prompt_rows()),
        "holdout": Holdout(fraction=0.25),
        "adapter": Lora(rank=6, alpha=9),
        "lr": 2e-2,
        "batch_size": 4,
        "group_size": 8,
        "max_tokens": MAX_TOKENS,
        "steps": 8,
        "lm_eval": None,
    }
