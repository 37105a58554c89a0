"""The names by which the first release chose to put a file's content in a command's hash.

Observation decides what a program reads, so no result is right or stale because of these patterns. They only
keep finished commands under the hashes that they have. Never change or extend them.
"""

import re

_KIND = r"([-_]?(data|file|path|dir|set|to|json))?[=:]?$"
_OUTPUT = re.compile(r"(^|[-_.])(o|out|output|save|log|results?|metrics)([-_]?(file|path|dir|to|json))?=?$")
_WRITTEN = re.compile(r"(^|[-_.])(out|output|save|dump|write|logs?|cache|results?|metrics)($|[-_.=:])")
_CONFIG = re.compile(rf"(^|[-_.])(configs?|cfg|conf|args|h?params|settings|recipe|deepspeed){_KIND}|^@$")
_DATA = re.compile(
    rf"(^|[-_.])(data|dataset|input|corpus|vocab|pairs|train|val|valid|validation|eval|test){_KIND}"
)
_DATA_SUFFIXES = ("csv", "tsv", "jsonl", "txt", "parquet", "arrow", "npy", "npz")


def is_output(flag: str) -> bool:
    return bool(_OUTPUT.search(flag.lower()))


def is_config(flag: str, path: str = "") -> bool:
    return _says(_CONFIG, flag) or (path.lower().endswith(".json") and _says(_CONFIG, _stem(path)))


def is_data(flag: str, path: str) -> bool:
    has_a_data_suffix = path.lower().rpartition(".")[2] in _DATA_SUFFIXES
    return _says(_DATA, flag) or (
        has_a_data_suffix and not _WRITTEN.search(flag) and _says(_DATA, _stem(path))
    )


def _says(role: re.Pattern[str], name: str) -> bool:
    return bool(role.search(name.lower())) and not _WRITTEN.search(name.lower())


def _stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0]
