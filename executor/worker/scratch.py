"""A real context whose work reaches no store, for calling a step's body in a test or under a debugger."""

import contextlib
import copy
import dataclasses
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from executor.config.settings import Settings
from executor.declare.arguments import is_instance_of_dataclass
from executor.declare.context import Checkpoint
from executor.declare.sources import Source
from executor.declare.steps import Options, StepFunction
from executor.errors import UsageError
from executor.hardware.places import Place
from executor.identity.graph import children_of
from executor.store.ledger import Ledger
from executor.store.records import Claim, history_rows, new_id
from executor.worker import write_guard
from executor.worker.attempt import as_json
from executor.worker.context import AttemptContext
from executor.worker.gang import Gang
from executor.worker.jobs import Job
from executor.worker.workspace import Workspace


class ScratchContext(AttemptContext):
    """The `ctx` that a worker would make, on a store of its own in a new folder inside `folder`.

    It starts with a copy of the checkpoint `resume_from`. With `always_checkpoint`, one is always due.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        resume_from: Checkpoint | None = None,
        always_checkpoint: bool = False,
        settings: Settings | None = None,
        options: Options | None = None,
    ) -> None:
        os.makedirs(folder, exist_ok=True)
        store = os.path.abspath(tempfile.mkdtemp(prefix="stepwell-", dir=folder))
        settings = dataclasses.replace(settings or Settings(), store=store)
        self._always_checkpoint = always_checkpoint
        ledger, gang = Ledger.open(store), Gang(None)
        claim = Claim("0" * 64, 1, new_id(), "step", "step", {}, settings.lease_seconds)
        ledger.prepare()
        ledger.acquire(claim)
        job = Job(claim, b"", {}, (), options or Options(), settings, Place())
        workspace = Workspace(ledger, claim, gang)
        super().__init__(job, claim, ledger, workspace, gang, threading.Event(), lambda _: None, lambda: None)
        self.begin(())
        if resume_from:
            with self.checkpoint(resume_from.step) as saved:
                shutil.copytree(resume_from.path, saved, dirs_exist_ok=True)

    @property
    def checkpoint_due(self) -> bool:
        return super().checkpoint_due or self._always_checkpoint

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows that have been logged."""
        path = Path(self._workspace.history)
        return history_rows(path.read_bytes()) if path.exists() else []

    def call(self, function: StepFunction[...], /, *args: Any, **kwargs: Any) -> Any:
        """Run a step's body here, on arguments that may be mocks. Returns its result, as it is stored."""
        if not isinstance(function, StepFunction):
            raise UsageError(f"Expected a step function, as in ctx.call(train, lr=0.1), not {function!r}.")
        bound = function.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return self.conclude(function.execute(self, _pinned(bound.arguments)))

    def conclude(self, returned: Any) -> Any:
        """Complete the output as a worker does, and turn what the step returned into its result."""
        result = as_json(returned)
        self.finish()
        self._workspace.publish_output(durable=False)
        self._workspace.close(committed=False)
        return result

    @contextlib.contextmanager
    def guarding(self, sources: Sequence[Source]) -> Iterator[None]:
        """Refuse writes to the step's inputs, which are the real ones."""
        urls = [source.url for source in sources if not source.is_program]
        with write_guard.guarding(self.out, self._workspace.journal, urls):
            yield


def _pinned(value: Any) -> Any:
    """Make the sources in `value` readable, as hashing does. What holds none is returned as it is."""
    if isinstance(value, Source):
        return (clone := copy.copy(value)).pinned_to(clone.pin())
    children = children_of(value)
    changed = {key: new for key, child in children.items() if (new := _pinned(child)) is not child}
    if not changed:
        return value
    if is_instance_of_dataclass(value):
        return dataclasses.replace(value, **changed)
    items = {**children, **changed}
    return type(value)(items.values()) if isinstance(value, list | tuple) else items
