"""Settings come from flags, then STEPWELL_* variables, then the nearest stepwell.toml."""

import dataclasses
import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from executor.errors import UsageError
from executor.overrides import OverrideError, override
from executor.store.files import local_path

FILE_NAME = "stepwell.toml"


@dataclass(frozen=True)
class Settings:
    store: str = "outputs"
    workers: int | None = None  # Steps at a time on this machine. By default, its processors decide.
    checkpoint_seconds: float = 600
    lease_seconds: float = 60
    grace_seconds: float = 120  # How long a step that was given notice has for its checkpoint.

    def __post_init__(self) -> None:
        if not self.store.strip():
            raise UsageError("store is empty: name a folder or a bucket.")
        if self.workers is not None and self.workers < 1:
            raise UsageError(f"workers must be 1 or more, not {self.workers}.")
        if not (self.lease_seconds > 0 and self.checkpoint_seconds >= 0 and self.grace_seconds >= 0):
            raise UsageError("lease_seconds must be positive, and the other times 0 or more.")


def load_settings(**flags: Any) -> Settings:
    file = next(
        (path for folder in [Path.cwd(), *Path.cwd().parents] if (path := folder / FILE_NAME).is_file()), None
    )
    settings = _from_file(file) if file else Settings()
    for field in dataclasses.fields(Settings):
        variable = f"STEPWELL_{field.name.upper()}"
        if os.environ.get(variable):
            settings = _applied(settings, {field.name: os.environ[variable]}, variable)
    settings = dataclasses.replace(
        settings, **{key: value for key, value in flags.items() if value is not None}
    )
    return dataclasses.replace(settings, store=local_path(settings.store) or settings.store)


def _from_file(file: Path) -> Settings:
    try:
        values = tomllib.loads(file.read_text("utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"{file} is not valid TOML in UTF-8: {error}") from None
    settings = _applied(Settings(), values, str(file))
    return dataclasses.replace(settings, store=beside(file, settings.store))


def beside(file: Path, location: str) -> str:
    """A location that was written in `file`. A relative path is relative to that file."""
    return location if "://" in location else str(file.parent / os.path.expanduser(location))


def _applied(settings: Settings, values: dict[str, Any], origin: str) -> Settings:
    try:
        return override(settings, values)
    except (OverrideError, UsageError) as error:
        raise UsageError(f"{origin}: {error}") from None
