"""The environment variables that a remote worker takes from the launcher."""

import ast
import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from executor.errors import UsageError
from executor.identity.graph import Graph
from executor.identity.library_state import never_counts
from executor.reads.observer.variables import expanded_in
from executor.reads.states import is_untracked
from stepwell_common import secrets


def named_variables(graph: Graph, untracked: Collection[str]) -> dict[str, str | None]:
    """The value, if any, of each variable that a string or a shell script in the project could name.

    Secrets are left out, and so are variables that place a job.
    """
    graph.code.running()
    trees = []
    for module in graph.code.snapshot.modules():
        with contextlib.suppress(UsageError):
            trees.append(module.tree)
    sources = {source for node in graph.nodes.values() for source in node.sources if source.is_program}
    texts = set()
    for path in {file for source in sources for file in source.files}:
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if path.endswith(".py"):
                trees.append(ast.parse(Path(path).read_bytes()))
            elif path.endswith((".sh", ".bash")):
                texts.add(Path(path).read_text(errors="replace"))
    constants = {node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    texts |= {text for text in constants if isinstance(text, str)}
    named = {text for text in texts if text.isascii() and text.isidentifier()}.union(expanded_in(texts))
    named -= {name for step in graph.hashes for name in step.how.secrets}
    return {
        name: value
        for name in sorted(named)
        if not (never_counts(name, value := os.environ.get(name)) or is_untracked(name, untracked))
        if value is None or secrets.mask_text(value, secrets.known_values()) == value
    }


def those_set(variables: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if value is not None}
