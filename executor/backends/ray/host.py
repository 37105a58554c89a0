"""The Ray actor that reserves one host's share of a job, and runs the worker process there."""

import contextlib
import dataclasses
import os
import socket
from dataclasses import dataclass
from pathlib import Path

import ray

from executor.backends.local.pool import LocalBackend
from executor.backends.remote.messages import AgentConfig, StartJob
from executor.backends.remote.package import UNPACKED_PROJECT, python_path
from executor.backends.remote.variables import those_set
from executor.store.records import Outcome
from executor.worker import provenance
from executor.worker.jobs import Event, RankInfo


@dataclass(frozen=True)
class NodeInfo:
    id: str
    address: str
    labels: dict[str, str]
    libraries: dict[str, str]


class HostActor:
    def __init__(self, config: AgentConfig) -> None:
        os.environ.update(those_set(config.variables), PYTHONPATH=python_path())
        bundle = config.bundle.relocated(Path(config.root), UNPACKED_PROJECT)
        # A variable that only this machine sets stays.
        same = {name: os.environ.get(name) == value for name, value in config.variables.items()}
        bundle = dataclasses.replace(bundle, forwarded=same)
        os.makedirs(bundle.folder, exist_ok=True)
        # On a cluster, a worker that is killed from outside was most likely preempted.
        self._backend = LocalBackend(bundle, max_idle=1, if_killed=Outcome.LOST)
        self._hash = ""

    def node_info(self) -> NodeInfo:
        context = ray.get_runtime_context()
        address = ray.util.get_node_ip_address()
        return NodeInfo(context.get_node_id(), address, context.get_node_labels(), provenance.libraries())

    def free_ports(self, count: int) -> tuple[int, ...]:
        address = ray.util.get_node_ip_address()
        with contextlib.ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server((address, 0))) for _ in range(count)]
            return tuple(each.getsockname()[1] for each in sockets)

    def start(self, message: StartJob, rank_info: RankInfo | None) -> None:
        job = message.job
        # Ray shows every device to an actor that asked for none, and those belong to other jobs.
        has_chips = job.place.demand and job.place.demand.chips
        place = dataclasses.replace(job.place, gpus=None if has_chips else ())
        how = dataclasses.replace(job.how, env={**job.how.variables, **message.secrets})
        self._hash = job.claim.hash
        self._backend.submit(dataclasses.replace(job, how=how, place=place, rank_info=rank_info))

    def events(self, notice: bool) -> list[Event] | None:
        """Poll the worker. Returns None if it is frozen, which its gang counts as no response."""
        if notice:
            self._backend.stop(self._hash)
        return self._backend.poll(timeout=0.5) or (None if self._backend.is_frozen(self._hash) else [])
