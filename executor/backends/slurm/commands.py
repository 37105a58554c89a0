"""Running Slurm's commands."""

import math
import re
import subprocess
from collections.abc import Mapping

from executor.backends.remote.regions import Unreachable

_TIMEOUT_SECONDS = 120
_DURATION = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


class Commands:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment

    def run(self, *argv: str, input: str = "", **variables: str) -> str:
        """Return what a command prints. Raises `Unreachable`, with its own message, if it fails."""
        try:
            done = subprocess.run(
                argv,
                input=input,
                env={**self._environment, **variables},
                capture_output=True,
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
                start_new_session=True,  # Ctrl-C must not cut a submission or a cancel short.
            )
        except OSError as error:
            raise Unreachable(f"{argv[0]}: {error.strerror}. Launch from a login node") from None
        except subprocess.TimeoutExpired:
            raise Unreachable(f"{argv[0]} timed out") from None
        if done.returncode:
            raise Unreachable(" ".join(done.stderr.split())[-1000:] or f"{argv[0]} failed")
        return done.stdout


def seconds_in(duration: str) -> float:
    """Parse a time as `squeue` prints it. Anything else, such as UNLIMITED, is no limit."""
    if not (match := _DURATION.fullmatch(duration.strip())):
        return math.inf
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
