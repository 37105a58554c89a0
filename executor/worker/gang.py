"""Collective operations between the hosts of one job. Rank 0 holds the lease and commits for all."""

import functools
import os
import time
from multiprocessing.connection import Client, Connection, Listener
from types import ModuleType
from typing import Any

from executor.worker.import_hook import after_import
from executor.worker.jobs import RankInfo

_CONNECT_SECONDS = 300


class Gang:
    """The hosts of one job. With a single host, every operation is local and free."""

    def __init__(self, info: RankInfo | None) -> None:
        self.rank, self.hosts = (info.rank, info.hosts) if info else (0, 1)
        self._info = info
        self._peers: list[Connection] = []
        if info and self.is_leader:
            with Listener((info.address, info.ports[0]), authkey=info.key, backlog=info.hosts) as listener:
                self._peers = [listener.accept() for _ in range(1, info.hosts)]
        elif info:
            self._peers = [_connect(info)]

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """All-gather: wait for every rank, and return their values with rank 0's first."""
        if not self.is_leader:
            self._peers[0].send(value)
            return self._peers[0].recv()
        values = [value, *(peer.recv() for peer in self._peers)]
        for peer in self._peers:
            peer.send(values)
        return values

    def from_leader(self, compute: Any) -> Any:
        """Broadcast: call `compute` on rank 0 only, and return its result on every rank."""
        return self.gather(compute() if self.is_leader else None)[0]

    def init_distributed(self, gpus: int) -> None:
        """Set torchrun's variables, and have `jax.distributed` start if the step ever imports JAX."""
        if (info := self._info) is None:
            return
        variables = {
            "MASTER_ADDR": info.address,
            "MASTER_PORT": str(info.ports[2]),
            "NODE_RANK": str(self.rank),
            "NNODES": str(self.hosts),
            "NPROC_PER_NODE": str(gpus or 1),
        }
        # torchrun takes the default of each flag from a variable with this prefix.
        os.environ.update(variables | {f"PET_{name}": value for name, value in variables.items()})
        after_import("jax", functools.partial(_start_jax, info))


def _start_jax(info: RankInfo, jax: ModuleType) -> None:
    # JAX would otherwise take SIGTERM for itself, and the notice would never reach the step.
    jax.config.update("jax_enable_preemption_service", False)
    address = f"{info.address}:{info.ports[1]}"
    jax.distributed.initialize(
        address,
        info.hosts,
        info.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )


def _connect(info: RankInfo) -> Connection:
    deadline = time.monotonic() + _CONNECT_SECONDS
    while True:
        try:
            return Client((info.address, info.ports[0]), authkey=info.key)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
