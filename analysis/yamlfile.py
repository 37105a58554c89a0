"""Reads the YAML of report files and gates files, keeping every value as the text that was typed.

YAML's own guesses (`1e-5` is text, `no` is false, `010` is 8) never apply: whoever asks for a value
says what it must be. Each value knows its line, so every message can name it.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import yaml

from analysis.errors import AnalysisError, nearest

MAX_BYTES = 1_000_000


@dataclass(frozen=True)
class Entry:
    node: yaml.Node
    path: Path

    def error(self, message: str) -> AnalysisError:
        return AnalysisError(f"{self.path}, line {self.node.start_mark.line + 1}: {message}")

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    def fields(self, allowed: Collection[str] | None = None) -> dict[str, "Entry"]:
        """A mapping. With `allowed`, its keys are a fixed set, and those that are left empty are dropped."""
        if not self.is_mapping:
            raise self.error("expected `key: value` lines here.")
        inherited: dict[str, Entry] = {}
        fields: dict[str, Entry] = {}
        for key_node, value_node in self.node.value:
            key, value = Entry(key_node, self.path), Entry(value_node, self.path)
            name = key.text() if allowed is None else key.text().lower().replace("-", "_")
            if name == "<<":
                for parent in value.items():
                    if any(k.value == "<<" for k, _ in parent.node.value if parent.is_mapping):
                        raise key.error("`<<` can take only a mapping that has no `<<` of its own.")
                    inherited = parent.fields(allowed) | inherited
            elif name in fields:
                raise key.error(f"{name!r} is given twice. Keep one.")
            elif allowed is not None and name not in allowed:
                raise key.error(f"unknown key {name!r}. {nearest(name, allowed)}")
            elif allowed is None or not value_node.tag.endswith(":null"):
                fields[name] = value
        return inherited | fields

    def items(self) -> list["Entry"]:
        """A list. A single value is a list of one."""
        nodes = self.node.value if isinstance(self.node, yaml.SequenceNode) else [self.node]
        return [Entry(node, self.path) for node in nodes]

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            raise self.error("expected a single value here.")
        return str(self.node.value).strip()

    def texts(self) -> tuple[str, ...]:
        return tuple(item.text() for item in self.items())

    def number(self, suffix: str = "") -> float:
        try:
            value = float(self.text().removesuffix(suffix))
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or not self.text().endswith(suffix):
            raise self.error(f"expected a number such as 2.5{suffix}, not {self.text()!r}.")
        return value

    def flag(self) -> bool:
        if (value := yaml.SafeLoader.bool_values.get(self.text().lower())) is None:
            raise self.error(f"expected true or false, not {self.text()!r}.")
        return value


def read_yaml(path: Path) -> Entry:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise AnalysisError(f"{path} is over the limit of {MAX_BYTES:,} bytes. Is it the right file?")
        node = yaml.compose(path.read_bytes(), Loader=yaml.SafeLoader)
    except OSError as error:
        raise AnalysisError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise AnalysisError(f"{path}, line {line}: not valid YAML: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise AnalysisError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise AnalysisError(f"{path} is nested too deeply.") from error
    if node is None:
        raise AnalysisError(f"{path} is empty.")
    return Entry(node, path)
