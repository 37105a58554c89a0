"""Encodes the live value of a global, so that it is the same wherever the project is and whoever runs it."""

import hashlib
import pickle
import random
from enum import Enum
from typing import Any

from executor.declare.sources import Source
from executor.identity import paths
from executor.identity.values import (
    ContentEncoder,
    Encode,
    Encoder,
    dict_state,
    is_project_class,
    masked,
    secret_values,
)
from executor.store.artifacts import Artifact
from executor.store.digests import digest
from stepwell_common.secrets import MASK

_LOCAL = {"opaque": "local"}  # In place of a secret or a path.


class ValueOrigin(Enum):
    """Where a global's live value came from, which decides how much of it must be hashed."""

    COMPUTED = "computed"  # The source computes it. The value adds the computation's inputs.
    PATCHED = "patched"  # It differs from its source.
    SOURCELESS = "sourceless"  # As in a notebook.
    CONTENT = "content"  # Any of these, with paths or objects that the source does not determine.


class OutlineEncoder(Encoder):
    """Encodes a global's value, with placeholders for libraries' objects and computed absolute paths.

    That is enough where the source determines the value, as in `Path(__file__).parent`. Elsewhere, if the
    outline `is_partial`, the value's content is hashed too.
    """

    def __init__(self, code: Encode, methods: Encode, origin: ValueOrigin) -> None:
        super().__init__(code, methods, self._undeclared)
        self._is_indirect, self._origin, self._secrets = True, origin, secret_values()
        self.is_partial = False

    def _text(self, value: str) -> Any:
        if (text := masked(value, self._secrets)) == MASK:
            return _LOCAL
        if self._origin is ValueOrigin.COMPUTED and paths.is_absolute_path(text):
            self.is_partial = True
            return _LOCAL
        return text

    def _undeclared(self, artifact: Artifact) -> Any:
        self.is_partial |= isinstance(artifact, Source)
        return {"opaque": "Artifact"}

    def _dict_subclass(self, value: Any, where: str) -> dict[str, Any]:
        shown_by_source = [{}, *({"default_factory": cls} for cls in (int, float, list, set, dict))]
        self.is_partial |= is_project_class(type(value)) or dict_state(value) not in shown_by_source
        return {"type": type(value).__name__}

    def _foreign(self, value: Any, where: str) -> Any:
        if self._origin is not ValueOrigin.COMPUTED and (state := _random_state(value)):
            return {"random": hashlib.sha256(repr(state).encode()).hexdigest()}
        self.is_partial = True
        return {"opaque": type(value).__name__}


def fingerprint(value: Any, origin: ValueOrigin, file: str | None = None) -> str:
    """Digest a global's value, with code by name only: enough to check that two processes agree on it."""
    encoder: Encoder = OutlineEncoder(_by_name, _no_methods, origin)
    if origin is ValueOrigin.CONTENT:
        encoder = ContentEncoder(_by_name, _no_methods, file=file)
    return digest(encoder.encode(value, "a constant"))


def has_content(value: Any) -> bool:
    """Whether `value` holds more than its outline shows."""
    encoder = OutlineEncoder(_by_name, _no_methods, ValueOrigin.COMPUTED)
    encoder.encode(value, "a constant")
    return encoder.is_partial


def _by_name(code: Any) -> str:
    return code.__name__


def _no_methods(cls: type) -> None:
    return None


def _random_state(value: Any) -> Any:
    if type(value) is random.Random:
        return value.getstate()
    if type(value).__module__.startswith("numpy.random"):
        state = value.__getstate__() or value.bit_generator.state
        return pickle.dumps(state)
    return None
