"""Decides which config keys are random seeds, so that sweeps and rankings average over the same ones."""

import re

_SEED = re.compile(r"(^|[._-])seed$")


def is_seed(key: str, value: object) -> bool:
    """Whether a key is `seed` or ends like `data_seed`. A switch such as `fix_seed: true` is a setting."""
    return not isinstance(value, bool) and key.endswith("seed") and _SEED.search(key) is not None
