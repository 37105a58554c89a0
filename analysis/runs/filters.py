"""Filters runs by conditions: `lr=1e-5`, `seed=0,2`, `steps>=100`, `tags!=debug`, `name=lora_*`.

The text is read by the kind of value that the run has, so `1e-5` equals `0.00001` for a number while
`007` stays `007` for a name. A bare pattern is a condition on the run's name.
"""

import json
import math
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from analysis.errors import AnalysisError
from analysis.runs.run import FIELDS, Run
from stepwell_common.numbers import to_float
from stepwell_common.text import suggest

COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
NULLS = ("null", "none", "~", "")


@dataclass(frozen=True)
class Condition:
    key: str
    relation: str
    values: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Condition":
        found = re.fullmatch(r"([^=!<>]+)(==|!=|<=|>=|=|<|>)(.*)", text, re.DOTALL)
        if found is None:
            return cls("run.name", "=", (text.strip(),))
        key, relation, value = (part.strip() for part in found.groups())
        if relation in COMPARISONS and _float(value) is None:
            raise AnalysisError(f"In {text!r}, {relation} needs a number after it.")
        return cls("tags" if key == "tag" else key, relation.replace("==", "="), (value,))

    @property
    def alternatives(self) -> set[str]:
        """Each value, both whole and split at its commas."""
        return {part.strip() for text in self.values for part in (text, *text.split(","))}

    def matches(self, run: Run) -> bool:
        if (value := run.get(self.key)) is None and self.key not in run.config:
            value = run.final.get(self.key)
        if self.relation in COMPARISONS:
            value = _float(value) if isinstance(value, str | int | float) else None
            return value is not None and COMPARISONS[self.relation](value, float(self.values[0]))
        candidates = [value, *value] if isinstance(value, list) else [value]
        texts = self.alternatives
        return any(_matches(item, text) for item in candidates for text in texts) == (self.relation == "=")

    def __str__(self) -> str:
        return f"{self.key.removeprefix('run.')}{self.relation}{','.join(self.values)}"


type Filter = tuple[Condition, ...]  # all must hold


def _matches(value: Any, text: str) -> bool:
    if value is None:
        return text.lower() in NULLS
    if isinstance(value, bool):
        return text.lower() in (("true", "yes") if value else ("false", "no"))
    if isinstance(value, int | float):
        wanted = _float(text)
        return text == "*" or (wanted is not None and math.isclose(value, wanted, rel_tol=1e-12))
    shown = value if isinstance(value, str) else json.dumps(value)
    return shown == text or fnmatchcase(shown, text)


def _float(value: str | float) -> float | None:
    try:
        return to_float(value)
    except ValueError:
        return None


def check_keys(runs: Sequence[Run], conditions: Iterable[Condition], by: Iterable[str] = ()) -> None:
    """Refuse a key that no run has, since a typo would otherwise match all runs, or none."""
    known = {key for run in runs for key in run.config} | {*FIELDS, *(f"run.{name}" for name in FIELDS)}
    metrics = {name for run in runs for name in run.final}
    for key in [*by, *(condition.key for condition in conditions if condition.key not in metrics)]:
        if key not in known and not any(name.startswith(f"{key}.") for name in known):
            choices = (name for name in known if not name.startswith("run."))
            raise AnalysisError(f"No run has the config key {key!r}. {suggest(key, choices)}")
