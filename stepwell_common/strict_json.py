"""Writes JSON that any parser accepts, which Python's bare `NaN` and `Infinity` are not."""

import json
import math
from collections.abc import Callable
from typing import Any


def strict_json(
    document: Any, indent: int | None = 2, non_finite: Callable[[float], Any] = json.dumps
) -> str:
    """Serialize `document`. By default NaN and the infinities become the strings that W&B uses for them."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(finite, value))
        return non_finite(value) if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(document), indent=indent)
