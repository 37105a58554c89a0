"""Which installed libraries a step imports, and at which versions it ran. No hash covers these."""

import functools
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from executor.declare.arguments import is_built_in
from executor.identity.snapshot import OWN_PACKAGES
from executor.store.ledger import Ledger
from executor.store.records import Claim
from executor.worker.provenance import normalize

if TYPE_CHECKING:  # Commands that only read a store use this module too.
    from executor.identity.graph import Node

# What the built-in steps compute with. They also stand in where a record does not list a step's imports.
NUMERICAL = ("jax", "jaxlib", "marin-levanter", "numpy", "optax", "tokenizers", "torch", "transformers")


def imported_by(node: "Node") -> list[str]:
    """The distributions that a step's code, its program or a function among its arguments imports."""
    is_training = is_built_in(node.step.function) and not any(each.is_program for each in node.sources)
    return sorted({*distributions(node.packages), *(NUMERICAL if is_training else ())})


@functools.cache
def distributions(packages: frozenset[str]) -> list[str]:
    """The installed distributions that provide these top-level packages."""
    wanted = packages - sys.stdlib_module_names - {package.name for package in OWN_PACKAGES}
    return sorted({name for package in wanted for name in _providers(package)})


def versions_used(ledger: Ledger, claim: Claim, names: Iterable[str]) -> dict[str, str]:
    """The versions of these libraries on the machine that ran an attempt."""
    installed = _read(ledger, key) if (key := claim.provenance.get("libraries")) else {}
    return {name: release(installed[name]) for name in names if name in installed}


def versions_in_run(ledger: Ledger, claims: Iterable[Claim]) -> dict[str, list[str]]:
    """The versions of each library that a run's steps imported."""
    found: dict[str, set[str]] = {}
    for claim in claims:
        for name, version in versions_used(ledger, claim, claim.provenance.get("imports", NUMERICAL)).items():
            found.setdefault(name, set()).add(version)
    return {name: sorted(found[name]) for name in sorted(found)}


def release(version: str) -> str:
    """A version without a build tag such as +cpu, which differs between machines as a matter of course."""
    return version.partition("+")[0]


@functools.lru_cache(maxsize=64)
def _read(ledger: Ledger, key: str) -> dict[str, str]:
    return ledger.read_json(key) or {}


@functools.cache
def _providers(package: str) -> list[str]:
    """`importlib.metadata.packages_distributions` would take a second."""
    if normalize(package) in _records():
        return [normalize(package)]
    starts = [f"\n{package}{following}".encode() for following in "/."]
    files = {name: b"\n" + record.read_bytes() for name, record in _records().items() if record.is_file()}
    return [name for name, listed in files.items() if any(start in listed for start in starts)]


@functools.cache
def _records() -> dict[str, Path]:
    """Each installed distribution's list of files."""
    folders = filter(os.path.isdir, reversed(sys.path))
    found = (Path(folder, name) for folder in folders for name in os.listdir(folder))
    return {normalize(p.name.partition("-")[0]): p / "RECORD" for p in found if p.suffix == ".dist-info"}
