"""Mirror steps' histories to W&B.

Workers know nothing of this. A process beside the driver reads the histories from the store and uploads
them, so an outage cannot touch training, no key has to reach a cluster, and whatever was missed is sent
by the next launch of the same steps.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from executor.config.settings import Settings
from executor.errors import require
from executor.worker.interpreter import python_command

SECONDS_TO_FINISH = 45
_UPLOAD = "from executor.tracking.uploader import main; main()"


class Tracker:
    def __init__(self, settings: Settings, project: str) -> None:
        require("analysis", "wandb")
        self._process = subprocess.Popen(
            [*python_command(_UPLOAD), settings.store, project],
            env={"WANDB_ERROR_REPORTING": "false", **os.environ},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            process_group=0,
        )
        self._sender = ThreadPoolExecutor(1)  # A busy uploader must not hold the driver up.

    @classmethod
    def if_wanted(cls, settings: Settings) -> "Tracker | None":
        project = settings.wandb_project or os.environ.get("WANDB_PROJECT")
        return cls(settings, project) if project and os.environ.get("WANDB_MODE") != "disabled" else None

    def follow(self, steps: Iterable[tuple[str, str, str | None]]) -> None:
        """Upload these steps from now on. Each is a hash, a name and a group."""
        self._sender.submit(self._send, json.dumps(list(steps)))

    def close(self) -> None:
        self._sender.shutdown()
        problem = self._process.communicate()[0].strip()  # It ends by itself, in time.
        if self._process.returncode:
            print(
                f"W&B is missing some of this launch ({problem or 'it did not answer in time'}). The store "
                "has it all, and running the same command again sends the rest.",
                file=sys.stderr,
            )

    def _send(self, line: str) -> None:
        with contextlib.suppress(OSError):
            print(line, file=self._process.stdin, flush=True)
