"""Publish a store's runs under `runs/`, in the archive format. All of it is derived from the records."""

import json
import zlib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from executor.store.derived import MANY
from executor.store.digests import digest
from executor.store.endings import remember_endings
from executor.store.launches import Member, read_launches
from executor.store.ledger import Head, Ledger
from executor.store.stored_steps import read_steps
from executor.tracking.runs import PER_EXAMPLE, SAMPLES, MemberRun, run_reader
from executor.tracking.statuses import remember_statuses
from stepwell_common import secrets

_CONTENT_VERSION = 1  # Raise it when the same records would give another run, so that all are written again.
_GZIP = 31  # As zlib's window size.


def publish_runs(ledger: Ledger, members: list[Member], attempts: Mapping[str, int] | None = None) -> None:
    """Write these members' runs, unless they are up to date. A launch passes the `attempts` that it uses."""
    heads = ledger.heads({hash for member in members for hash in member.steps})
    marks = {hash: _mark(head, (attempts or {}).get(hash)) for hash, head in heads.items()}

    def outdated(member: Member) -> tuple[Member, dict[str, Any], str | None] | None:
        earlier = ledger.read_json(f"runs/{member.id}/run_metadata.json") or {}
        revision = _revision(member, marks)
        wanted = {"revision": revision} | _naming(member, earlier)
        return None if revision and wanted.items() <= earlier.items() else (member, earlier, revision)

    started = (member for member in members if not heads.keys().isdisjoint(member.steps))
    due = list(filter(None, ledger.files.each(outdated, started)))
    hashes = {hash for member, *_ in due for hash in member.steps if hash in heads}
    steps = read_steps(ledger, hashes, attempts, heads={hash: heads[hash] for hash in hashes})
    run_of = run_reader(ledger, steps)
    ledger.files.each(lambda each: _publish(ledger, run_of(each[0]), *each), due)
    # While they are at hand, for `stepwell status` and the next launch.
    if len(done := [step for step in steps.values() if step.state == "done"]) >= MANY:
        remember_statuses(ledger, done)
        remember_endings(ledger, [step.ending for step in done if step.ending])


def _mark(head: Head, used: int | None) -> str | None:
    """Name the attempt that a run shows, unless it may still change."""
    attempt = used or head.attempt
    if attempt == head.attempt and not head.ended:
        return None
    id = next((variant.commit.id for variant in head.variants if variant.commit.attempt == attempt), "")
    return f"{attempt} {id} {attempt <= head.retired_up_to}"


def _revision(member: Member, marks: Mapping[str, str | None]) -> str | None:
    """Digest all that a run depends on, which a listing shows if none of its steps is running."""
    own = [marks.get(hash, "") for hash in member.steps]
    return None if None in own else digest([_CONTENT_VERSION, own, member.optional])[:16]


def _naming(member: Member, earlier: Mapping[str, Any]) -> dict[str, Any]:
    if earlier.get("group") and not member.group:  # A sweep names its members better than a script does.
        return {"name": earlier["name"], "group": earlier["group"]}
    return {"name": member.name, "group": member.group}


def _publish(
    ledger: Ledger, run: MemberRun, member: Member, earlier: dict[str, Any], revision: str | None
) -> None:
    folder, files = f"runs/{member.id}", ledger.files
    revision = revision or digest([(step.claim.id, step.state) for step in run.steps])[:16]
    metadata = run.metadata() | _naming(member, earlier) | {"revision": revision}
    # The training is known only from the histories, which a run that has not changed need not read.
    is_same = metadata | {"training": earlier.get("training")} == earlier
    if not run.steps or (is_same and metadata["state"] != "running"):
        return
    metadata["training"] = run.training()
    files.write_blocks(f"{folder}/history.jsonl.gz", _gzipped(run.history()))
    if samples := run.samples():
        files.write(f"{folder}/{SAMPLES}", secrets.mask(samples.decode(errors="replace")).encode())
    if metadata["state"] == "finished" and (examples := run.per_example()):
        files.write_blocks(f"{folder}/{PER_EXAMPLE}.gz", _gzipped([examples.encode()]))
    elif earlier.get("state") == "finished":
        files.remove(f"{folder}/{PER_EXAMPLE}.gz")
    # The metadata comes last: it marks the folder as a run, and says that the rest is up to date.
    for name, value in {"config": member.config, "summary": run.summary(), "run_metadata": metadata}.items():
        files.write(f"{folder}/{name}.json", json.dumps(value).encode())


def _gzipped(blocks: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(1, wbits=_GZIP)
    yield from map(compressor.compress, blocks)
    yield compressor.flush()


def refresh_runs(ledger: Ledger, ids: Container[str] | None = None) -> None:
    """Bring the runs with these ids, or all, up to date, whoever launched them and however that ended."""
    members: dict[str, Member] = {}
    for launch in read_launches(ledger):
        for member in launch.members:
            if member.id not in members or (member.group and not members[member.id].group):
                members[member.id] = member
    for member in list(_contained_runs(members.values())):
        ledger.files.remove(f"runs/{members.pop(member.id).id}")
    publish_runs(ledger, [member for id, member in members.items() if ids is None or id in ids])


def _contained_runs(members: Iterable[Member]) -> Iterator[Member]:
    """Runs that a longer one contains, such as a training that was later given an evaluation."""
    containing = defaultdict(list)
    for member in members:
        for hash in member.steps:
            containing[hash].append(member)
    for member in (member for member in members if not member.group):
        others = min((containing[hash] for hash in member.steps), key=len)
        if any(other is not member and set(member.steps) < set(other.steps) for other in others):
            yield member
