"""Checking that a worker has the coordinator's libraries. They are in no hash, so nothing else would."""

import importlib.metadata
import sys

from executor.identity.graph import Graph
from executor.identity.snapshot import OWN_PACKAGES
from executor.worker import provenance

# These decide the numbers, or carry the job, even where the project never imports them by name.
_ALWAYS = {
    "python",
    "cloudpickle",
    "jax",
    "jaxlib",
    "marin-levanter",
    "numpy",
    "optax",
    "tokenizers",
    "torch",
    "transformers",
}


def that_matter(graph: Graph) -> dict[str, str]:
    """This machine's versions of the libraries above, and of those that the project's code imports."""
    imported = {
        name.partition(".")[0] for name in graph.code.snapshot.imported_names()
    } - sys.stdlib_module_names
    installed = provenance.libraries()
    names = _ALWAYS | {name.lower().replace("_", "-") for name in imported}
    unplaced = {
        name
        for name in imported
        if name.lower().replace("_", "-") not in installed and not graph.code.snapshot.find(name)
    }
    if unplaced - {package.name for package in OWN_PACKAGES}:  # This look-up takes a second.
        distributions = importlib.metadata.packages_distributions()
        names |= {
            found.lower().replace("_", "-") for name in unplaced for found in distributions.get(name, ())
        }
    return {name: version for name, version in installed.items() if name in names - {"stepwell"}}


def differences(wanted: dict[str, str], found: dict[str, str], has_own_environment: bool) -> list[str]:
    """A library that the worker lacks is no difference: if the step needs it, its import will say so."""

    def release(name: str, version: str) -> str:
        # Python's patch level and a build tag such as +cpu differ between machines as a matter of course.
        return version.rpartition(".")[0] if name == "python" else version.partition("+")[0]

    names = ["python"] if has_own_environment else [name for name in wanted if name in found]
    return [
        f"{name} is {found[name]} there and {wanted[name]} here"
        for name in names
        if release(name, found[name]) != release(name, wanted[name])
    ]
