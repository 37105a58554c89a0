"""Tells whether runs from a store had different code, or only more steps."""

from collections.abc import Iterable

from analysis.runs.config import canonical
from analysis.runs.run import Run


def mixes_code(runs: Iterable[Run]) -> bool:
    """Whether these runs have different code for one function."""
    variants: dict[str, set[frozenset[str]]] = {}
    for run in runs:
        for function, codes in _code_by_function(run).items():
            variants.setdefault(function, set()).add(codes)
    return any(frozenset().union(*found) not in found for found in variants.values())


def only_go_further(runs: Iterable[Run]) -> bool:
    """Whether these runs have the same code, but for steps that some add at the end, such as an export."""
    chains = [[step.get("code") for step in run.pipeline] for run in runs]
    longest = max(chains, key=len)
    return all(longest) and all(chain and chain == longest[: len(chain)] for chain in chains)


def _code_by_function(run: Run) -> dict[str, frozenset[str]]:
    if not all("code" in step for step in run.pipeline):  # Older copies have one digest for all their steps.
        functions = canonical(sorted({str(step.get("function")) for step in run.pipeline}))
        return {functions: frozenset([str(run.metadata["code"])])} if run.metadata.get("code") else {}
    codes: dict[str, frozenset[str]] = {}
    for step in run.pipeline:
        function = str(step.get("function"))
        codes[function] = codes.get(function, frozenset()) | {str(step["code"])}
    return codes
