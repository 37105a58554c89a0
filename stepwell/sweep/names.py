"""Names members after their swept values, as in `lora_lr2p5e6_seed0`."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any

from analysis.runs.run import flatten
from executor.api.config import canonical, digest
from stepwell_common import secrets
from stepwell_common.text import suggest
from stepwell_common.yaml_file import Entry

type Config = Mapping[str, Any]

_FIELD = re.compile(r"\{\s*([^{}:\s]*)\s*(?::([^{}]*))?\}")
_MAX_VALUE_LENGTH = 40
_SMALL = 0.01  # A number below this is written with an exponent.


def value_at(config: Any, key: str) -> Any:
    """Look up a dotted key, or return None. A W&B config can have dots inside its own keys."""
    if not isinstance(config, Mapping):
        return None
    if key in config:
        return config[key]
    inner = next((name for name in config if key.startswith(f"{name}.")), None)
    return None if inner is None else value_at(config[inner], key.removeprefix(f"{inner}."))


def check_key(key: str, configs: Sequence[Config], where: Entry) -> None:
    if not any(key in config or value_at(config, key) is not None for config in configs):
        known = {name for config in configs for name in flatten(config)}
        # A key below a null, such as adapter.rank in full training, cannot be told from a mistyped one.
        if not any(key == name or key.startswith(f"{name}.") for name in known):
            raise where.error(f"the config has no key {key!r}. {suggest(key, known)}")


def slug(value: Any, exponents: bool = False) -> str:
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return _number(value, exponents)
    if isinstance(value, Mapping):
        text = "-".join(f"{key}{slug(item)}" for key, item in value.items() if item is not None)
    elif isinstance(value, list):
        text = "-".join(map(slug, value))
    else:
        text = PurePosixPath(str(value)).name or str(value)
    return re.sub(r"[^\w.-]+", "-", text).strip("-")[:_MAX_VALUE_LENGTH] or "empty"


def _distinguishing_folders(values: Sequence[Any]) -> list[list[str]]:
    """Find the folders that tell `data/en/train.jsonl` from `data/de/train.jsonl`."""
    folders = [value.rstrip("/").split("/")[:-1] if isinstance(value, str) else [] for value in values]
    shared = set(folders[0]).intersection(*folders)
    return [[folder for folder in own if folder not in shared] for own in folders]


def _number(value: float, exponents: bool) -> str:
    """Write a number for a name. Small ones are the common case, so 1e-5 is `1e5` and 1e5 is `100000`.

    With `exponents`, every number below 1 has one, as the small numbers on its axis do.
    """
    exact = Decimal(repr(value))
    if not exact.is_finite():
        return repr(value).replace("-", "m")
    if value % 1 and len(exact.as_tuple().digits) > 6:  # A search drew it.
        exact = Decimal(f"{value:.4g}")
    is_plain = not value or (1 if exponents else _SMALL) <= abs(value) < 1e12
    text = format(exact.normalize(), "f" if is_plain else "e")
    return text.replace("e-", "e").replace("e+", "eplus").replace(".", "p").replace("-", "m")


class Namer:
    def __init__(
        self, template: Entry | None, keys: Sequence[str], fallback: str, is_search: bool = False
    ) -> None:
        self._template, self._keys, self._fallback = template, keys, fallback
        endings = Counter(key.rpartition(".")[2] for key in keys)
        self._short = {key: end if endings[end := key.rpartition(".")[2]] == 1 else key for key in keys}
        self._taken: set[str] = set()
        self._is_search = is_search  # Then a key that is the same throughout one batch still counts.
        self._with_exponents: set[str] = set()

    def expect(self, key: str, values: Iterable[Any]) -> None:
        """Take note of values that an axis has, so that all of them are written in one notation."""
        if any(isinstance(value, float) and 0 < abs(value) < _SMALL for value in values):
            self._with_exponents.add(key)

    def names(self, configs: Sequence[Config]) -> list[str]:
        """Name distinct configs. Colliding names get distinguishing keys or folders, or else a digest."""
        exact, configs = configs, [secrets.scrub(config) for config in configs]
        for key in self._keys:
            self.expect(key, (value_at(config, key) for config in configs))
        if self._template:
            for key, _ in _FIELD.findall(self._template.text()):
                check_key(key, configs, self._template)
            names = [self._render(self._template, config) for config in configs]
        else:
            keys = self._keys if self._is_search else self._differing_keys(configs) or self._keys
            names = [self.label(config, keys) or self._fallback for config in configs]
        for indices in self._collisions(names):
            keys = self._differing_keys([configs[n] for n in indices])
            for n in indices if self._template and keys else ():
                names[n] += f"_{self.label(configs[n], keys)}"
        for indices in self._collisions(names):
            for key in self._differing_keys([configs[n] for n in indices]):
                values = [value_at(configs[n], key) for n in indices]
                for n, folders in zip(indices, _distinguishing_folders(values), strict=True):
                    names[n] += f"_{slug(folders)}" if folders else ""
        for indices in self._collisions(names):
            for n in indices:
                names[n] += f"_{digest(exact[n])[:8]}"
        self._taken.update(name.casefold() for name in names)
        return names

    def label(self, config: Config, keys: Sequence[str]) -> str:
        config = secrets.scrub(config)
        parts = (
            (slug(self._short[key]), self._slug(key, value := value_at(config, key)), value) for key in keys
        )
        return "_".join(
            key + text if type(value) in (int, float) else f"{key}-{text}" for key, text, value in parts
        )

    def _slug(self, key: str, value: Any) -> str:
        return slug(value, key in self._with_exponents)

    def _differing_keys(self, configs: Sequence[Config]) -> list[str]:
        return [key for key in self._keys if len({canonical(value_at(each, key)) for each in configs}) > 1]

    def _collisions(self, names: list[str]) -> list[list[int]]:
        indices: dict[Hashable, list[int]] = defaultdict(list)
        for n, name in enumerate(names):
            indices[name.casefold()].append(n)
        return [found for name, found in indices.items() if len(found) > 1 or name in self._taken]

    def _render(self, template: Entry, config: Config) -> str:
        def field(match: re.Match[str]) -> str:
            value = value_at(config, match[1])
            try:
                return self._slug(
                    match[1], format(value, match[2]) if match[2] and value is not None else value
                )
            except (ValueError, TypeError) as error:
                raise template.error(
                    f"{match[0]} cannot show {value!r}: {error}. Write {{{match[1]}}}."
                ) from None

        name = _FIELD.sub(field, template.text())
        if "{" in name or "}" in name:
            raise template.error("name has an unmatched brace. Write keys like this: lr{lr}_seed{seed}.")
        return re.sub(r"[^\w.=+-]+", "_", name)
