"""Name the metrics of a run's steps, so that they do not collide."""

import functools
from collections import Counter, defaultdict
from typing import Any

from executor.store.stored_steps import StoredStep


class MetricNames:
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
