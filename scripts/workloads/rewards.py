"""A reward for GRPO."""


def length(completions, **_):
    return [float(len(completion[0]["content"])) for completion in completions]
