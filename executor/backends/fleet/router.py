"""The driver's backend for a fleet: it routes jobs to each region's own, and events back."""

import dataclasses
import os
import queue
from concurrent.futures import ThreadPoolExecutor

from executor.backends.fleet.regions import connect
from executor.backends.remote.messages import AgentConfig, StartJob
from executor.backends.remote.package import Package
from executor.backends.remote.regions import ClusterStatus
from executor.schedule.fleet import Fleet
from executor.store.copies import Copier
from executor.store.files import local_path
from executor.store.ledger import Ledger
from executor.store.records import Outcome
from executor.worker.jobs import Died, Event, Job, Queued, Update


class Router:
    def __init__(self, fleet: Fleet, ledger: Ledger, package: Package, config: AgentConfig) -> None:
        self.bundle = config.bundle
        self._fleet = fleet
        self._inbox: queue.Queue[ClusterStatus | tuple[str, Event]] = queue.Queue()
        self._regions = {
            name: connect(ledger, package, dataclasses.replace(config, region=name), self._inbox.put)
            for name in config.settings.regions
        }
        self._jobs: dict[str, Job] = {}
        self._uploads = ThreadPoolExecutor(4)

    def submit(self, job: Job) -> None:
        self._jobs[job.claim.hash] = job
        self._uploads.submit(self._start, job)

    def _start(self, job: Job) -> None:
        """Upload the job's local sources, which no worker can read from here, then send the job."""
        claim = job.claim
        try:
            copier = Copier(str(claim.store), claim.lease_seconds)
            sources = tuple(each.copied_by(copier) if local_path(each.url) else each for each in job.sources)
            secrets = {name: os.environ[name] for name in job.how.secrets}
            if self._jobs.get(claim.hash) is job:
                job = dataclasses.replace(job, sources=sources, moved_bytes=copier.moved)
                self._regions[claim.region].submit(StartJob(job, secrets))
        except Exception as error:
            self._inbox.put((claim.id, Died(claim.hash, f"Its sources could not be sent: {error}")))

    def poll(self, timeout: float) -> list[Event]:
        events: list[Event] = []
        try:
            while True:
                item = self._inbox.get(timeout=0 if events else timeout)
                if isinstance(item, ClusterStatus):
                    self._fleet.observe(item.region, item.hosts, item.problem)
                    timeout = 0
                elif self._is_current(*item):
                    events.append(item[1])
                    self._track(item[1])
        except queue.Empty:
            return events

    def _is_current(self, id: str, event: Event) -> bool:
        return event.hash in self._jobs and self._jobs[event.hash].claim.id == id

    def _track(self, event: Event) -> None:
        if isinstance(event, Queued):
            self._fleet.note_contention(event.hash)
        elif not isinstance(event, Update):
            del self._jobs[event.hash]

    def stop(self, hash: str, force: bool = False) -> None:
        claim = self._jobs[hash].claim
        self._regions[claim.region].stop(claim.id, force)
        if force:  # The host may be frozen, so do not wait for it. Once its claim is ended, it cannot commit.
            self._inbox.put((claim.id, Died(hash, "It did not answer in time.", Outcome.LOST)))

    def close(self) -> None:
        for hash in self._jobs:
            self.stop(hash, force=True)
        self._uploads.shutdown(wait=False, cancel_futures=True)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda region: region.close(), self._regions.values()))
