"""The rewards of scripts/bench_grpo.py. Both trainers call these same functions."""


def correct(completions: list[list[dict]], answer: list[str], **_: object) -> list[float]:
    return [0.5 * (city in said[0]["content"]) for said, city in zip(completions, answer, strict=True)]


def stops(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [0.5 * (len(ids) < 24) for ids in completion_ids]


def varied(completion_ids: list[list[int]], **_: object) -> list[float]:
    """Keeps answers long, and differs within every group, so that no backward pass can be left out."""
    return [len(set(ids)) / 128 + sum(ids) % 101 / 1e4 for ids in completion_ids]
