"""Publish a store's runs under `runs/`, in the archive format. All of it is derived from the records."""

import functools
import gzip
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from executor.store.appended import read_appended
from executor.store.digests import digest
from executor.store.launches import Member, read_launches
from executor.store.ledger import Ledger
from executor.store.records import history_rows
from executor.store.stored_steps import StoredStep, read_steps
from executor.worker.libraries import versions_in_run
from stepwell_common import secrets

type History = list[dict[str, Any]]

# The first of these that any of a run's steps is in decides the state of the run.
_RUN_STATES = {state: state for state in ("running", "stale", "failed")}
_RUN_STATES |= {"out of memory": "failed", "paused": "pruned"}
_SAMPLES, _PER_EXAMPLE = "samples.json", "per_example.jsonl"
_EXAMPLE_FIELDS = {"id", "text", "weight"}
_NOT_TRAINING = ("_", "system/", "time/", "throughput/")


class RunReader:
    """Joins the metrics and results of each member's steps into one history and one summary."""

    def __init__(self, ledger: Ledger, members: Iterable[Member], attempts: Mapping[str, int]) -> None:
        self._ledger = ledger
        self._steps = read_steps(ledger, {hash for member in members for hash in member.steps}, attempts)
        self._rows = functools.lru_cache(maxsize=32)(self._read_rows)

    def state(self, member: Member) -> str:
        needed = [hash for hash in member.steps if hash not in member.optional]
        states = {self._steps[hash].state if hash in self._steps else "planned" for hash in needed}
        if states == {"done"}:
            return "finished"
        return next((run_state for state, run_state in _RUN_STATES.items() if state in states), "stopped")

    def history(self, member: Member) -> History:
        rows: History = []
        for hash, names in self._logged_names(member).items():
            rows += ({names.get(key, key): value for key, value in row.items()} for row in self._rows(hash))
        return sorted(rows, key=lambda row: row["_step"])

    def summary(self, member: Member, history: History) -> dict[str, Any]:
        """The last value of each metric, and each step's numeric results."""
        summary = {name: value for row in history for name, value in row.items() if name.startswith("_")}
        finals = self._finals(member)
        for hash, names in _MetricNames(self._steps_of(member)).published(finals).items():
            summary |= {names[name]: value for name, value in finals[hash].items()}
        return summary

    def _finals(self, member: Member) -> dict[str, dict[str, Any]]:
        finals = {}
        for step in self._steps_of(member):
            logged = {name: value for row in self._rows(step.claim.hash) for name, value in row.items()}
            result = step.ending.result if step.ending and step.state == "done" else {}
            returned = _flat(result if isinstance(result, dict) else {step.claim.function: result})
            metrics = {name: value for name, value in logged.items() if name[:1] != "_"}
            finals[step.claim.hash] = metrics | returned
        return finals

    def per_example(self, member: Member) -> str:
        """Join the steps' per-example values, with each metric named as it is in the summary."""
        steps = self._steps_of(member)
        ended = [(s.claim.hash, s.ending) for s in steps if s.ending and _PER_EXAMPLE in s.ending.files]
        if not ended:
            return ""
        published = _MetricNames(steps).published(self._finals(member))
        lines: list[str] = []
        taken: set[str] = set()  # Where two steps give one metric, the later one's values count.
        for hash, ending in reversed(ended):
            data = self._ledger.home(ending.store).read(f"{ending.folder}/{_PER_EXAMPLE}") or b""
            lines += _renamed_lines(data.decode("utf-8-sig", "replace"), published[hash], taken)
        return "".join(f"{line}\n" for line in lines)

    def _logged_names(self, member: Member) -> dict[str, dict[str, str]]:
        """Each metric's name in the history, by step. A curve wins the bare name over a single value."""
        steps = self._steps_of(member)
        points = {
            step.claim.hash: Counter(name for row in rows for name in row if name[:1] != "_")
            for step in steps
            if (rows := self._rows(step.claim.hash))
        }
        curves = {name for counts in points.values() for name, count in counts.items() if count > 1}
        conflicts = {
            hash: {n: hash for n, count in counts.items() if count > 1 or n not in curves}
            for hash, counts in points.items()
        }
        naming = _MetricNames(steps)
        published = naming.published(conflicts)
        return {
            hash: {name: published[hash].get(name) or naming.prefixed(hash, name) for name in points[hash]}
            for hash in points
        }

    def samples(self, member: Member) -> bytes | None:
        for step in reversed(self._steps_of(member)):
            if step.ending and _SAMPLES in step.ending.files:
                return self._ledger.home(step.ending.store).read(f"{step.ending.folder}/{_SAMPLES}")
        return None

    def metadata(self, member: Member) -> dict[str, Any]:
        claims = [step.claim for step in self._steps_of(member)]
        needed = [claim for claim in claims if claim.hash not in member.optional]
        started = datetime.fromtimestamp(max((claim.started for claim in claims), default=0), UTC)
        return {
            "id": member.id,
            "name": member.name,
            "state": self.state(member),
            "group": member.group,
            "tags": sorted({claim.region for claim in claims}),
            "created_at": started.isoformat(timespec="seconds"),
            "steps": [
                {"name": claim.name, "function": claim.function, "hash": claim.hash}
                | {"code": digest(_code_of(claim.identity))[:16]}
                | ({"made_by": claim.kept.maker} if claim.kept else {})
                for claim in claims
            ],
            "code": _distinct(_code_of(claim.identity) for claim in needed),
            "libraries": versions_in_run(self._ledger, needed),
            "inputs": _distinct(pin for claim in needed for pin in claim.provenance["sources"].values()),
            "revision": digest([(step.claim.id, step.state) for step in self._steps_of(member)])[:16],
        }

    def training(self, member: Member) -> str | None:
        """Digest the steps that logged a curve. Runs that share them evaluate the same model."""

        def has_curve(hash: str) -> bool:
            seen: set[str] = set()
            for row in self._rows(hash):
                names = {name for name in row if not name.startswith(_NOT_TRAINING)}
                if names & seen:
                    return True
                seen |= names
            return False

        claims = [step.claim for step in self._steps_of(member) if step.claim.hash not in member.optional]
        makers = [claim.kept.maker if claim.kept else claim.hash for claim in claims if has_curve(claim.hash)]
        return _distinct(makers) if makers else None

    def _steps_of(self, member: Member) -> list[StoredStep]:
        return [self._steps[hash] for hash in member.steps if hash in self._steps]

    def _read_rows(self, hash: str) -> History:
        return history_rows(read_appended(self._ledger.files, self._steps[hash].claim.history))


class _MetricNames:
    """Names the metrics of one member's steps, so that they do not collide in its run.

    A set of steps is a bit mask, which keeps a run of thousands of steps quick.
    """

    def __init__(self, steps: list[StoredStep]) -> None:
        self._claims = [step.claim for step in steps]  # Each after its inputs.
        self._bits = {claim.hash: 1 << index for index, claim in enumerate(self._claims)}

    def published(self, values: dict[str, dict[str, Any]]) -> dict[str, dict[str, str]]:
        """Each value's name in the run. Where steps disagree about one, each step's name becomes a prefix.

        The last keeps the bare name only if it was built on the others, since between two siblings there is
        no telling which one is meant.
        """
        holders, agreeing = defaultdict[str, int](int), defaultdict[tuple[str, Any], int](int)
        for hash, named in values.items():
            for name, value in named.items():
                holders[name] |= self._bits[hash]
                agreeing[name, value] |= self._bits[hash]

        def published(hash: str, name: str) -> str:
            conflicts = holders[name] & ~agreeing[name, values[hash][name]]
            return self.prefixed(hash, name) if conflicts and conflicts & ~self._lineages[hash] else name

        return {hash: {name: published(hash, name) for name in named} for hash, named in values.items()}

    def prefixed(self, hash: str, name: str) -> str:
        return f"{self._labels[hash]}/{name}"

    @functools.cached_property
    def _labels(self) -> dict[str, str]:
        """Names for a member's steps that are the same in every member: `score`, then `score.2`."""
        labels, uses = {}, Counter[str]()
        for claim in self._claims:
            name = claim.name.rpartition("/")[2].removesuffix(f"-{claim.hash[:6]}")
            uses[name] += 1
            labels[claim.hash] = name if uses[name] == 1 else f"{name}.{uses[name]}"
        return labels

    @functools.cached_property
    def _lineages(self) -> dict[str, int]:
        """Each step with all that it was built on."""
        lineages = self._bits.copy()
        for claim in self._claims:
            for other in claim.inputs:
                lineages[claim.hash] |= lineages.get(other, 0)
        return lineages


def _renamed_lines(text: str, names: Mapping[str, str], taken: set[str]) -> list[str]:
    """Rename the metrics of a per-example file, leave out those in `taken`, and add the rest to it."""
    lines, given = [], set[str]()
    for line in text.split("\n"):
        try:
            row = {
                key if key in _EXAMPLE_FIELDS else names.get(key, key): v
                for key, v in json.loads(line).items()
            }
        except (ValueError, AttributeError, RecursionError):
            lines.append(secrets.mask(line))  # A launch must not fail for this. A ranking says what is wrong.
            continue
        given.update(row)
        kept = {k: secrets.mask(v) if isinstance(v, str) else v for k, v in row.items() if k not in taken}
        lines.append(json.dumps({key: v for key, v in kept.items() if not isinstance(v, dict | list)}))
    taken |= given - _EXAMPLE_FIELDS
    return lines


def _code_of(identity: dict[str, Any]) -> list[Any]:
    edits = [identity["edits"]] if "edits" in identity else []
    return [*map(identity.get, ("function", "version", "code")), *edits]


def _distinct(values: Iterable[Any]) -> str:
    return digest(sorted(set(map(digest, values))))[:16]


def _flat(result: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in result.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) or (isinstance(value, str) and prefix == "fingerprints/"):
            flat[prefix + name] = value
    return flat


def publish_runs(ledger: Ledger, members: list[Member], attempts: Mapping[str, int] | None = None) -> None:
    reader = RunReader(ledger, members, attempts or {})

    def publish(member: Member) -> None:
        folder, metadata = f"runs/{member.id}", reader.metadata(member)
        earlier = ledger.read_json(f"{folder}/run_metadata.json") or {}
        if earlier.get("group") and not member.group:  # A sweep names its members better than a script does.
            metadata |= {"name": earlier["name"], "group": earlier["group"]}
        # The training is known only from the histories, which a run that has not changed need not read.
        is_same = metadata | {"training": earlier.get("training")} == earlier
        if not metadata["steps"] or (is_same and metadata["state"] != "running"):
            return
        metadata["training"] = reader.training(member)
        history = reader.history(member)
        lines = "".join(json.dumps(row) + "\n" for row in history)
        ledger.files.write(f"{folder}/history.jsonl.gz", gzip.compress(lines.encode(), 1, mtime=0))
        if samples := reader.samples(member):
            ledger.files.write(
                f"{folder}/{_SAMPLES}", secrets.mask(samples.decode(errors="replace")).encode()
            )
        if metadata["state"] == "finished" and (examples := reader.per_example(member)):
            ledger.files.write(f"{folder}/{_PER_EXAMPLE}.gz", gzip.compress(examples.encode(), 1, mtime=0))
        elif earlier.get("state") == "finished":
            ledger.files.remove(f"{folder}/{_PER_EXAMPLE}.gz")
        # The metadata comes last: it marks the folder as a run, and says that the rest is up to date.
        summary = reader.summary(member, history)
        parts = {"config": member.config, "summary": summary, "run_metadata": metadata}
        for name, value in parts.items():
            ledger.files.write(f"{folder}/{name}.json", json.dumps(value).encode())

    ledger.files.each(publish, members)


def refresh_runs(ledger: Ledger) -> None:
    """Bring every run in the store up to date, whoever launched it and however that ended."""
    members: dict[str, Member] = {}
    for launch in read_launches(ledger):
        for member in launch.members:
            if member.id not in members or (member.group and not members[member.id].group):
                members[member.id] = member
    for member in list(_contained_runs(members.values())):
        ledger.files.remove(f"runs/{members.pop(member.id).id}")
    publish_runs(ledger, list(members.values()))


def _contained_runs(members: Iterable[Member]) -> Iterator[Member]:
    """Runs that a longer one contains, such as a training that was later given an evaluation."""
    containing = defaultdict(list)
    for member in members:
        for hash in member.steps:
            containing[hash].append(member)
    for member in members:
        others = min((containing[hash] for hash in member.steps), key=len)
        if not member.group and any(set(member.steps) < set(other.steps) for other in others):
            yield member
