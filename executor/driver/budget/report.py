"""Adds up a launch's quotes, formats them as a table or JSON, and checks them against the budget."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from executor.config.settings import FILE_NAME
from executor.cost.prices import Cost, dollars
from executor.cost.quotes import ExpectedFraction, Quote
from executor.cost.selection import HardwareSelector
from executor.errors import UsageError
from executor.hardware.accelerators import demand
from executor.hardware.places import LOCAL, Place
from executor.plan.quoter import Quoter
from executor.plan.state import State, StepState
from executor.store.launches import Member
from stepwell_common.text import count, duration, printable, size, table

_MAX_STEPS_SHOWN = 40
_HEADINGS = ["accelerator", "memory per chip", "setup", "work", "moved", "cost", ""]


@dataclass(frozen=True)
class Total:
    """The sum of some quotes. Times add up even for parallel steps, and memory is the tightest fit."""

    quotes: Sequence[Quote]

    @property
    def cost(self) -> Cost:
        return Cost.of(usd for quote in self.quotes for usd in (quote.machine_usd, quote.transfer_usd))

    def as_json(self) -> dict[str, Any]:
        timed = [quote for quote in self.quotes if quote.seconds is not None]
        unknown = bool(self.quotes) and not timed
        fullest = max(self.quotes, key=_memory_use, default=None)
        kinds = dict.fromkeys(quote.accelerator for quote in self.quotes)
        return {
            "accelerator": ", ".join([kind for kind in kinds if kind != "cpu"] or kinds) or None,
            "memory_needed": fullest and fullest.memory,
            "memory_available": fullest and fullest.available,
            "fits": all(quote.fits for quote in self.quotes),
            "setup_seconds": None if unknown else sum(quote.setup_seconds for quote in timed),
            "seconds": None if unknown else sum(quote.seconds or 0 for quote in timed),
            "untimed_steps": len(self.quotes) - len(timed),
            "moved_bytes": sum(quote.moved_bytes for quote in self.quotes),
            "usd": self.cost.usd,
            "known_usd": self.cost.known,
            "rough": any(quote.rough for quote in self.quotes),
        }

    def columns(self) -> list[str]:
        if not self.quotes:
            return ["", "", "", "", "", dollars(0), "nothing of its own to run"]
        data = self.as_json()
        memory = " of ".join(
            size(data[key]) if data[key] else "?" for key in ("memory_needed", "memory_available")
        )
        times = ["?" if data[key] is None else duration(data[key]) for key in ("setup_seconds", "seconds")]
        times[1] += " + ?" if data["untimed_steps"] and data["seconds"] is not None else ""
        marks = ", ".join(["rough"] * data["rough"] + ["does not fit"] * (not data["fits"]))
        return [data["accelerator"], memory, *times, size(data["moved_bytes"]), str(self.cost), marks]


def _memory_use(quote: Quote) -> tuple[float, bool]:
    return (quote.memory or 0) / (quote.available or math.inf), quote.accelerator != "cpu"


class CostReport:
    """The cost report for a launch's planned steps.

    `shares` says how much of a step is expected to run, where a sweep may prune it. With `as_asked`, a step
    that names accelerators is quoted on those, although this machine would run it without.
    """

    def __init__(
        self,
        quoter: Quoter,
        steps: Mapping[str, StepState],
        members: Sequence[Member] = (),
        shares: Mapping[str, ExpectedFraction] | None = None,
        as_asked: bool = False,
    ) -> None:
        self._quoter, self._steps, self._members = quoter, steps, members
        self._notes: dict[str, None] = {}
        self._started: Counter[object] = Counter()
        self.quotes = {
            hash: self._quote(step, as_asked) for hash, step in steps.items() if step.state is State.PLANNED
        }
        for hash, share in (shares or {}).items():
            if hash in self.quotes:
                self.quotes[hash] = share.of(self.quotes[hash])
        self.total = Total(list(self.quotes.values()))

    def check(self) -> None:
        """Refuse a launch that cannot run as it is quoted, or that is quoted above its budget."""
        if refusal := next((quote.refusal for quote in self.quotes.values() if quote.refusal), None):
            raise UsageError(refusal)
        budget, cost = self._quoter.settings.budget, self.total.cost
        # A budget copied from the printed quote must pass, even if that was rounded down.
        if budget is not None and cost.known > budget and dollars(cost.known) != dollars(budget):
            raise UsageError(
                f"This launch is quoted at {cost}, above its budget of {dollars(budget)}, so nothing was "
                "started. Raise the budget, or run less. --dry-run shows where the money would go."
            )

    def accept(self) -> None:
        """Check the launch against its budget, and print its expected cost."""
        self.check()
        if self.quotes:
            budget = dollars(self._quoter.settings.budget or 0)
            print(f"Budget: {budget}. Quote: {self.total.cost}.", *self.notes(), sep="\n")

    def text(self) -> str:
        if not self.quotes:
            return f"Nothing has to run, so this costs {dollars(0)}."
        heading, subtotals = self._subtotals()
        lines = [[name, *total.columns()] for name, total in [*subtotals.items(), ("total", self.total)]]
        return "\n\n".join(filter(None, [table([[heading, *_HEADINGS], *lines]), "\n".join(self.notes())]))

    def notes(self) -> list[str]:
        quotes = self.quotes
        nodes = {hash: self._steps[hash].node for hash in quotes}
        problems = {nodes[hash].function: quote.problem for hash, quote in quotes.items() if quote.problem}
        notes = [*self._notes, *problems.values()]
        if too_long := [
            nodes[hash].name
            for hash, quote in quotes.items()
            if (quote.seconds or 0) + quote.setup_seconds > (nodes[hash].step.how.timeout or math.inf)
        ]:
            notes.append(f"Quoted above its timeout: {_listed(too_long)}.")
        if untimed := [h for h, quote in quotes.items() if quote.seconds is None and not quote.problem]:
            functions = _listed(nodes[hash].function for hash in untimed)
            notes.append(f"Time is unknown, with no estimate and no earlier run, for: {functions}.")
        if unpriced := [quote.accelerator for quote in quotes.values() if quote.usd_an_hour is None]:
            notes.append(f"The price of {_listed(unpriced)} is unknown. Set `prices` in {FILE_NAME}.")
        if any(quote.transfer_usd is None for quote in quotes.values()):
            notes.append(f"The price of moving data is unknown. Set `transfer_price` in {FILE_NAME}.")
        if any(quote.rough for quote in quotes.values()):
            notes.append("Rough: based on unfinished inputs, other runs alone, or expected pruning.")
        return list(map(printable, dict.fromkeys(notes)))

    def add_to(self, document: dict[str, Any]) -> dict[str, Any]:
        """Put a `quote` into a launch's JSON document, and into each of its steps and members."""
        for step in document["steps"]:
            quote = self.quotes.get(step["hash"])
            step["quote"] = Total([quote] if quote else []).as_json()
            step["quote"]["earlier_runs"] = quote.earlier_runs if quote else 0
        own, shared = self._by_member()
        for member in document.get("members", ()):
            member["quote"] = own.get(member["name"], Total([])).as_json()
        whole = {
            "members": {name: total.as_json() for name, total in own.items()},
            "shared": shared.as_json(),
            "budget": self._quoter.settings.budget,
            "notes": self.notes(),
        }
        return document | {"quote": self.total.as_json() | whole}

    def _quote(self, step: StepState, as_asked: bool) -> Quote:
        place = self._as_asked(step) if as_asked else step.place
        quote = dataclasses.replace(self._quoter(step.node.hash, place), moved_bytes=step.moved_bytes)
        # Each worker's first step of a function pays for a cold start.
        self._started[kind := (step.node.program, place.region, quote.accelerator)] += 1
        is_warm = self._started[kind] > place.concurrency
        return dataclasses.replace(quote, setup_seconds=quote.warm_setup_seconds) if is_warm else quote

    def _as_asked(self, step: StepState) -> Place:
        resources = step.node.step.how.resources
        named = resources.accelerators
        if step.place.region != LOCAL or not named or "any" in named or self._quoter.offers.local_devices:
            return step.place
        self._notes[
            f"Steps that ask for {' or '.join(named)} are quoted on that. With no regions in {FILE_NAME} "
            "they would run on this machine's CPUs, which --local quotes."
        ] = None
        # The cluster is unknown, so assume no warm workers.
        places = [Place(LOCAL, demand(resources, name), concurrency=len(self._steps)) for name in named]
        costs = HardwareSelector(self._quoter).costs(step.node.hash, places)
        return min(costs, key=costs.__getitem__)

    def _subtotals(self) -> tuple[str, dict[str, Total]]:
        if len(self._members) > 1:
            own, shared = self._by_member()
            if shared.quotes:
                own[f"({count(len(shared.quotes), 'shared step')})"] = shared
            return "member", own
        folded = len(self.quotes) > _MAX_STEPS_SHOWN
        groups: dict[str, list[Quote]] = defaultdict(list)
        for hash, quote in self.quotes.items():
            groups[self._steps[hash].node.function if folded else self._steps[hash].node.name].append(quote)
        return "step", {
            name if len(quotes) == 1 else f"{name} ({count(len(quotes), 'step')})": Total(quotes)
            for name, quotes in groups.items()
        }

    def _by_member(self) -> tuple[dict[str, Total], Total]:
        """Total each sweep member's own steps, and the shared steps apart, so that nothing counts twice."""
        users = Counter(hash for member in self._members for hash in member.steps)
        own = {
            member.name: Total([self.quotes[h] for h in member.steps if h in self.quotes and users[h] == 1])
            for member in self._members
        }
        return own, Total([quote for hash, quote in self.quotes.items() if users[hash] > 1])


def _listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:8]) + (f" and {len(distinct) - 8:,} more" if len(distinct) > 8 else "")
