import enum
from dataclasses import dataclass, field
from typing import Any, Literal

import pytest

from executor import Artifact, Resources, Source, UsageError
from executor.config.overrides import override


class Mode(enum.Enum):
    FAST = "fast"
    SLOW = "slow"


@dataclass(frozen=True)
class Adapter:
    rank: int = 8
    alpha: float | None = None


@dataclass(frozen=True)
class Config:
    lr: float = 1e-5
    steps: int | None = 10
    name: str = "a"
    flag: bool = False
    tags: tuple[str, ...] = ()
    sizes: list[int] = field(default_factory=list)
    data: str | Artifact | dict[str, str] | None = None
    file: Source | None = None
    mode: Mode = Mode.FAST
    decay: Literal["cosine", "none"] | None = None
    adapter: Adapter | None = Adapter(rank=64, alpha=32.0)
    resources: Resources = Resources(cpus=4)
    extra: Any = None


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("lr", "1e-4", 0.0001),
        ("lr", "1", 1.0),
        ("steps", "010", 10),
        ("steps", "1e3", 1000),
        ("steps", "null", None),
        ("name", "007", "007"),
        ("name", "no", "no"),
        ("name", "[draft]", "[draft]"),
        ("flag", "True", True),
        ("flag", "no", False),
        ("tags", "abc", ("abc",)),
        ("tags", "[007, no]", ("007", "no")),
        ("sizes", "[1, 2]", [1, 2]),
        ("data", "a.json", "a.json"),
        ("data", "{val: b.json}", {"val": "b.json"}),
        ("file", "a.json", Source("a.json")),
        ("mode", "slow", Mode.SLOW),
        ("decay", "none", "none"),
        ("adapter", "null", None),
        ("adapter", "{rank: 4}", Adapter(4, 32.0)),
        ("extra", "[1, 1e-4, 007, '2']", [1, 1e-4, "007", "2"]),
    ],
)
def test_text_becomes_what_its_field_says(key, text, value):
    decoded = getattr(override(Config(), {key: text}), key)
    assert (decoded, type(decoded)) == (value, type(value))


def test_a_nested_key_keeps_the_other_fields():
    config = override(Config(), {"adapter.rank": "4", "resources.accelerator": "H100:4"})
    assert config.adapter == Adapter(rank=4, alpha=32.0)
    assert config.resources == Resources(cpus=4, accelerator="H100:4")


def test_null_drops_the_keys_below_it_unless_they_come_later():
    assert override(Config(), {"adapter.rank": "4"}, {"adapter": "null"}).adapter is None
    assert override(Config(), {"adapter": "null", "adapter.rank": "4"}).adapter is None
    assert override(Config(), {"adapter": "null"}, {"adapter.rank": "4"}).adapter == Adapter(rank=4)


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("lr", "fast", "lr: expected a number, but got 'fast'"),
        ("lr", "null", "expected a number"),
        ("steps", "1.5", "expected a whole number or null"),
        ("mode", "medium", "one of FAST, SLOW"),
        ("tags", "a,b", r"in brackets, as in \[a,b\]"),
        ("adapter.rnak", "1", "adapter.rnak: Adapter has no field 'rnak'. Did you mean 'rank'"),
        ("rank", "1", "Did you mean 'adapter.rank'"),
        ("lr.x", "1", "has no fields"),
        ("resources.memory", "16", "give a unit"),
    ],
)
def test_a_wrong_override_names_the_key_and_the_fix(key, text, message):
    with pytest.raises(UsageError, match=message):
        override(Config(), {key: text})
