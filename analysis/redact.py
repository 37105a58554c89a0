"""Keeps e-mail addresses and keys out of archives and reports.

A secret is known by the name that it is kept under (`hf_token`), by its shape (`hf_...`), or by being
given. A tokenizer's `pad_token` and a 40-digit git commit are not secrets.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

REMOVED = "[removed]"

_NAME = (
    r"(?:api[_-]?key|access[_-]?key(?:[_-]id)?|secret(?:[_-]?key)?|private[_-]?key|password|passwd"
    r"|(?:hf|hub|api|auth|access|session|bearer|github|gh|slack|wandb)[_-]?token|wandb[_-]?key)"
)
_SECRET_NAME = re.compile(rf"(?:^|[^a-z]){_NAME}$|(?:^|\.)(?:token|e-?mail)$", re.IGNORECASE)
_SECRET_TEXT = re.compile(
    r"(?<=://)[^\s/:@\"']{0,100}:[^\s/@\"']{1,200}(?=@)"
    r"|(?<![\w.+-])(?!git@)[\w.+-]{1,64}@(?:[A-Za-z0-9-]{1,63}\.){1,8}(?!(?:png|jpg|json)\b)[A-Za-z]{2,24}\b"
    r"|\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gh[pousr]_\w{30,}|wandb_v1_\w{20,}|A[KS]IA[A-Z0-9]{16}\b)"
    rf"|(?i:(?P<name>{_NAME}(?:[\"']?\s?[=:]\s?[\"']|=|: |\",\s*\"(?![\w-]+\":)))"
    r"(?=[\w+/.-]*\d)[\w+/.-]{12,}(?![\w(]))",
    re.ASCII,
)


def redact_text(text: str, secrets: Collection[str] = ()) -> str:
    for secret in secrets:
        text = text.replace(secret, REMOVED)
    return _SECRET_TEXT.sub(lambda found: (found["name"] or "") + REMOVED, text)


def redact(value: Any, secrets: Collection[str] = ()) -> Any:
    """A copy of a JSON value without its secrets."""
    if isinstance(value, str):
        return redact_text(value, secrets)
    if isinstance(value, list):
        return [redact(item, secrets) for item in value]
    if isinstance(value, dict):
        return {k: REMOVED if _is_secret(k, v) else redact(v, secrets) for k, v in value.items()}
    return value


def secrets_in(value: Any) -> Iterator[str]:
    """The values that a config keeps under secret names, to be taken out of the run's files too."""
    if isinstance(value, dict):
        for key, item in value.items():
            if _is_secret(key, item) and len(item) >= 6:
                yield item
            yield from secrets_in(item)


def _is_secret(key: str, value: Any) -> bool:
    return isinstance(value, str) and bool(value) and bool(_SECRET_NAME.search(key))
