"""Find the stored steps whose results could yet be carried over to unfinished ones."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from executor.store.digests import canonical, digest
from executor.store.records import Claim

_INPUT = re.compile(r'"(step|source)":"[^"]*"')


class Unfinished(NamedTuple):
    function: str
    arguments: str  # From `arguments_digest`.
    earlier: str | None  # The hash of its nearest earlier version, whose function may have another name.


def arguments_digest(identity: dict[str, Any]) -> str:
    """Digest a step's arguments, less which inputs they are. Neither keep nor early cutoff spans a change."""
    return digest(_INPUT.sub("", canonical(identity.get("arguments"))))[:16]


def earlier_versions(claims: Iterable[Claim], unfinished: Iterable[Unfinished]) -> set[str]:
    sought = {(name, step.arguments) for step in unfinished for name in (step.function, step.earlier)}
    calls = ((claim, arguments_digest(claim.identity)) for claim in (claims if sought else ()))
    return {claim.hash for claim, its in calls if {(claim.function, its), (claim.hash, its)} & sought}
