"""Atomic writes of local files, so that a kill never leaves half of one."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from analysis.errors import AnalysisError


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file atomically. One that already has this content is left untouched."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(content)
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise AnalysisError(f"Cannot write {path}: {error.strerror}.") from error


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, default=str) + "\n").encode())


def read_json(path: Path) -> Any:
    """Read one of our own files. None if it is absent or damaged, so that the work is redone."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
