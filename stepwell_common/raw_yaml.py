"""Parses YAML with its scalars left as text and its line numbers kept.

YAML's own typing is wrong for experiments: `1e-4` is a string to it, `no` is false and `010` is 8.
"""

from typing import Any

MAX_VALUES = 1_000_000  # With aliases written out, since a few lines of them can stand for billions.
MAX_DEPTH = 32
BOOLEANS = dict.fromkeys(["true", "yes", "on"], True) | dict.fromkeys(["false", "no", "off"], False)
_NULLS = {"null", "Null", "NULL", "None", "none", "~"}


class Quoted(str):
    """Text that was written in quotes, and so is not null, a list or, where a string fits, a number."""


class RawDict(dict[str, Any]):
    lines: dict[str, int]


class RawList(list[Any]):
    lines: list[int]


class YamlError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")
        self.line, self.problem = line, problem


def is_null(raw: Any) -> bool:
    return raw is None or (isinstance(raw, str) and not isinstance(raw, Quoted) and raw in _NULLS)


def parse_yaml(text: str | bytes) -> Any:
    import yaml  # Here, since most launches parse none.

    try:
        return _Converter().convert(yaml.compose(text, yaml.SafeLoader), depth=0)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = " ".join(filter(None, [error.context, error.problem]))
        fix = "Indent with spaces." if "\\t" in problem else "Check indentation, brackets and quotes."
        raise YamlError(line, f"not valid YAML: {problem}. {fix}") from None
    except yaml.YAMLError as error:
        raise YamlError(1, f"{str(error).splitlines()[0]}. Save it as UTF-8 text.") from None
    except RecursionError:
        raise YamlError(1, f"it is nested more than {MAX_DEPTH} deep.") from None


class _Converter:
    def __init__(self) -> None:
        self._values = 0

    def convert(self, node: Any, depth: int) -> Any:
        if node is None:
            return None
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            limit = f"more than {MAX_VALUES:,} values, or more than {MAX_DEPTH} levels"
            raise YamlError(_line(node), f"with its aliases written out this has {limit}.")
        if node.id == "scalar":
            return Quoted(node.value) if node.style else node.value or None
        if node.id == "sequence":
            items = RawList(self.convert(item, depth + 1) for item in node.value)
            items.lines = list(map(_line, node.value))
            return items
        return self._mapping(node, depth)

    def _mapping(self, node: Any, depth: int) -> RawDict:
        mapping = RawDict()
        mapping.lines = {}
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
                        mapping[inherited] = parent[inherited]
                        mapping.lines[inherited] = parent.lines[inherited]
            elif key in own:
                raise YamlError(
                    _line(key_node), f"{key!r} is already set on line {mapping.lines[key]}. Remove one."
                )
            else:
                own.add(key)
                mapping[key], mapping.lines[key] = value, _line(key_node)
        return mapping


def _line(node: Any) -> int:
    return node.start_mark.line + 1
