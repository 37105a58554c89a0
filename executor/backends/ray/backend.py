"""The backend that the driver sees: it routes jobs to the links, and their events back."""

import dataclasses
import os
import queue
from concurrent.futures import ThreadPoolExecutor

from executor.backends.ray.link import Link, Survey
from executor.backends.ray.messages import Briefing, Signal, Start
from executor.backends.ray.package import Package
from executor.schedule.fleet import Fleet
from executor.store.copies import Copier
from executor.store.files import local_path
from executor.store.ledger import Ledger
from executor.store.records import Outcome
from executor.worker.jobs import Died, Event, Job, Queued, Update


class RayBackend:
    def __init__(self, fleet: Fleet, ledger: Ledger, package: Package, briefing: Briefing) -> None:
        self.bundle = briefing.bundle
        self._fleet = fleet
        self._heard: queue.Queue[Survey | tuple[str, Event]] = queue.Queue()
        self._links = {
            name: Link(name, ledger, package, briefing, self._heard.put) for name in briefing.settings.regions
        }
        self._jobs: dict[str, Job] = {}
        self._uploads = ThreadPoolExecutor(4)

    def submit(self, job: Job) -> None:
        self._jobs[job.claim.hash] = job
        self._uploads.submit(self._start, job)

    def _start(self, job: Job) -> None:
        """No worker can read this machine's files, so those among the sources are sent ahead."""
        claim = job.claim
        try:
            copier = Copier(str(claim.store), claim.lease_seconds)
            sources = tuple(
                source.copied_by(copier) if local_path(source.url) else source for source in job.sources
            )
            secrets = {name: os.environ[name] for name in job.how.secrets}
            if self._jobs.get(claim.hash) is job:
                job = dataclasses.replace(job, sources=sources, moved_bytes=copier.moved)
                self._links[claim.region].send(Start(job, secrets))
        except Exception as error:
            self._heard.put((claim.id, Died(claim.hash, f"Its sources could not be sent: {error}")))

    def events(self, timeout: float) -> list[Event]:
        events: list[Event] = []
        try:
            while True:
                heard = self._heard.get(timeout=0 if events else timeout)
                if isinstance(heard, Survey):
                    self._fleet.observe(heard.region, heard.hosts, heard.problem)
                    timeout = 0
                elif self._is_current(*heard):
                    events.append(heard[1])
                    self._note(heard[1])
        except queue.Empty:
            return events

    def _is_current(self, id: str, event: Event) -> bool:
        return event.hash in self._jobs and self._jobs[event.hash].claim.id == id

    def _note(self, event: Event) -> None:
        if isinstance(event, Queued):
            self._fleet.note_contention(event.hash)
        elif not isinstance(event, Update):
            claim = self._jobs.pop(event.hash).claim
            self._links[claim.region].forget(claim.id)

    def give_notice(self, hash: str) -> None:
        claim = self._jobs[hash].claim
        self._links[claim.region].send(Signal(claim.id, "notice"))

    def kill(self, hash: str) -> None:
        # There is no waiting for a machine that may be frozen. Ending its claim is what makes it harmless.
        claim = self._jobs[hash].claim
        self._links[claim.region].send(Signal(claim.id, "kill"))
        self._heard.put((claim.id, Died(hash, "It did not answer in time.", Outcome.LOST)))

    def close(self) -> None:
        for hash in self._jobs:
            self.kill(hash)
        self._uploads.shutdown(wait=False, cancel_futures=True)
        for link in self._links.values():
            link.close()
        for link in self._links.values():
            link.join()
