"""Tells when cached steps were made with other versions of the libraries that they import."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, islice, zip_longest

from executor.identity.graph import Graph
from executor.store.ledger import Commit, Ledger, shared_name
from executor.worker import libraries, provenance
from stepwell_common.text import listed

_MAX_CLAIMS_READ = 200


def notice(graph: Graph, ledger: Ledger, commits: dict[str, Commit]) -> str | None:
    """Describe the libraries that differ. In a store that has seen one environment, this is one listing."""
    installed = provenance.libraries()
    recorded = set(ledger.files.names("libraries")) if commits else set()
    if not (others := recorded - {shared_name(installed)}):
        return None
    environments = ledger.files.each(lambda name: ledger.read_json(f"libraries/{name}") or {}, sorted(others))
    now = {name: libraries.release(version) for name, version in installed.items()}
    changed = {n for each in environments for n in now if libraries.release(each.get(n, now[n])) != now[n]}
    imports = {hash: changed.intersection(libraries.imported_by(graph.nodes[hash])) for hash in commits}
    suspects = [hash for hash in commits if imports[hash]]
    sample = _sample(graph, suspects)
    steps: dict[str, list[str]] = defaultdict(list)
    for claim in filter(None, ledger.files.each(lambda h: ledger.claim(h, commits[h].attempt), sample)):
        used = libraries.versions_used(ledger, claim, sorted(imports[claim.hash]))
        if differing := [f"{name} {was} (now {now[name]})" for name, was in used.items() if was != now[name]]:
            steps[", ".join(differing)].append(graph.nodes[claim.hash].name)
    if not steps:
        return None
    lines = [f"  {listed(list(dict.fromkeys(names)), 3)}: {versions}" for versions, names in steps.items()]
    checked = f" (of {len(sample)} that were checked)" if len(sample) < len(suspects) else ""
    heading = f"Some cached steps{checked} were made with other library versions. --force STEP reruns one."
    return "\n".join([heading, *lines])


def _sample(graph: Graph, hashes: Iterable[str]) -> list[str]:
    """A bounded number of steps, taken from each function in turn."""
    by_function = defaultdict(list)
    for hash in hashes:
        by_function[graph.nodes[hash].program].append(hash)
    return list(islice(filter(None, chain(*zip_longest(*by_function.values()))), _MAX_CLAIMS_READ))
