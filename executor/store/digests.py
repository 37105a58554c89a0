"""The hash function for steps and records: SHA-256 of canonical JSON."""

import hashlib
import json
from typing import Any

canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digest(value: Any) -> str:
    """SHA-256 of a JSON value, written in ASCII with sorted keys and no spaces."""
    return hashlib.sha256(canonical(value).encode()).hexdigest()
