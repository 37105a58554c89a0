"""Running jobs on one remote host, with the same workers as on a laptop."""

import contextlib
import dataclasses
import os
import socket
from collections.abc import Iterable
from pathlib import Path

from executor.backends.local.pool import LocalBackend
from executor.backends.remote.messages import AgentConfig, StartJob
from executor.backends.remote.package import UNPACKED_PROJECT, link_what_was_left_out, python_path
from executor.backends.remote.variables import those_set
from executor.store.records import Outcome
from executor.worker.jobs import Died, Event, RankInfo, Update

# After one rank fails, wait this long for the root cause, which may be the loss of another rank.
FAILURE_GRACE_SECONDS = 5
MIN_TIMEOUT_SECONDS = 15  # For a host to answer, where the lease is shorter.


class Host:
    """Runs one job at a time, from the unpacked package."""

    def __init__(self, config: AgentConfig) -> None:
        os.environ.update(those_set(config.variables), PYTHONPATH=python_path())
        bundle = config.bundle.relocated(Path(config.root), UNPACKED_PROJECT)
        # A variable that only this machine sets stays.
        same = {name: os.environ.get(name) == value for name, value in config.variables.items()}
        bundle = dataclasses.replace(bundle, forwarded=same)
        os.makedirs(bundle.folder, exist_ok=True)
        if config.settings.regions[config.region].slurm is not None:
            link_what_was_left_out(Path(config.root))
            os.chdir(bundle.folder)  # A `py_executable` may be a relative path.
        # On a cluster, a worker that is killed from outside was most likely preempted.
        self._backend = LocalBackend(bundle, max_idle=1, if_killed=Outcome.LOST)
        self._hash: str | None = None

    @property
    def is_busy(self) -> bool:
        return self._hash is not None

    def start(self, message: StartJob, rank_info: RankInfo | None) -> None:
        job = message.job
        # A cluster may show every device to a job that asked for none, and those belong to other jobs.
        has_chips = job.place.demand and job.place.demand.chips
        place = dataclasses.replace(job.place, gpus=None if has_chips else ())
        how = dataclasses.replace(job.how, env={**job.how.env, **message.secrets})
        self._hash = job.claim.hash
        self._backend.submit(dataclasses.replace(job, how=how, place=place, rank_info=rank_info))

    def poll(self, timeout: float) -> list[Event] | None:
        """Returns None if the worker is frozen, which its gang counts as no response."""
        events = self._backend.poll(timeout)
        if not all(isinstance(event, Update) for event in events):
            self._hash = None
        return events or (None if self._hash and self._backend.is_frozen(self._hash) else [])

    def give_notice(self) -> None:
        if self._hash:
            self._backend.stop(self._hash)

    def kill_workers(self) -> None:
        self._hash = None
        self._backend.close()


def free_ports(address: str, count: int) -> tuple[int, ...]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((address, 0))) for _ in range(count)]
        return tuple(each.getsockname()[1] for each in sockets)


def root_cause(deaths: Iterable[Died]) -> Died:
    """The death that explains a gang's. When one rank dies, the others fail with connection errors."""

    def order(death: Died) -> tuple[bool, bool]:
        signs = ("EOFError", "Connection", "BrokenPipe", "Gloo", "SIGABRT")
        return death.outcome is Outcome.FAILED, any(sign in death.reason for sign in signs)

    return min(deaths, key=order)
