"""Telling a user what went wrong in their step."""

import traceback
from pathlib import Path

from executor.errors import StoreError, UsageError

_EXECUTOR = f"{Path(__file__).parents[1]}/"


def explain(error: BaseException) -> str:
    """The error as its user should see it: their own traceback, or only the message if we wrote that."""
    if isinstance(error, UsageError | StoreError):
        return str(error)
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_EXECUTOR):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return type(error).__name__ in ("JaxRuntimeError", "XlaRuntimeError") and (
        "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
    )
