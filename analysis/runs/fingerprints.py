"""Checks whether runs were evaluated on the same data.

A fingerprint (`fingerprints/<set>` in the summary) settles it. Without one, two different sizes
(`eval/<set>/pairs`) still show that the sets differ, but nothing shows that they are the same.
"""

from collections.abc import Sequence

from analysis.runs.run import Run

PREFIX = "fingerprints/"


def fingerprints(run: Run) -> dict[str, str]:
    return {
        key.removeprefix(PREFIX): str(v) for key, v in run.summary.items() if key.startswith(PREFIX) and v
    }


def _sizes(run: Run) -> dict[str, str]:
    return {
        key.removeprefix("eval/").removesuffix("/pairs"): f"{value:g} pairs"
        for key, value in run.final.items()
        if key.startswith("eval/") and key.endswith("/pairs")
    }


def mismatched_eval_sets(runs: Sequence[Run], metric: str | None = None) -> dict[str, dict[str, list[Run]]]:
    """Map each evaluation set that differs (or only `metric`'s) to its versions and their runs."""
    found: dict[str, dict[str, list[Run]]] = {}
    for read_versions in (_sizes, fingerprints):
        sets: dict[str, dict[str, list[Run]]] = {}
        for run in runs:
            for name, version in read_versions(run).items():
                sets.setdefault(name, {}).setdefault(version, []).append(run)
        found |= {name: versions for name, versions in sets.items() if len(versions) > 1}
    return {
        name: versions for name, versions in found.items() if metric is None or is_measured_on(metric, name)
    }


def is_measured_on(metric: str, name: str) -> bool:
    return f"/{name}/" in f"/{metric}"
