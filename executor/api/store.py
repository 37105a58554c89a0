"""`Store`: list, inspect, cancel and garbage-collect the steps in a store."""

import os
from collections.abc import Callable, Collection, Container, Iterator
from typing import Any

from executor.api import cancel, logs, lookup, provenance, status
from executor.config.settings import load_settings
from executor.errors import StoreError, UsageError
from executor.gc.collect import collect
from executor.gc.folders import OPTIONAL
from executor.gc.inventory import FolderFiles, Inventory, take_inventory
from executor.gc.liveness import Roots
from executor.store.files import local_path
from executor.store.launches import read_launches
from executor.store.ledger import Ledger
from executor.store.outputs import damage_to
from executor.store.stored_steps import StoredStep, read_steps
from executor.tracking import publish


class Store:
    """An existing store: a folder or a bucket, by default the one in the settings.

    A `step` is a name, a function or the start of a hash. Dicts have the keys of the commands' `--json`.
    """

    def __init__(self, url: str | os.PathLike[str] | None = None) -> None:
        self._ledger = Ledger.open(load_settings(store=url and os.fspath(url)).store)
        self.url = self._ledger.files.root
        if not self._ledger.exists():
            raise UsageError(
                f"There is no store at {self.url}. Run an experiment first, or name one with --store."
            )

    def steps(self) -> list[dict[str, Any]]:
        """Every step that has started, oldest first, then those that are only planned."""
        return status.list_steps(self._ledger)

    def find(self, step: str) -> str:
        """A step's full hash. A name means what it meant in the latest launch that used it."""
        return lookup.find_step(self._ledger, step)

    def show(self, step: str) -> dict[str, Any]:
        """A step's result, provenance, lineage and attempts."""
        return provenance.describe(self._ledger, self._started(step))

    def why(self, step: str) -> dict[str, Any]:
        """Why a step last ran, or which edit it was kept over."""
        return provenance.why_it_ran(self._ledger, self.find(step), step)

    def path(self, step: str) -> str:
        """The path or URL of a step's output. Raises StoreError unless that is current and intact."""
        found = self._started(step)
        if found.state != "done" or not (made := found.ending):
            replaced = "it or one of its inputs was replaced, or removed by gc"
            reason = replaced if found.state == "stale" else f"its state is {found.state}"
            raise StoreError(f"{step} has no current output: {reason}. Run its experiment again.")
        if problem := damage_to(self._ledger, made):
            raise StoreError(
                f"The output of {step} is damaged: {problem}. It is rebuilt when a step next needs it, "
                f"or at once if you run its experiment with --force {made.hash[:12]}."
            )
        return self._ledger.home(made.store).url(made.folder)

    def checkpoints(self, step: str) -> dict[str, Any]:
        """A step's state and its checkpoints, with the one that a resume would start from."""
        return status.list_checkpoints(self._ledger, self._started(step))

    def logs(self, step: str, follow: bool = False) -> Iterator[logs.LogChunk]:
        """Stream each attempt's log in chunks. With `follow`, go on until the step ends."""
        hash = self.find(step) if follow else self._started(step).claim.hash
        return logs.read_logs(self._ledger, hash, follow)

    def cancel(self, name: str, on_wait: Callable[[int], object] = lambda steps: None) -> dict[str, Any]:
        """Stop a step or a launch, and wait for it. `on_wait` is told how many steps have to checkpoint."""
        return cancel.cancel(self._ledger, name, load_settings().grace_seconds, on_wait)

    def inventory(self, roots: Roots | None = None, include: Collection[str] = ()) -> Inventory:
        """Classify the store's files. With `roots`, whatever those do not need is garbage too.

        `include` names the kinds that are garbage only on request, as `stepwell gc --include` does.
        """
        if unknown := next((name for name in include if name not in OPTIONAL), None):
            raise UsageError(f"gc cannot include {unknown!r}. Choose from {', '.join(OPTIONAL)}.")
        return take_inventory(self._ledger, roots, [OPTIONAL[name] for name in include])

    def collect(self, inventory: Inventory) -> list[FolderFiles]:
        """Delete the inventory's garbage, except what has come into use since. Returns what was deleted."""
        return collect(self._ledger, inventory.garbage, inventory.roots, inventory.include)

    def launched_with(self, hashes: set[str]) -> set[str]:
        """The other steps of every launch that had all of these."""
        launches = (each.steps for each in read_launches(self._ledger) if hashes <= each.steps.keys())
        return set().union(*launches) - hashes

    def _started(self, step: str) -> StoredStep:
        hash = self.find(step)
        if not (found := read_steps(self._ledger, [hash]).get(hash)):
            raise StoreError(f"{step} has not started yet. See `stepwell status`.")
        return found


def refresh_runs(source: str, ids: Container[str] | None = None) -> None:
    """Bring a store's runs, or those with these ids, up to date. Does nothing if `source` is not a store."""
    path = local_path(source)
    if (path is None or os.path.isdir(path)) and (ledger := Ledger.open(source)).exists():
        publish.refresh_runs(ledger, ids)
