"""Turning a node into a job: the call for the worker, and the claim that will record where it came from."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from executor.config.settings import Settings
from executor.declare.arguments import plain
from executor.declare.resources import Resources
from executor.declare.sources import Source
from executor.declare.steps import Options
from executor.errors import UsageError
from executor.hardware.places import Place
from executor.identity.graph import ENV, Graph, Node
from executor.store.launches import Member
from executor.store.ledger import Commit
from executor.store.records import Claim, new_id
from executor.worker import libraries, provenance
from executor.worker.bundle import leading_imports
from executor.worker.jobs import Job, Pause
from executor.worker.pickling import CallPickler
from stepwell_common import secrets


class Dispatch:
    def __init__(self, graph: Graph, settings: Settings, members: Sequence[Member]) -> None:
        self.pauses: Mapping[str, Pause] = {}
        self._graph, self.settings = graph, settings
        self._packer = CallPickler(graph)
        self._leading_imports = cache(lambda body: leading_imports(body, graph.code.snapshot))
        self._configs = {hash: member.config for member in reversed(members) for hash in member.steps}

    def job(self, hash: str, attempt: int, inputs: dict[str, Commit], place: Place) -> Job:
        node, region = self._graph.nodes[hash], self.settings.regions.get(place.region)
        details = {
            **({ENV: node.env} if node.env or ENV in node.identity else {}),
            "arguments": plain(node.step.arguments),
            "accelerator": place.demand.kind if place.demand and place.demand.chips else None,
            "imports": libraries.imported_by(node),
            "sources": {source.location: source.pinned for source in node.sources},
        }
        secrets.remember(details)  # Unlike the identity, these have the arguments that are not hashed.
        claim = Claim(
            hash,
            attempt,
            new_id(),
            node.name,
            node.function,
            {other: commit.id for other, commit in inputs.items()},
            self.settings.lease_seconds,
            region=place.region,
            store=region.store if region else None,
            identity=secrets.scrub(node.identity),
            provenance=self._provenance
            | {"config": self._configs.get(hash), "resources": _described(node.step.how.resources)}
            | secrets.scrub(details),
        )
        call = self._packer.pack(node)
        function, how = node.step.function, node.step.how
        if region and (needed := _credentials(node.sources)):
            how = dataclasses.replace(how, secrets=[*dict.fromkeys([*how.secrets, *needed])])
        return Job(
            claim,
            call,
            inputs,
            node.sources,
            how,
            self.settings,
            place,
            self.pauses.get(hash),
            warm=function.warm,
            imports=self._leading_imports(function.body),
            masked=_secrets_for(node, how, call, region is not None),
        )

    @cached_property
    def _provenance(self) -> dict[str, Any]:
        return secrets.scrub(provenance.of_launch())


@cache
def _described(resources: Resources) -> dict[str, Any]:
    return plain(resources)


def secret_names(graph: Graph) -> set[str]:
    declared = {name for step in graph.hashes for name in step.how.secrets}
    return declared.union(_credentials(source for node in graph.nodes.values() for source in node.sources))


def _credentials(sources: Iterable[Source]) -> list[str]:
    """Name the variables that these sources need, and set them here, where backends look for secrets."""
    found = {name: value for source in sources for name, value in source.credentials().items()}
    if found:
        os.environ.update(found)  # A token may have come from a file.
        secrets.remember_environment()
    return list(found)


def _secrets_for(node: Node, how: Options, call: bytes, is_remote: bool) -> tuple[str, ...]:
    """The values for a worker to mask. A cluster is told only of those that reach it anyway."""
    known = secrets.known_values()
    if not (is_remote and known):
        return tuple(known)
    scope = getattr(node.step.function.body, "__globals__", {})
    sent = [*map(os.environ.get, how.secrets), *how.variables.values(), *scope.values()]
    texts = [call, *(each.encode(errors="replace") for each in sent if isinstance(each, str))]
    return tuple(value for value in known if any(value.encode(errors="replace") in text for text in texts))


def check_secrets(node: Node) -> None:
    for name in node.step.how.secrets:
        if name not in os.environ:
            raise UsageError(f"{node.name} needs the secret {name}. Set that environment variable.")
