"""Finding the project's code that ran although the step's hash does not cover it."""

import json
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from executor.reads.accesses import Event
from executor.reads.observer.events import stamp
from executor.reads.states import UNSTABLE, code_state, syntax_state

# In an identity, each definition has a digest under a label such as `load`, `load #2` or `Model's methods`.
_DEFINITION = re.compile(r'"(\w+)(?:\'s methods)?(?: #\d+)?": "(?:[0-9a-f]{64}|\[secret])"')
_NOTEBOOK_CELL = re.compile(r"/ipykernel_\d+/")


def unhashed_code(
    events: Iterable[Event], identity: dict[str, Any], bundled: Mapping[str, bytes]
) -> dict[str, str]:
    """Return the state of each such file, by path. Workers run the `bundled` files from memory."""
    hashed = set(_DEFINITION.findall(json.dumps(identity, ensure_ascii=False)))

    def is_hashed(name: str, importing: str | None) -> bool:
        if importing:  # What an import does is hashed apart from what the module defines.
            return getattr(sys.modules.get(importing), "__file__", None) in (None, *bundled)
        is_part_of_a_statement = name.startswith("<") and name != "<module>"
        definitions = (part.partition(".")[0] for part in name.split(".<locals>."))
        return is_part_of_a_statement or not hashed.isdisjoint(definitions)

    found: dict[str, str] = {}
    for _, _, path, (seen, name, importing, in_worker) in (event for event in events if event[1] == "code"):
        if path in found:
            continue
        if in_worker and path in bundled:
            found |= {} if is_hashed(name, importing) else {path: syntax_state(bundled[path])}
        elif seen and not _NOTEBOOK_CELL.search(path):
            found[path] = code_state(path) if stamp(path) == seen else UNSTABLE
    return found
