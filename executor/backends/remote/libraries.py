"""Checking that a worker has the coordinator's library versions, which no hash covers."""

from executor.identity.graph import Graph
from executor.worker import libraries, provenance
from executor.worker.jobs import Died, Job

# These affect the numerics or transport the job, even if the project never imports them.
_ALWAYS_CHECKED = {"python", "cloudpickle", *libraries.NUMERICAL}


def versions_to_match(graph: Graph) -> dict[str, str]:
    """Return this machine's versions of the libraries above, and of those that the project imports."""
    snapshot = graph.code.snapshot
    imported = {name.partition(".")[0] for name in snapshot.imported_names()}
    outside = frozenset(name for name in imported if not snapshot.find(name))
    names = _ALWAYS_CHECKED.union(libraries.distributions(outside))
    return {name: version for name, version in provenance.libraries().items() if name in names}


def refusal(job: Job, wanted: dict[str, str], found: dict[str, str]) -> Died | None:
    """The event that ends a job which must not start on a host with the libraries `found`."""
    if not (differences := mismatches(wanted, found, bool(job.how.runtime_env))):
        return None
    problem = f"The libraries in {job.place.region} differ: {'; '.join(differences)}."
    fix = "Install the same on both, or give the step its own with .options(env=...)."
    return Died(job.claim.hash, f"{problem} {fix}")


def mismatches(wanted: dict[str, str], found: dict[str, str], has_own_environment: bool) -> list[str]:
    """Describe each version mismatch. A missing library is not one: its import will fail if needed."""

    def release(name: str, version: str) -> str:
        # Python's patch level differs between machines as a matter of course.
        return version.rpartition(".")[0] if name == "python" else libraries.release(version)

    names = ["python"] if has_own_environment else [name for name in wanted if name in found]
    return [
        f"{name} is {found[name]} there and {wanted[name]} here"
        for name in names
        if release(name, found[name]) != release(name, wanted[name])
    ]
