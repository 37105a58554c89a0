"""The Ray actor that reserves one host's share of a job, and runs the worker process there."""

import dataclasses
from dataclasses import dataclass

import ray

from executor.backends.remote.host import Host, free_ports
from executor.backends.remote.messages import AgentConfig, StartJob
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
        self._host = Host(config)

    def node_info(self) -> NodeInfo:
        context = ray.get_runtime_context()
        address = ray.util.get_node_ip_address()
        return NodeInfo(context.get_node_id(), address, context.get_node_labels(), provenance.libraries())

    def free_ports(self, count: int) -> tuple[int, ...]:
        return free_ports(ray.util.get_node_ip_address(), count)

    def start(self, message: StartJob, rank_info: RankInfo | None) -> None:
        job = message.job
        how = dataclasses.replace(job.how, env=job.how.variables)  # Ray has set up the rest of `env`.
        self._host.start(dataclasses.replace(message, job=dataclasses.replace(job, how=how)), rank_info)

    def events(self, notice: bool) -> list[Event] | None:
        if notice:
            self._host.give_notice()
        return self._host.poll(timeout=0.5)
