"""The process that uploads histories. It reads the steps to follow from standard input, until that closes.

W&B cannot take a row back. So only settled rows are sent: those that a checkpoint covers, which no resume
will replay, and the rest once the step is done. The newest values meanwhile go to the run's summary.
"""

import itertools
import json
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from executor.store import checkpoints
from executor.store.appended import read_history, read_rows
from executor.store.digests import digest
from executor.store.ledger import Ledger
from executor.store.records import Claim, Outcome, SavedCheckpoint
from executor.tracking.tracker import SECONDS_TO_FINISH
from stepwell_common import secrets

_CONNECT_TIMEOUT_SECONDS = 15
_STEP = "global_step"
_PRUNED = "pruned"
# W&B shows exit code 255 as "killed", as it does for runs that its own sweeps stop. Only what is done may
# count as finished.
_EXIT_CODES: dict[Outcome | None, int] = {Outcome.DONE: 0, Outcome.FAILED: 1, Outcome.OUT_OF_MEMORY: 1}
_KILLED = 255


@dataclass
class _Followed:
    """What has been read of one attempt, so that a poll reads only what is new."""

    attempt: int = 0
    size: int = 0
    newest: dict[str, Any] = field(default_factory=dict)  # The last value of each metric.
    settled: SavedCheckpoint | None = None  # The rows up to this one have been sent.


@dataclass
class _OpenRun:
    """One open W&B run."""

    run: Any
    origin: str
    cursor: str  # The key under which the store records how much has been uploaded.
    next_step: int
    outcome: Outcome | None = None  # Of its latest attempt.
    followed: _Followed = field(default_factory=_Followed)

    def send(self, rows: Iterable[tuple[int, dict[str, Any]]]) -> None:
        for step, row in rows:
            if step >= self.next_step:
                self.run.log(row, step=step, commit=True)
                self.next_step = step + 1


class Uploader:
    def __init__(self, store: str, project: str) -> None:
        self.steps: dict[str, tuple[str, str | None]] = {}
        self._ledger = Ledger.open(store)
        entity, _, self._project = project.rpartition("/")
        self._entity = entity or None
        self._destination = [project, *map(os.environ.get, ("WANDB_ENTITY", "WANDB_BASE_URL", "WANDB_MODE"))]
        self._open: dict[str, _OpenRun] = {}
        self._failed: set[str] = set()
        self._up_to_date: set[tuple[str, int]] = set()

    @property
    def poll_seconds(self) -> float:
        return 2 if self._ledger.files.local("") else 20

    def sync(self, last: bool) -> None:
        """Upload what is new. One run's error holds up no other run, and is raised at the end."""
        errors, heads = [], self._ledger.heads(self.steps.copy())
        for hash in sorted(heads, key=self._failed.__contains__):
            is_due = (hash, heads[hash].attempt) not in self._up_to_date
            if is_due and (claim := self._ledger.claim(hash, heads[hash].attempt)):
                try:
                    self._upload(claim)
                except Exception as error:
                    self._failed.add(hash)
                    if "previously created and deleted" in str(error):  # W&B never takes that id again.
                        self._ledger.files.write(self._cursor(claim), b'{"deleted": true}')
                    else:
                        errors.append(error)
        for hash in list(self._open) if last else ():
            self._finish(hash, None)
        if errors:
            raise errors[0]

    def _cursor(self, claim: Claim) -> str:
        return f"tracking/{run_id(claim)}-{digest(self._destination)[:8]}.json"

    def _upload(self, claim: Claim) -> None:
        if claim.hash in self._open and self._open[claim.hash].origin != claim.origin:
            self._finish(claim.hash, None)
        ending = self._ledger.ending(claim.hash, claim.attempt)
        has_rows = self._is_followed(claim) or any(read_history(self._ledger.files, claim.history))
        cursor = self._cursor(claim)
        sent = (self._ledger.read_json(cursor) or {}) if has_rows else {}
        if has_rows and sent.get("attempt") != claim.attempt and not sent.get("deleted"):
            opened = self._open.get(claim.hash) or self._connect(claim, cursor, sent.get("next_step", 0))
            hardware = claim.provenance["accelerator"] or "cpu"
            opened.outcome = ending.outcome if ending else None
            pruned = [_PRUNED] * (opened.outcome is Outcome.PAUSED)
            opened.run.tags = sorted({*opened.run.tags} - {_PRUNED} | {claim.region, hardware, *pruned})
            if opened.outcome is Outcome.DONE:
                opened.send(merged_by_step(read_history(self._ledger.files, claim.history)))
            else:
                self._follow(claim, opened)
            if ending and ending.outcome in (Outcome.DONE, Outcome.FAILED):
                self._finish(claim.hash, claim.attempt)
        if ending:
            self._up_to_date.add((claim.hash, claim.attempt))

    def _is_followed(self, claim: Claim) -> bool:
        return claim.hash in self._open and self._open[claim.hash].followed.attempt == claim.attempt

    def _follow(self, claim: Claim, opened: _OpenRun) -> None:
        """Send an unfinished attempt's settled rows, and put its newest values in the summary."""
        followed = opened.followed = opened.followed if self._is_followed(claim) else _Followed(claim.attempt)
        for last in checkpoints.saved_by(self._ledger, claim)[-1:]:
            if last != followed.settled:
                rows = merged_by_step(checkpoints.history_at(self._ledger, last))
                opened.send(row for row, _ in itertools.pairwise(rows))  # The last step may get more.
                followed.settled = last
        for block, new in read_rows(self._ledger.files, claim.history, start=followed.size):
            for _, row in merged_by_step(new):
                followed.newest |= row
            followed.size += len(block)
        opened.run.summary.update(followed.newest)

    def _connect(self, claim: Claim, cursor: str, next_step: int) -> _OpenRun:
        import wandb

        name, group = self.steps[claim.hash]
        run = wandb.init(
            entity=self._entity,
            project=self._project,
            id=run_id(claim),
            name=name,
            group=group,
            job_type=claim.function[:64],
            config=claim.provenance["config"] or claim.provenance["arguments"],
            resume="allow",
            reinit="create_new",
            # This machine and this process are not the ones that ran the step.
            settings=wandb.Settings(
                init_timeout=_CONNECT_TIMEOUT_SECONDS,
                console="off",
                silent=True,
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
            ),
        )
        run.define_metric("*", step_metric=_STEP)
        self._open[claim.hash] = _OpenRun(run, claim.origin, cursor, next_step if run.offline else run.step)
        return self._open[claim.hash]

    def _finish(self, hash: str, attempt: int | None) -> None:
        opened = self._open.pop(hash)
        opened.run.finish(exit_code=_EXIT_CODES.get(opened.outcome, _KILLED))
        sent = {"attempt": attempt, "next_step": opened.next_step}
        self._ledger.files.write(opened.cursor, json.dumps(sent).encode())


def run_id(claim: Claim) -> str:
    """The W&B run's id: the same across preemptions, regions and `stepwell keep`, and new after --force."""
    return f"{(claim.kept.maker if claim.kept else claim.hash)[:32]}-{claim.origin}"


def merged_by_step(history: Iterable[dict[str, Any]]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Merge adjacent rows of one step. W&B's own step must rise, so the true one is a metric as well."""
    position = -1
    for step, rows in itertools.groupby(history, lambda row: row.pop("_step")):
        position = max(step, position + 1)
        yield position, {name: value for row in rows for name, value in row.items()} | {_STEP: step}


def _serve(uploader: Uploader) -> str | None:
    """Upload until standard input closes. Returns the last sync's error, if any."""
    closed = threading.Event()

    def listen() -> None:
        for line in sys.stdin:
            uploader.steps |= {hash: (name, group) for hash, name, group in json.loads(line)}
        closed.set()
        signal.alarm(SECONDS_TO_FINISH)

    signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGKILL))
    threading.Thread(target=listen, daemon=True).start()
    while True:
        last = closed.wait(uploader.poll_seconds)
        try:
            uploader.sync(last)
            problem = None
        except Exception as error:
            problem = secrets.mask(str(error).partition("\n")[0])
        if last or (problem and closed.is_set()):
            return problem


def main() -> None:
    if problem := _serve(Uploader(*sys.argv[1:])):
        print(problem)
        sys.exit(1)
