"""Decides what counts as a secret, and masks secrets in records and logs.

A secret is known by its name (`hf_token`), by its shape (`hf_...`), or by being given. A tokenizer's
`pad_token` and a 40-digit git commit are not secrets.
"""

import functools
import itertools
import os
import re
from collections.abc import Iterable
from typing import Any

MASK = "[secret]"
NAME_PATTERN = (
    r"(?:api[._-]?key|access[._-]?key(?:[_-]id)?|secret(?:[_-]?key)?|private[_-]?key|password|passwd"
    r"|(?:hf|hub|api|auth|access|session|bearer|github|gh|slack|wandb)[_-]?token|wandb[_-]?key)"
)
# The login in a URL, and the tokens of well-known services.
VALUE_PATTERN = (
    r'(?<=://)[^\s/:@"]*:[^\s/@"]+(?=@)'
    r"|\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gh[pousr]_\w{30,}|wandb_v1_\w{20,}|A[KS]IA[A-Z0-9]{16}\b)"
)
_SECRET_NAME = re.compile(
    rf"(?:(?:^|[^a-z]){NAME_PATTERN}|(?:hf|hub|auth|api|access)[._-]token|(?:^-*|\.)token)$", re.IGNORECASE
)
_SECRET_VALUE = re.compile(VALUE_PATTERN, re.ASCII)
# The values of these variables are left out of hashes, so a change here reruns finished steps.
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_?KEY|ACCESS_KEY)$", re.IGNORECASE)
_SECRET_ARGUMENT = re.compile(r"^(-*[\w.-]+)=.+", re.DOTALL)
_MIN_GUESSED_LENGTH = 8  # Masking a short value that only looks secret would mangle ordinary words.

_SERVICES = "hf|hub|huggingface|wandb|openai|anthropic|github|gh|gitlab|slack"
# Names that hold a secret whatever their value, written as `_words` writes them.
_CERTAIN = re.compile(
    rf"(^|_)(api_?key|access_?key(_id)?|secret(_?key)?|pass(word|wd|phrase)|connection_string"
    rf"|({_SERVICES}|private|auth|account|license|signing|encryption)_?key"
    rf"|({_SERVICES}|api|o?auth|access|session|bearer|refresh|bot|sas)_?token)$"
)
# `ACME_TOKEN` and `ACME_KEY` may be secrets, and `EOS_TOKEN` and `SORT_KEY` are not.
_POSSIBLE = re.compile(r"(^|_)(token|key|pass|pwd|pat|auth|authorization|credentials?|cookie)$")
_ORDINARY = re.compile(
    r"(^|_)((eos|bos|eot|eod|pad|padding|unk|sep|cls|mask|stop|start|end|special|image|video|audio|think"
    r"|prefix|suffix|answer|per)_token|(sort|cache|group|partition|primary|public|hash|data|dataset|s3|object"
    r"|run|rng|prng|text|prompt|label|metric|model|config)_key)$"
)
_CREDENTIAL = re.compile(r"(?![/~.])(?=.*\d)(?=.*[A-Za-z])[\w.~+/=:-]{16,}", re.ASCII)


def is_secret_variable(name: str, value: str | None) -> bool:
    """Whether an environment variable holds a secret, by its name or its value's shape. None means unset."""
    words = _words(name)
    if _CERTAIN.search(words) or (value and _SECRET_VALUE.search(value)):
        return True
    is_possible = _POSSIBLE.search(words) and not _ORDINARY.search(words)
    return bool(is_possible and value and _CREDENTIAL.fullmatch(value))


def _words(name: str) -> str:
    """Write `--api-key`, `apiKey` and `API.KEY` alike, as `api_key`."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()


def declared_values(names: Iterable[str]) -> list[str]:
    return sorted(filter(None, map(os.environ.get, names)), key=len, reverse=True)


def apparent_values() -> list[str]:
    """The values of the environment variables that are named like secrets."""
    names = [name for name in os.environ if _SECRET_VARIABLE.search(name)]
    return [value for value in declared_values(names) if len(value) >= _MIN_GUESSED_LENGTH]


def mask(value: Any, secrets: list[str]) -> Any:
    """Mask each of `secrets` wherever it occurs in a JSON value."""
    if not secrets:
        return value
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, MASK)
        return value
    if isinstance(value, dict):
        return {mask(key, secrets): mask(item, secrets) for key, item in value.items()}
    return [mask(item, secrets) for item in value] if isinstance(value, list | tuple) else value


def scrub(value: Any, secrets: list[str]) -> Any:
    """Mask `secrets` in a JSON value, and also whatever has the name or the shape of a secret."""
    if isinstance(value, str):
        if "=" in value and (argument := _SECRET_ARGUMENT.match(value)) and is_secret_name(argument[1]):
            return f"{argument[1]}={MASK}"
        return _SECRET_VALUE.sub(MASK, mask(value, secrets))
    if isinstance(value, dict):
        return {
            scrub(key, secrets): MASK
            if isinstance(item, str) and is_secret_name(key)
            else scrub(item, secrets)
            for key, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [
            MASK if _is_named_secret(before, item, len(value) == 2) else scrub(item, secrets)
            for before, item in itertools.pairwise([None, *value])
        ]
    return value


def _is_named_secret(before: object, item: object, is_pair: bool) -> bool:
    """Whether `item` follows a secret's name, as in `["api_key", "abc"]` or `[..., "--api-key", "abc"]`."""
    if not (isinstance(before, str) and isinstance(item, str)):
        return False
    is_pair &= before != "token"  # More likely a setting, such as ["token", "sentence"].
    return (is_pair or before.startswith("-")) and is_secret_name(before)


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None
