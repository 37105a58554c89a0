"""The error for a model that Stepwell cannot compute."""

from executor import CannotRun


def unsupported(reason: str) -> CannotRun:
    return CannotRun(
        f"{reason}\nStepwell can still run and sweep TRL on it, as an outside program: see `command` in "
        "docs/your-trainer.md."
    )
