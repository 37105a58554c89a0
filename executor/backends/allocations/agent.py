"""The agent on each host of an allocation. All follow rank 0's orders in lockstep, and report back to it."""

import math
import os
import pickle
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

from executor.backends.allocations.channel import Channel
from executor.backends.allocations.kit import Kit
from executor.backends.allocations.leader import Leader, Order
from executor.backends.remote import libraries
from executor.backends.remote.host import MIN_TIMEOUT_SECONDS, Host, free_ports
from executor.store.ledger import Ledger
from executor.worker import provenance
from executor.worker.gang import Gang
from executor.worker.jobs import Event, RankInfo

_IDLE_TICK_SECONDS, _BUSY_TICK_SECONDS = 0.02, 0.25
_GATHER_SECONDS = 1800  # For every host to finish its set-up.


def serve(rank: int, hosts: int, address: str, seconds_left: float = math.inf) -> None:
    """Run jobs until the allocation is released, idle or out of time. `address` is rank 0's."""
    notice = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: notice.set())
    kit, id = Kit.open(Path(sys.argv[1])), sys.argv[2]
    config, settings = kit.config, kit.config.settings
    for store in (settings.store, settings.regions[config.region].store):
        if not Ledger.open(store).exists():
            sys.exit(f"The store {store} cannot be seen from {config.region}. Use a bucket or a shared disk.")
    channel = Channel(Ledger.open(settings.store).files, id, kit.key, "agent")
    # The alarm ends an agent whose peer has gone silent. Its workers end with it.
    patience = math.ceil(max(settings.lease_seconds, MIN_TIMEOUT_SECONDS)) if hosts > 1 else 0
    signal.alarm(patience and _GATHER_SECONDS)
    gang, host = Gang(_meet(channel, rank, hosts, address)), Host(config)
    leader = None if rank else Leader(channel, config, hosts, address, seconds_left)
    while True:
        events: list[Event] = []
        for order in gang.gather(leader.orders() if leader else [])[0]:
            match order:
                case Order.EXIT:
                    return host.kill_workers()
                case Order.KILL_WORKERS:
                    host.kill_workers()
                case Order.GIVE_NOTICE:
                    host.give_notice()
                case (start, info):
                    if refusal := libraries.refusal(start.job, config.libraries, provenance.libraries()):
                        events.append(refusal)
                    else:
                        host.start(start, info and replace(info, rank=rank))
        if (polled := host.poll(_BUSY_TICK_SECONDS if host.is_busy else _IDLE_TICK_SECONDS)) is not None:
            signal.alarm(patience)
        reports = gang.gather((events + (polled or []), notice.is_set()))
        if leader:
            leader.observe([each for each, _ in reports], has_notice=any(flag for _, flag in reports))


def _meet(channel: Channel, rank: int, hosts: int, address: str) -> RankInfo | None:
    if hosts == 1:
        return None
    if rank == 0:
        info = RankInfo(0, hosts, address, free_ports(address, 1), os.urandom(32))
        channel.put("leader", pickle.dumps(info))
        return info
    while (data := channel.get("leader")) is None:
        time.sleep(0.5)
    return replace(pickle.loads(data), rank=rank)
