"""Data locality: what each step reads, how large that is, and which regions have it."""

import functools
from collections.abc import Mapping

from executor.config.settings import Settings
from executor.plan.state import StepState
from executor.schedule.fleet import InputData
from executor.store import checkpoints, copies
from executor.store.ledger import Ledger


class Locality:
    """Lists a step's input data. Answers are cached, since the fleet asks at every placement attempt."""

    def __init__(self, settings: Settings, ledger: Ledger, steps: Mapping[str, StepState]) -> None:
        self._regions, self._ledger, self._steps = settings.regions, ledger, steps
        self._holders = functools.cache(self._find_holders)
        self._lists = functools.cache(self._list)

    def __call__(self, hash: str) -> list[InputData]:
        step = self._steps[hash]
        commits = tuple(
            (other, out.commit.id) for other in step.node.inputs if (out := self._steps[other].output)
        )
        return self._lists(hash, step.attempts, commits)

    def _list(self, hash: str, attempt: int, commits: tuple[tuple[str, str], ...]) -> list[InputData]:
        found = []
        for output in filter(None, (self._steps[other].output for other, _ in commits)):
            made = output.ending
            found.append(InputData(made.id, sum(made.files.values()), self._holders(made.id, made.store)))
        for source in filter(lambda source: source.is_copied, self._steps[hash].node.sources):
            found.append(InputData(source.copy_id, source.size, self._holders(source.copy_id, source.url)))
        before = checkpoints.resumable(self._ledger, hash, attempt, dict(commits))
        for saved in checkpoints.saved_by(self._ledger, before)[-1:] if before else ():
            holders = self._holders(saved.id, saved.store)
            found.append(InputData(saved.id, sum(saved.files.values()), holders, is_checkpoint=True))
        return found

    def _find_holders(self, id: str, home: str | None) -> frozenset[str]:
        place = f"{home or self._ledger.files.root}/"
        return frozenset(
            name
            for name, region in self._regions.items()
            if place.startswith(f"{region.store}/") or copies.existing(region.store, id)
        )
