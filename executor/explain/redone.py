"""Stops `keep` from reusing work that an earlier launch chose to redo, since that edit mattered.

Such a launch marks the old step, and the old form of each edited definition. The second kind of mark
protects steps that it did not run: for them, a fix and a later cleanup of one function look like one edit.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from executor.explain.reasons import redone_since
from executor.store.digests import digest
from executor.store.ledger import Ledger

if TYPE_CHECKING:
    from executor.explain.differences import Difference

_HINT = "name the step to keep it anyway"


def marks(difference: "Difference") -> dict[str, str]:
    """Map the step and definitions that a rerun supersedes to their replacements."""
    if not difference.own:
        return {}
    before, after = difference.earlier.definitions, difference.later.definitions
    edits = {
        digest([name, old]): after.get(name, "") for name, old in before.items() if after.get(name) != old
    }
    return edits | {difference.earlier.hash: difference.later.hash}


def superseded(
    ledger: Ledger,
    differences: Mapping[str, "Difference"],
    last_launched: Callable[[str], int],
    by_edit: bool,
) -> dict[str, str]:
    """Return a refusal for each step whose earlier work was marked after it was last launched."""
    edited = {hash: each for hash, each in differences.items() if each.is_code_only and each.own}
    if not edited:
        return {}
    marked = redone_since(ledger, min(last_launched(each.earlier.hash) for each in edited.values()))
    excluded = {}
    for hash, difference in edited.items():
        ours, old = marks(difference), difference.earlier.hash
        theirs = {
            key: marked[key][1] for key in ours if key in marked and marked[key][0] > last_launched(old)
        }
        if old in theirs:
            excluded[hash] = f"a launch has already chosen to redo it: {_HINT}"
        elif by_edit and any(ours[key] != successor for key, successor in theirs.items()):
            excluded[hash] = f"it predates an earlier edit, for which other steps were run again: {_HINT}"
    return excluded
