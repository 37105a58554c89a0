"""What a launch keeps up to date outside its own process: its records in the store, its runs, and W&B."""

import time
from collections.abc import Callable

from executor.config.settings import Settings
from executor.plan.state import State, StepTable
from executor.store import space
from executor.store.drivers import DriverRegistration
from executor.store.holds import Hold
from executor.store.launches import Launch, Member, record_launch
from executor.store.ledger import Ledger
from executor.tracking.publish import publish_runs
from executor.tracking.tracker import Tracker

_PUBLISH_SECONDS = 60


class Registration:
    """Make one before the store is first read, so that it can tell whether gc has run since."""

    def __init__(self, ledger: Ledger, settings: Settings, steps: StepTable) -> None:
        self.members: list[Member] = []
        self.driver: DriverRegistration | None = None  # Only a launch that has steps to run has one.
        self.runs_outdated = False
        self._ledger, self._settings, self._steps = ledger, settings, steps
        self._hold = Hold(ledger)
        self._tracker: Tracker | None = None
        self._published = time.monotonic()

    def record(self, name: str, members: list[Member]) -> None:
        """Record the launch, so that its steps can be found by name and its runs reported."""
        self.members = members
        names = {hash: [step.node.name, step.node.function] for hash, step in self._steps.items()}
        self.runs_outdated |= record_launch(self._ledger, Launch(name, names, members))

    def become_driver(self, name: str) -> str:
        """Show `stepwell status` and `cancel` that this process drives the launch. Returns its id."""
        self.driver = DriverRegistration(self._ledger, name)
        self.driver.refresh(dict)
        return self.driver.id

    def hold(self, name: str) -> bool:
        """Protect the steps from gc. Returns False if gc has run since they were planned."""
        sources = (source.url for step in self._steps.values() for source in step.node.sources)
        return not self.driver or self._hold.take(self.driver.id, name, self._steps, sources)

    def track(self) -> None:
        """Mirror the steps to W&B, if that is set up."""
        self._tracker = self._tracker or Tracker.if_wanted(self._settings)
        if self._tracker:
            groups = {hash: member.group for member in self.members for hash in member.steps}
            self._tracker.follow((h, step.node.name, groups.get(h)) for h, step in self._steps.items())

    def refresh(self, waiting: Callable[[], dict[str, str]], urgent: bool) -> set[str]:
        """Update what is due. Returns the steps that were cancelled, if it was time to look, or `urgent`."""
        if time.monotonic() - self._published > _PUBLISH_SECONDS:
            running = {hash for hash, step in self._steps.items() if step.state is State.RUNNING}
            self._publish([member for member in self.members if running.intersection(member.steps)])
        if self.driver and (urgent or self.driver.refresh(waiting)):
            return self.driver.cancelled()
        return set()

    def close(self, publish: bool) -> None:
        if self.driver:
            self.driver.leave()
        self._hold.release()
        if publish and self.runs_outdated:
            self._publish(self.members)
        if self._tracker:
            self._tracker.close()

    def _publish(self, members: list[Member]) -> None:
        with space.unless_full():  # Runs are derived: the next report writes them.
            publish_runs(self._ledger, members, self._steps.used_attempts())
        self._published = time.monotonic()
