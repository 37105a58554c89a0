"""Join the steps of one member into a run: one history, one summary and its metadata."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from executor.store.digests import digest
from executor.store.launches import Member
from executor.store.ledger import Ledger
from executor.store.stored_steps import StoredStep
from executor.tracking.histories import StepHistory, last_clocks, merged_lines
from executor.tracking.metric_names import MetricNames
from executor.worker.libraries import versions_in_run
from stepwell_common import secrets

SAMPLES, PER_EXAMPLE = "samples.json", "per_example.jsonl"

# The first of these that any of a run's steps is in decides the state of the run.
_RUN_STATES = {state: state for state in ("running", "stale", "failed")}
_RUN_STATES |= {"out of memory": "failed", "paused": "pruned"}
_EXAMPLE_FIELDS = {"id", "text", "weight"}
_NOT_TRAINING = ("system/", "time/", "throughput/")


def run_reader(ledger: Ledger, steps: Mapping[str, StoredStep]) -> Callable[[Member], "MemberRun"]:
    """A function that makes a member's run from `steps`. A history that members share is read once."""
    history = functools.lru_cache(32)(lambda hash: StepHistory(ledger.files, steps[hash].claim.history))
    return lambda member: MemberRun(ledger, member, [steps[h] for h in member.steps if h in steps], history)


class MemberRun:
    """The metrics and results of those of a member's `steps` that have started."""

    def __init__(
        self, ledger: Ledger, member: Member, steps: list[StoredStep], history: Callable[[str], StepHistory]
    ) -> None:
        self._ledger, self._member, self.steps, self._history = ledger, member, steps, history
        self._needed = [step for step in steps if step.claim.hash not in member.optional]

    @functools.cached_property
    def _histories(self) -> dict[str, StepHistory]:
        return {step.claim.hash: it for step in self.steps if (it := self._history(step.claim.hash)).last}

    @functools.cached_property
    def _naming(self) -> MetricNames:
        return MetricNames(self.steps)

    @property
    def state(self) -> str:
        states = {step.state for step in self._needed}
        if states == {"done"} and len(self._needed) == len(
            set(self._member.steps) - set(self._member.optional)
        ):
            return "finished"
        return next((run_state for state, run_state in _RUN_STATES.items() if state in states), "stopped")

    def history(self) -> Iterator[bytes]:
        """The history, as JSON Lines. A curve wins a metric's bare name over a single value."""
        points = {hash: history.points for hash, history in self._histories.items()}
        curves = {name for counts in points.values() for name, count in counts.items() if count > 1}
        conflicts = {
            hash: {name: hash for name, count in counts.items() if count > 1 or name not in curves}
            for hash, counts in points.items()
        }
        published = self._naming.published(conflicts)
        names = {
            hash: {name: published[hash].get(name) or self._naming.prefixed(hash, name) for name in counts}
            for hash, counts in points.items()
        }
        return merged_lines([(history, names[hash]) for hash, history in self._histories.items()])

    def summary(self) -> dict[str, Any]:
        """The last value of each metric, and each step's numeric results."""
        summary, finals = last_clocks(self._histories.values()), self._finals()
        for hash, names in self._naming.published(finals).items():
            summary |= {names[name]: value for name, value in finals[hash].items()}
        return summary

    def _finals(self) -> dict[str, dict[str, Any]]:
        finals = {}
        for step in self.steps:
            history = self._histories.get(step.claim.hash)
            logged = {name: history.last[name] for name in history.points} if history else {}
            result = step.ending.result if step.ending and step.state == "done" else {}
            returned = _flat(result if isinstance(result, dict) else {step.claim.function: result})
            finals[step.claim.hash] = logged | returned
        return finals

    def per_example(self) -> str:
        """Join the steps' per-example values, with each metric named as it is in the summary."""
        ended = [(s.claim.hash, s.ending) for s in self.steps if s.ending and PER_EXAMPLE in s.ending.files]
        if not ended:
            return ""
        published = self._naming.published(self._finals())
        lines: list[str] = []
        taken: set[str] = set()  # Where two steps give one metric, the later one's values count.
        for hash, ending in reversed(ended):
            data = self._ledger.home(ending.store).read(f"{ending.folder}/{PER_EXAMPLE}") or b""
            lines += _renamed_lines(data.decode("utf-8-sig", "replace"), published[hash], taken)
        return "".join(f"{line}\n" for line in lines)

    def samples(self) -> bytes | None:
        for step in reversed(self.steps):
            if step.ending and SAMPLES in step.ending.files:
                return self._ledger.home(step.ending.store).read(f"{step.ending.folder}/{SAMPLES}")
        return None

    def metadata(self) -> dict[str, Any]:
        claims, needed = [step.claim for step in self.steps], [step.claim for step in self._needed]
        started = datetime.fromtimestamp(max((claim.started for claim in claims), default=0), UTC)
        codes = {claim.hash: digest(_code_of(claim.identity)) for claim in claims}
        pins = (pin for claim in needed for pin in claim.provenance["sources"].values())
        return {
            "id": self._member.id,
            "name": self._member.name,
            "state": self.state,
            "group": self._member.group,
            "tags": sorted({claim.region for claim in claims}),
            "created_at": started.isoformat(timespec="seconds"),
            "steps": [
                {"name": claim.name, "function": claim.function, "hash": claim.hash}
                | {"code": codes[claim.hash][:16]}
                | ({"made_by": claim.kept.maker} if claim.kept else {})
                for claim in claims
            ],
            "code": _distinct(codes[claim.hash] for claim in needed),
            "libraries": versions_in_run(self._ledger, needed),
            "inputs": _distinct(map(digest, pins)),
        }

    def training(self) -> str | None:
        """Digest the steps that logged a curve. Runs that share them evaluate the same model."""

        def has_curve(hash: str) -> bool:
            points = self._histories[hash].points if hash in self._histories else {}
            return any(count > 1 and not name.startswith(_NOT_TRAINING) for name, count in points.items())

        claims = [step.claim for step in self._needed if has_curve(step.claim.hash)]
        return _distinct(digest(it.kept.maker if it.kept else it.hash) for it in claims) if claims else None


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


def _distinct(digests: Iterable[str]) -> str:
    return digest(sorted(set(digests)))[:16]


def _flat(result: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in result.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) or (isinstance(value, str) and prefix == "fingerprints/"):
            flat[prefix + name] = value
    return flat
