"""Removes secrets and e-mail addresses from what goes into archives and reports."""

import functools
import re
from collections.abc import Collection, Iterator
from typing import Any

from stepwell_common.secret_patterns import has_no_shape, is_secret_setting, may_name_a_secret
from stepwell_common.secrets import mask_text

REMOVED = "[removed]"

_EMAIL_KEY = re.compile(r"(?:^|\.)e-?mail$", re.IGNORECASE)
_EMAIL = re.compile(
    r"(?<![\w.+-])(?!git@)[\w.+-]{1,64}@(?:[A-Za-z0-9-]{1,63}\.){1,8}(?!(?:png|jpg|json)\b)[A-Za-z]{2,24}\b",
    re.ASCII,
)


def redact_text(text: str, secrets: Collection[str] = ()) -> str:
    if secrets or not has_no_shape(text):
        text = mask_text(text, secrets, REMOVED)
    return _EMAIL.sub(REMOVED, text) if "@" in text else text


def redact(value: Any, secrets: Collection[str] = ()) -> Any:
    """Copy a JSON value without its secrets."""
    if isinstance(value, str):
        return redact_text(value, secrets)
    if isinstance(value, list):
        return [redact(item, secrets) for item in value]
    if isinstance(value, dict):
        if {int, float}.issuperset(map(type, value.values())):  # As most rows of a history.
            return dict(value)
        return {k: REMOVED if _is_secret(k, v) else redact(v, secrets) for k, v in value.items()}
    return value


def secret_values(value: Any) -> Iterator[str]:
    """Find a config's values under secret names, so that the run's files can be redacted too."""
    if isinstance(value, dict):
        for key, item in value.items():
            if _is_secret(key, item) and len(item) >= 6:
                yield item
            yield from secret_values(item)


def _is_secret(key: str, value: Any) -> bool:
    if not (isinstance(value, str) and value and _is_suspect(key)):
        return False
    return is_secret_setting(key, value) or _EMAIL_KEY.search(key) is not None


@functools.lru_cache(maxsize=4096)
def _is_suspect(key: str) -> bool:
    return may_name_a_secret(key) or _EMAIL_KEY.search(key) is not None
