"""YAML with its scalars left as text, and with the line of everything remembered.

YAML's own guesses are wrong for experiments: `1e-4` is a string to it, `no` is false and `010` is 8.
"""

from pathlib import Path
from typing import Any

import yaml

from executor.config.overrides import OverrideError, Quoted
from executor.errors import UsageError

MAX_BYTES = 4 * 2**20
MAX_VALUES = 1_000_000  # With aliases written out, since a few lines of them can stand for billions.
MAX_DEPTH = 32


class RawDict(dict[str, Any]):
    line: int
    lines: dict[str, int]


class RawList(list[Any]):
    lines: list[int]


class YamlError(UsageError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")
        self.line, self.problem = line, problem


def read_yaml(file: Path) -> Any:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise UsageError(
                f"{file} is larger than the limit of {MAX_BYTES // 2**20} MiB. Is it the right file?"
            )
        return _parse(file.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    except YamlError as error:
        raise UsageError(f"{file}, {error}") from None


def parse_value(text: str, key: str) -> Any:
    try:
        return _parse(text)
    except YamlError as error:
        raise OverrideError(key, f"{text!r} is not a list or mapping in YAML: {error.problem}") from None


def _parse(text: str | bytes) -> Any:
    try:
        return _Converter().convert(yaml.compose(text, yaml.SafeLoader), depth=0)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = " ".join(filter(None, [error.context, error.problem]))
        fix = "Indent with spaces." if "\\t" in problem else "Check indentation, brackets and quotes."
        raise YamlError(line, f"{problem}. {fix}") from None
    except yaml.YAMLError as error:
        raise YamlError(1, f"{str(error).splitlines()[0]}. Save it as UTF-8 text.") from None
    except RecursionError:
        raise YamlError(1, f"it is nested more than {MAX_DEPTH} deep.") from None


class _Converter:
    def __init__(self) -> None:
        self._values = 0

    def convert(self, node: yaml.Node | None, depth: int) -> Any:
        if node is None:
            return None
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            limit = f"more than {MAX_VALUES:,} values, or more than {MAX_DEPTH} levels"
            raise YamlError(_line(node), f"with its aliases written out this has {limit}.")
        if isinstance(node, yaml.ScalarNode):
            return Quoted(node.value) if node.style else node.value or None
        if isinstance(node, yaml.SequenceNode):
            items = RawList(self.convert(item, depth + 1) for item in node.value)
            items.lines = list(map(_line, node.value))
            return items
        return self._mapping(node, depth)

    def _mapping(self, node: yaml.Node, depth: int) -> RawDict:
        mapping = RawDict()
        mapping.line, mapping.lines = _line(node), {}
        own: set[str] = set()
        for key_node, value_node in node.value:
            key, value = key_node.value, self.convert(value_node, depth + 1)
            if not isinstance(key, str):
                raise YamlError(_line(key_node), "a key must be text. Put quotes around a value with { or [.")
            if key == "<<":
                for parent in value if isinstance(value, list) else [value]:
                    if not isinstance(parent, RawDict):
                        raise YamlError(_line(key_node), "<< takes a mapping, or a list of them.")
                    for inherited in [name for name in parent if name not in mapping]:
                        mapping[inherited], mapping.lines[inherited] = (
                            parent[inherited],
                            parent.lines[inherited],
                        )
            elif key in own:
                raise YamlError(
                    _line(key_node), f"{key!r} is already set on line {mapping.lines[key]}. Remove one."
                )
            else:
                own.add(key)
                mapping[key], mapping.lines[key] = value, _line(key_node)
        return mapping


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1
