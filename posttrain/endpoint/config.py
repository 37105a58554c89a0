"""`Endpoint`: where a served model is, what it is, and what it costs."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from executor import UsageError, setting
from posttrain.settings import check, positive


@dataclass(frozen=True)
class Endpoint:
    """A model behind an OpenAI-compatible API. `key_env` names the environment variable that has the key.

    `model`, `parameters` and `revision` are hashed. Without a `revision`, the URL is hashed in its place,
    since two servers may give one name to different weights. Prices are dollars per million tokens.
    """

    url: str = field(metadata={"identity": False})
    model: str
    key_env: str | None = setting(None, identity=False)
    revision: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)  # More fields for each request; None drops one.
    input_price: float | None = setting(None, identity=False)
    output_price: float | None = setting(None, identity=False)
    concurrency: int = setting(16, identity=False)
    timeout: float = setting(120.0, identity=False)
    retries: int = setting(6, identity=False)
    hashed_url: str | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # Neither message repeats the value, which may be the key itself.
        if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", str(self.url)):
            raise UsageError("An endpoint's url must be like http://host:8000/v1, with no login or query.")
        if not (self.key_env is None or re.fullmatch(r"[A-Za-z_]\w*", self.key_env)):
            raise UsageError("key_env must be the name of an environment variable, and not the key itself.")
        check(
            not self.url.rstrip("/").endswith("/completions"), "url", self.url, "the API's root, such as /v1"
        )
        check(bool(self.model), "model", self.model, "the name that the server has for it")
        positive(self, "concurrency", "timeout")
        for name in ("input_price", "output_price", "retries"):
            check(0 <= (getattr(self, name) or 0) < math.inf, name, getattr(self, name), "0 or more")
        both = (self.input_price is None) == (self.output_price is None)
        check(both, "Each of input_price and output_price", None, "set if the other is")
        object.__setattr__(self, "hashed_url", None if self.revision else self.url.rstrip("/"))

    @property
    def secrets(self) -> list[str]:
        """The `secrets` option of a step that calls it."""
        return [self.key_env] if self.key_env else []

    def usd(self, input_tokens: int, output_tokens: int) -> float | None:
        if self.input_price is None or self.output_price is None:
            return None
        return (self.input_price * input_tokens + self.output_price * output_tokens) / 1e6
