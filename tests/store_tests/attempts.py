"""An attempt's real context and workspace, in this process."""

import threading

from executor.config.settings import Settings
from executor.declare.steps import Options
from executor.hardware.places import Place
from executor.store import checkpoints
from executor.store.records import Claim, new_id
from executor.worker.context import AttemptContext
from executor.worker.gang import Gang
from executor.worker.jobs import Job
from executor.worker.workspace import Workspace

HASH = "ab" * 32


class Attempt:
    """The next attempt in `ledger`, which resumes the one before."""

    def __init__(self, ledger, place=None, how=None, estimate=None, rank_info=None, **settings):
        def acquire():
            number = ledger.latest_attempt(HASH)
            saved = checkpoints.intact(ledger, ledger.claim(HASH, number)) if number else []
            claim = Claim(
                HASH, number + 1, new_id(), "train", "train", {}, 60, checkpoints=saved, estimate=estimate
            )
            assert ledger.acquire(claim)
            return claim

        gang = Gang(rank_info)
        self.ledger, self.claim = ledger, gang.from_leader(acquire)
        job = Job(self.claim, b"", {}, (), how or Options(), Settings(**settings), place or Place())
        self.workspace = Workspace(ledger, self.claim, gang)
        self.ctx = AttemptContext(
            job, self.claim, ledger, self.workspace, gang, threading.Event(), id, lambda: None
        )
        self.ctx.begin([])

    @property
    def saved_steps(self):
        return [each.step for each in checkpoints.saved_by(self.ledger, self.claim)]
