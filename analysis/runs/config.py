"""Separates a config's settings (its hyperparameters) from its seeds, labels and resources.

Runs may be averaged only if their settings agree. A key that is wrongly taken for a setting splits a
group in plain sight, whereas one wrongly ignored mixes experiments unseen. So the lists here are
narrow (`model.name` is a setting), and `ignore` adds to them.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from analysis.runs.run import Run, flatten
from stepwell_common.seeds import is_seed

type Settings = dict[str, Any]

NOT_A_SETTING = re.compile(
    r"resources(\..*)?|(.*\.)?micro_batch.*"
    r"|(trainer\.)?(name|id|label|tags|notes?|comment|group|description)"
    r"|(.*\.)?(run_name|run_id|exp_name|experiment_name|job_name|job_id|hub_model_id|hostname)"
    r"|(.*\.)?(wandb|tracker)([._].*)?"
    r"|(.*\.)?(output|out|log|logging|run|work|(\w+_)?save)[_-]?(dir|path)|(.*\.)?checkpointer\.\w*base_path"
)
# YAML 1.1 reads 1e-5 as text and 0.00001 as a number, so both are in teams' configs.
_NUMBER_AS_TEXT = re.compile(r"\d+(\.\d*)?e-\d+", re.IGNORECASE)
# Digests that a store keeps beside the config. Runs that differ in one are different experiments.
VERSIONS = ("code", "inputs")
_encode = json.JSONEncoder(sort_keys=True, check_circular=False).encode


def settings(run: Run, ignore: Sequence[str] = ()) -> Settings:
    """Get the config without seeds, labels, resources, `ignore` and null values."""
    return {
        key: value
        for key, value in run.config.items()
        if value is not None and _is_setting(key, isinstance(value, bool), *ignore)
    }


@lru_cache(maxsize=4096)
def _is_setting(key: str, is_switch: bool, *ignore: str) -> bool:
    is_ignored = any(fnmatchcase(key, pattern) or key.startswith(f"{pattern}.") for pattern in ignore)
    return not (is_ignored or is_seed(key, is_switch or None) or NOT_A_SETTING.fullmatch(key))


def versions(run: Run, ignore: Sequence[str] = ()) -> Settings:
    names = (name for name in VERSIONS if run.metadata.get(name) and name not in ignore)
    return {f"{name} version": run.metadata[name] for name in names}


def seeds(run: Run) -> Settings:
    return {key: value for key, value in run.config.items() if is_seed(key, value) and value is not None}


def canonical(value: Any) -> str:
    """Serialize a value for comparison, ignoring key order and treating 1 and 1.0 as equal."""
    normalized = _normalized(value)
    is_number = type(normalized) in (int, float) and abs(normalized) < math.inf
    return repr(normalized) if is_number else _encode(normalized)  # The same text, five times as fast.


def _normalized(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _normalized(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_normalized(item) for item in value]
    if isinstance(value, str) and _NUMBER_AS_TEXT.fullmatch(value):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def differing_keys(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({canonical(config.get(key)) for config in configs}) > 1]


def sort_by_settings[T](items: Iterable[T], settings_of: Callable[[T], Settings]) -> list[T]:
    """Sort by value, key by key in alphabetical order. Sweeps and rankings both settle ties this way."""
    configs = {item: flatten(settings_of(item)) for item in items}
    keys = sorted(differing_keys(list(configs.values())))

    def order(value: Any) -> tuple[float, str]:
        return value if isinstance(value, int | float) else 0, canonical(value)

    return sorted(configs, key=lambda item: [order(configs[item].get(key)) for key in keys])


def distinguishing_keys(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Choose, greedily, a few keys that are enough to tell the configs apart in labels."""
    columns = {key: [canonical(config.get(key)) for config in configs] for key in differing_keys(configs)}
    chosen: list[str] = []

    def num_distinct(keys: Iterable[str]) -> int:
        return len(set(zip(*(columns[key] for key in keys), strict=True)))

    target = num_distinct(columns)
    while num_distinct(chosen) < target:
        chosen.append(
            max(columns, key=lambda key: (num_distinct([*chosen, key]), -max(map(len, columns[key])) // 20))
        )
    return [key for key in columns if key in chosen]


def abridge(configs: Sequence[Mapping[str, Any]]) -> list[Settings]:
    """Replace each section, for a label, by the few of its keys that tell it from the others."""
    abridged: list[Settings] = [{} for _ in configs]
    for key in dict.fromkeys(key for config in configs for key in config):
        values = [config.get(key) for config in configs]
        sections = [flatten(value, f"{key}.") if isinstance(value, dict) else {} for value in values]
        shown = distinguishing_keys(sections)
        for short, value, section in zip(abridged, values, sections, strict=True):
            names = [name for name in shown if name in section] or list(section)[:1]
            short |= {name: section[name] for name in names} or {key: value}
    return abridged


def format_value(value: Any) -> str:
    """Format a config value as people write it: `2.5e-6`, `64`, `none`."""
    if value is None:
        return "none"
    if isinstance(value, float):
        return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.12g}")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def format_settings(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{key} {format_value(value)[:7]}"
        if key.removesuffix(" version") in VERSIONS
        else f"{key}={format_value(value)}"
        for key, value in values.items()
    )
