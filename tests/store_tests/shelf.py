"""A store that is filled through the real protocol, but without processes, so that any state is cheap."""

import dataclasses
import json
import time

from executor.gc.collect import collect
from executor.gc.inventory import take_inventory
from executor.gc.liveness import Roots
from executor.store import checkpoints
from executor.store.digests import digest
from executor.store.leases import this_holder
from executor.store.ledger import Ledger
from executor.store.records import Claim, Outcome, SavedCheckpoint, new_id

DEAD = this_holder() | {"born": -10}


class Shelf:
    def __init__(self, url):
        self.ledger = Ledger.open(str(url))
        self.ledger.prepare()
        self.files = self.ledger.files

    def start(self, name, *inputs, saves=(), **fields):
        """Claim the next attempt, write its output file, and checkpoint at each of `saves`."""
        hash, ids = digest(name), {claim.hash: claim.id for claim in inputs}
        attempt, id = self.ledger.latest_attempt(hash) + 1, new_id()
        claim = Claim(hash, attempt, id, name, name, ids, 60, this_holder(), time.time(), origin=id)
        if before := checkpoints.resumable(self.ledger, hash, attempt - 1, ids):
            fields |= {"origin": before.origin, "checkpoints": checkpoints.intact(self.ledger, before)}
        claim = dataclasses.replace(claim, **fields)
        assert self.ledger.acquire(claim)
        if not claim.kept:
            self.ledger.home(claim.store).write(f"{claim.folder}/weights", b"12345")
            self.files.write(claim.journal, json.dumps(f"{attempt}/weights").encode())
            self.files.write(claim.log, b"hello\n")
        for step, label in (save if isinstance(save, tuple) else (save, None) for save in saves):
            key = f"{claim.work}/checkpoints/{step}"
            self.ledger.home(claim.store).write(f"{key}/state", b"123")
            saved = SavedCheckpoint(step, key, {"state": 3}, claim.history, 0, label, claim.store)
            assert checkpoints.record(self.ledger, claim, saved, [])
        return claim

    def end(self, claim, outcome=Outcome.DONE):
        self.ledger.end(claim.ending(outcome, files={"weights": 5} if outcome is Outcome.DONE else {}))
        return claim

    def make(self, name, *inputs, outcome=Outcome.DONE, **fields):
        return self.end(self.start(name, *inputs, **fields), outcome)

    def force(self, name):
        self.ledger.retire(digest(name), self.ledger.latest_attempt(digest(name)))

    def remake(self, name, *inputs, **fields):
        self.force(name)
        return self.make(name, *inputs, **fields)

    def garbage(self, keep=None, include=()):
        return take_inventory(self.ledger, roots(keep), include).garbage

    def gc(self, keep=None, include=()):
        return collect(self.ledger, self.garbage(keep, include), roots(keep), include)

    def payload(self, store=None):
        """The folders that hold an output or a checkpoint, as `train/1` and `train/1@4`."""
        found, files = set(), self.ledger.home(store)
        for top in files.names(""):
            for key in files.stats(top) if top[-13:-12] == "-" else ():
                name, parts = top[:-13], key.split("/")
                if parts[-1] in ("weights", "state"):
                    step = f"@{parts[2]}" if parts[-1] == "state" else ""
                    found.add(f"{name}/{parts[0].removesuffix('.work')}{step}")
        return found

    def is_served(self, claim):
        head = self.ledger.heads([claim.hash])[claim.hash]
        return bool(head.built_on(claim.inputs))


def roots(names):
    return None if names is None else Roots({digest(name) for name in names})
