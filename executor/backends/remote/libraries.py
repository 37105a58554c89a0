"""Checking that a worker has the coordinator's library versions, which no hash covers."""

import importlib.metadata
import sys

from executor.identity.graph import Graph
from executor.identity.snapshot import OWN_PACKAGES
from executor.worker import provenance
from executor.worker.provenance import normalize

# These affect the numerics or transport the job, even if the project never imports them.
_ALWAYS_CHECKED = {"python", "cloudpickle", "numpy", "torch", "transformers", "tokenizers"}
_ALWAYS_CHECKED |= {"jax", "jaxlib", "optax", "marin-levanter"}


def versions_to_match(graph: Graph) -> dict[str, str]:
    """Return this machine's versions of the libraries above, and of those that the project imports."""
    snapshot, installed = graph.code.snapshot, provenance.libraries()
    imported = {name.partition(".")[0] for name in snapshot.imported_names()} - sys.stdlib_module_names
    names = _ALWAYS_CHECKED | set(map(normalize, imported))
    unknown = {name for name in imported if normalize(name) not in installed and not snapshot.find(name)}
    if unknown - {package.name for package in OWN_PACKAGES}:  # This look-up takes a second.
        distributions = importlib.metadata.packages_distributions()
        names |= {normalize(found) for name in unknown for found in distributions.get(name, ())}
    return {name: version for name, version in installed.items() if name in names - {"stepwell"}}


def mismatches(wanted: dict[str, str], found: dict[str, str], has_own_environment: bool) -> list[str]:
    """Describe each version mismatch. A missing library is not one: its import will fail if needed."""

    def release(name: str, version: str) -> str:
        # Python's patch level and a build tag such as +cpu differ between machines as a matter of course.
        return version.rpartition(".")[0] if name == "python" else version.partition("+")[0]

    names = ["python"] if has_own_environment else [name for name in wanted if name in found]
    return [
        f"{name} is {found[name]} there and {wanted[name]} here"
        for name in names
        if release(name, found[name]) != release(name, wanted[name])
    ]
