"""Renting and releasing machines with the `sky` command."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from executor.backends.allocations.kit import KEY_VARIABLE, Kit
from executor.backends.allocations.provider import Report, Size, State, last_lines
from executor.backends.remote.regions import Unreachable
from executor.backends.skypilot.task import make_task
from executor.config.regions import Region
from executor.errors import UsageError
from executor.schedule.fleet import HostSpec
from executor.store.cache import cache_root
from executor.store.files import local_path

# An agent exits when it has been idle, even with no coordinator. SkyPilot's timer then ends the machine.
_LAUNCH_FLAGS = ("--yes", "--retry-until-up", "--down", "--idle-minutes-to-autostop=1")
_COMMAND_SECONDS = 600
_TASK_ENDED = (0, 100, 103)  # How `sky launch` exits when it saw its task succeed, fail or be cancelled.
_COLOURS = re.compile(r"\x1b\[[\d;?]*[a-zA-Z]")


class SkyPilot:
    poll_seconds = 1.0  # It only looks at its own child processes.

    def __init__(self, region: Region, store: str) -> None:
        assert region.skypilot
        if folder := local_path(store) or local_path(region.store):
            raise UsageError(f"A rented machine cannot see the folder {folder}. Set store to a bucket.")
        self.staging, self._settings = cache_root() / "agents", region.skypilot
        self._sky = os.path.expanduser(self._settings.command)
        self._environment = {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1", **os.environ}
        self._launches: dict[str, tuple[subprocess.Popen[bytes], Path]] = {}

    def hosts(self) -> list[HostSpec]:
        if not shutil.which(self._sky):
            fix = "Install SkyPilot in an environment of its own, and set skypilot.command to its `sky`"
            raise Unreachable(f"there is no command {self._sky}. {fix}")
        return []

    def submit(self, id: str, size: Size, kit: Kit) -> None:
        import yaml

        task, log = (kit.folder.with_name(f"{id}.{suffix}") for suffix in ("yaml", "log"))
        task.write_text(yaml.safe_dump(make_task(self._settings, id, size, kit), sort_keys=False))
        argv = [self._sky, "launch", f"--cluster={id}", *_LAUNCH_FLAGS, f"--secret={KEY_VARIABLE}", str(task)]
        with open(log, "wb") as output:
            launch = subprocess.Popen(
                argv,
                env=self._environment | {KEY_VARIABLE: kit.key},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._launches[id] = launch, log

    def poll(self) -> dict[str, Report]:
        return {id: _report(id, launch.poll(), log) for id, (launch, log) in dict(self._launches).items()}

    def stop(self, id: str) -> None:
        launch, _ = self._launches.pop(id)
        launch.kill()  # First, or it could still rent the machine afterwards.
        try:
            try:
                if launch.wait() not in _TASK_ENDED:
                    self._cancel_requests(id)
            finally:
                self._run("down", "--yes", id)
        except (OSError, ValueError, subprocess.SubprocessError):
            fix = "Cancel its launch if `sky api status -v` lists one, and then run"
            raise Unreachable(f"`sky` failed. {fix} `sky down {id}`.") from None

    def _cancel_requests(self, id: str) -> None:
        """A launch goes on in SkyPilot's server, and `sky down` ends it only once it has made a cluster."""
        output = self._run("api", "status", f"--cluster={id}", "--verbose", "--output=json")
        requests = json.loads(re.sub(r"(?ms)\A.*?^(?=\[\]?$)", "", output))  # Log lines may come first.
        if ours := [each["request_id"] for each in requests if each.get("cluster_name") == id]:
            self._run("api", "cancel", "--yes", *ours)

    def _run(self, *arguments: str) -> str:
        return subprocess.check_output(
            [self._sky, *arguments],
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            errors="replace",
            timeout=_COMMAND_SECONDS,
            start_new_session=True,
        )


def _report(id: str, status: int | None, log: Path) -> Report:
    output = _COLOURS.sub("", last_lines(log, 1 if status is None else 15)).strip()
    if status is None:
        return Report(State.ACTIVE, output and f"SkyPilot says: {output[:200]}")
    # Any other status may only mean that this machine lost its connection.
    state = State.ENDED if status in _TASK_ENDED else State.UNKNOWN
    return Report(state, f"`sky launch` of {id} exited with status {status}.\n{output}")
