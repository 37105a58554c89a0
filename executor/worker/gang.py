"""The hosts of one job, and how they agree. Rank 0 holds the lease and commits for all."""

import os
import time
from importlib.util import find_spec
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from executor.worker.jobs import RankInfo

_SECONDS_TO_GATHER = 300


class Gang:
    """A job on one host is a gang of one, for which every exchange is free."""

    def __init__(self, rank_info: RankInfo | None) -> None:
        self.rank, self.hosts = (rank_info.rank, rank_info.hosts) if rank_info else (0, 1)
        self._rank_info = rank_info
        self._peers: list[Connection] = []
        if rank_info and self.leads:
            with Listener(
                (rank_info.address, rank_info.ports[0]), authkey=rank_info.key, backlog=rank_info.hosts
            ) as listener:
                self._peers = [listener.accept() for _ in range(1, rank_info.hosts)]
        elif rank_info:
            self._peers = [_connect(rank_info)]

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, rank 0's first, once every rank has got this far."""
        if not self.leads:
            self._peers[0].send(value)
            return self._peers[0].recv()
        values = [value, *(peer.recv() for peer in self._peers)]
        for peer in self._peers:
            peer.send(values)
        return values

    def from_leader(self, make: Any) -> Any:
        """Call `make` on rank 0 alone, and give every rank the result."""
        return self.gather(make() if self.leads else None)[0]

    def set_up_frameworks(self) -> None:
        if (rank_info := self._rank_info) is None:
            return
        os.environ.update(
            MASTER_ADDR=rank_info.address,
            MASTER_PORT=str(rank_info.ports[2]),
            NODE_RANK=str(self.rank),
            NNODES=str(self.hosts),
        )
        if find_spec("jax"):
            import jax

            # JAX would otherwise take SIGTERM for itself, and the notice would never reach the step.
            jax.config.update("jax_enable_preemption_service", False)
            address = f"{rank_info.address}:{rank_info.ports[1]}"
            jax.distributed.initialize(
                address,
                self.hosts,
                self.rank,
                cluster_detection_method="deactivate",
                coordinator_bind_address=address,
            )


def _connect(rank_info: RankInfo) -> Connection:
    deadline = time.monotonic() + _SECONDS_TO_GATHER
    while True:
        try:
            return Client((rank_info.address, rank_info.ports[0]), authkey=rank_info.key)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
