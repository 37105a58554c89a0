"""Recognises secrets by their names (`hf_token`) and by their shapes (`hf_...`, a URL's signature).

A tokenizer's `pad_token`, a `sort_key` and a 40-digit git commit are not secrets.
"""

import functools
import re
from collections.abc import Iterator

_SERVICES = "hf|hub|huggingface|wandb|openai|anthropic|azure|together|mistral|github|gh|gitlab|slack"
# These three match names as `_words` writes them.
_SECRET_NAME = re.compile(
    r"(^|_)(api_?key|access_?key(_?id)?|secret(_?key)?|pass(word|wd|phrase)|pgpassword|connection_string"
    rf"|({_SERVICES}|private|auth|account|license|signing|encryption)_?key"
    rf"|({_SERVICES}|api|o?auth|access|session|bearer|refresh|security)_?token)$"
)
_POSSIBLE_NAME = re.compile(r"(^|_)(token|pass|pwd|pat|auth|authorization|credentials?|cookie)$|_key$")
_ORDINARY_NAME = re.compile(
    r"(^|_)((eos|bos|eot|eod|pad|padding|unk|sep|cls|mask|stop|start|end|special|image|video|audio|think"
    r"|prefix|suffix|answer|page|per)_token|(sort|cache|group|partition|primary|public|hash|data|dataset|s3"
    r"|object|run|rng|prng|text|prompt|label|metric|model|config)_key)$"
)
# One word with a long run of mixed letters and digits in it, or a UUID.
_RANDOM = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{12}|[\da-f]{8}(-[\da-f]{4}){3}-", re.IGNORECASE)
_WORD = re.compile(r"(?![/~.])[\w.~+/=:-]{12,4096}", re.ASCII)
_DIGEST = re.compile(r"[\da-f]+")

# In each of these, group 1 is the secret. Each starts with a literal, which keeps the search of a log quick.
_TOKEN = re.compile(
    r"(hf_[A-Za-z\d]{30,}|sk-[\w-]{0,200}?[A-Za-z\d]{20}[\w-]*|sk_live_\w{20,}|gh[pousr]_\w{30,}|gsk_\w{40,}"
    r"|github_pat_\w{30,}|glpat-[\w-]{20,}|wandb_v1_\w{20,}|xox[abeprs]-[\w-]{20,}|xai-\w{40,}"
    r"|A[KS]IA[A-Z\d]{16}\b|AIza[\w-]{35}|ya29\.[\w-]{30,}|eyJ[\w-]{10,500}\.eyJ[\w-]{10,}\.[\w-]{10,})",
    re.ASCII,
)
# What may stand before a token: anything but the start of its word. An escape or a colour code is not that.
_BEFORE_TOKEN = re.compile(r"(^|\W|\\[nrt]|\[[\d;]*m|%[\dA-F]{2})\Z", re.ASCII)
_KEY_START = r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
_KEY_BODY = r"(?:[A-Za-z\d+/=\r\n]|\\[rn])"
UNFINISHED_KEY = re.compile(rf"{_KEY_START}{_KEY_BODY}*+\Z".encode())
_IN_CONTEXT = [
    re.compile(rf"{_KEY_START}({_KEY_BODY}{{40,}})"),
    re.compile(r"""://([^\s/:@"']*:(?![$<{*\[]|(?i:pass|password|pwd)@)[^\s/@"]+)@"""),
]
# These are matched against text in lower case.
_IN_LOWER_CASE = [
    re.compile(
        r"[?&](?:amp;)?(?:x-(?:amz|goog)-(?:signature|credential|security-token)|signature|sig|token)="
        r"([\w%+/=.~-]{12,})"
    ),
    re.compile(r"bearer ((?=[\w+/.~-]{0,64}\d)[\w+/.~-]{16,}=*)"),
    re.compile(r"""authorization["']?: ?["']?(?:basic|token) ([\w+/.~-]{12,}=*)"""),
]
# `api_key: "..."`, `--api-key ...` and `'--api-key', '...'`, but not `api_key=load_key_2()`.
_ASSIGNED = re.compile(
    r"(?P<ending>key(?:_id)?|token|secret|passw(?:or)?d)"
    r"""(?P<sign>\\?["']? ?[=:] ?\\?["']|=|: |["'],\s{0,16}["'](?![\w-]+":)| )"""
    r"(?P<value>(?=[\w+/.~-]{0,64}\d)[\w+][\w+/.~-]{10,}+=*+)(?!\()"
)
_NAME_BEFORE = re.compile(r"[\w.-]*\Z", re.ASCII)
_MAX_NAME_LENGTH = 40
_MIN_LENGTH = 12  # No shorter text can match.


@functools.lru_cache(maxsize=4096)
def _words(name: str) -> str:
    """Write `--api-key`, `apiKey` and `API.KEY` alike, as `api_key`."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Whether whatever has this name is a secret, as with `wandb_key` and `DB_PASSWORD`."""
    return len(name) < 200 and _SECRET_NAME.search(_words(name)) is not None


@functools.lru_cache(maxsize=4096)
def _is_possible_name(name: str) -> bool:
    return len(name) < 200 and _POSSIBLE_NAME.search(_words(name)) is not None


def is_named_secret(name: str, value: str) -> bool:
    """Whether `value` is a secret, given its name. Under a name such as `ACME_TOKEN`, it must look random."""
    if is_secret_name(name):
        return True
    if not (_is_possible_name(name) and _WORD.fullmatch(value)):
        return False
    words = _words(name)
    is_lookup_key = words.endswith("_key") and ("/" in value or (name.islower() and _DIGEST.fullmatch(value)))
    return bool(_RANDOM.search(value)) and not (is_lookup_key or _ORDINARY_NAME.search(words))


def is_secret_setting(name: str, value: str) -> bool:
    """Like `is_named_secret`, for a config or a flag, where a plain `token` is a secret too."""
    return bool(value) and may_name_a_secret(name) and (_is_token(name) or is_named_secret(name, value))


@functools.lru_cache(maxsize=4096)
def may_name_a_secret(name: str) -> bool:
    return _is_token(name) or is_secret_name(name) or _is_possible_name(name)


def _is_token(name: str) -> bool:
    return name.lstrip("-").rpartition(".")[2].lower() == "token"


def has_no_shape(text: str) -> bool:
    """Whether `text` is too short or too plain for a pattern to match, as most of a record's strings are."""
    return len(text) < _MIN_LENGTH or _DIGEST.fullmatch(text) is not None


def secret_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each secret that `text` gives away by itself. They may overlap."""
    if has_no_shape(text):
        return
    for match in _TOKEN.finditer(text):
        if _BEFORE_TOKEN.search(text[max(0, match.start() - 12) : match.start()]):
            yield match.span(1)
    lower = text.encode("ascii", "replace").lower().decode()  # `str.lower` can change the length.
    for patterns, searched in (_IN_CONTEXT, text), (_IN_LOWER_CASE, lower):
        yield from (match.span(1) for pattern in patterns for match in pattern.finditer(searched))
    for match in _ASSIGNED.finditer(lower):
        end, (start, stop) = match.end("ending"), match.span("value")
        [name, *_] = _NAME_BEFORE.findall(text[max(0, end - _MAX_NAME_LENGTH) : end])
        if (match["sign"] != " " or name.startswith("--")) and is_named_secret(name, text[start:stop]):
            yield start, stop
