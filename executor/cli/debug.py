"""`--debug STEP`: finish a step's inputs, then call it in this process, where pdb has the terminal.

Its work goes to a scratch folder. A debugger can change any value, so the result must never be cached.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from executor.cli.command_line import conclude
from executor.config.settings import Settings
from executor.declare.context import Checkpoint
from executor.driver.dispatch import check_secrets
from executor.driver.inspection import open_session
from executor.driver.reruns.prompt import RerunChoice
from executor.driver.session import Session
from executor.errors import UsageError
from executor.identity.graph import Graph, Node
from executor.plan.planner import matching
from executor.store import checkpoints
from executor.store.ledger import Commit, Ledger
from executor.worker.bundle import make_bundle
from executor.worker.failures import format_error
from executor.worker.inputs import Input
from executor.worker.pickling import CallPickler, unpack_call
from stepwell_common import secrets
from stepwell_common.text import printable, table

_MOST_LISTED = 20


def debug(
    graph: Graph,
    word: str,
    settings: Settings,
    force: Sequence[str],
    answer: RerunChoice,
    emit: Callable[[Any], None],
) -> int:
    """Debug the step that `word` names. Returns the exit status."""
    node = _the_step(graph, word)
    if "py_executable" in node.step.how.env:
        raise UsageError(f"{node.name} has a py_executable. Remove that, and run --debug with that Python.")
    check_secrets(node)
    forced = matching(graph, force)
    inputs = list(node.inputs)
    with open_session(
        graph, settings, sorted(forced & set(graph.upstream(inputs))), answer=answer
    ) as session:
        if not _finish(session, inputs):
            return conclude(session)
        commits = {hash: step.output.commit for hash in inputs if (step := session.steps[hash]).output}
    last = None if node.hash in forced else _last_checkpoint(session.ledger, node, commits)
    outcome = _call(graph, node, session.ledger, commits, settings, last)
    emit({"steps": [{"name": node.name, "function": node.function, "hash": node.hash} | outcome]})
    return 0 if outcome["state"] == "done" else 1


def _the_step(graph: Graph, word: str) -> Node:
    hashes = matching(graph, [word], "--debug ")
    nodes = [node for node in graph.nodes.values() if node.hash in hashes]
    nodes = [node for node in nodes if node.name == word] or nodes
    if len(nodes) > 1:
        listed = table([["", node.hash[:12], node.name] for node in nodes[:_MOST_LISTED]])
        raise UsageError(
            f"--debug {word} matches {len(nodes)} steps. Name one, or give the start of its hash:\n{listed}"
        )
    return nodes[0]


def _finish(session: Session, hashes: list[str]) -> bool:
    if hashes and session.plan(hashes).why:
        session.register("debug", [])
        session.execute(hashes)
    return all(session.steps[hash].output for hash in hashes)


def _last_checkpoint(ledger: Ledger, node: Node, commits: dict[str, Commit]) -> Checkpoint | None:
    """The checkpoint that the step's next attempt would resume from."""
    head, inputs = ledger.heads([node.hash]).get(node.hash), {hash: it.id for hash, it in commits.items()}
    previous = head and checkpoints.resumable(ledger, node.hash, head.attempt, inputs)
    if not (previous and (saved := checkpoints.intact(ledger, previous))):
        return None
    home, last = ledger.home(saved[-1].store), saved[-1]
    if not (path := home.local(last.folder)):
        home.fetch(last.folder, last.files, path := Path(tempfile.mkdtemp(prefix="stepwell-")))
    return Checkpoint(last.step, path)


def _call(
    graph: Graph,
    node: Node,
    ledger: Ledger,
    commits: dict[str, Commit],
    settings: Settings,
    last: Checkpoint | None,
) -> dict[str, Any]:
    import bdb  # Every launch imports this module, and few need these.
    import pdb

    from executor.external.runner import command
    from executor.reads.tracer import Call, Tracer
    from executor.worker.scratch import ScratchContext
    from stepwell_hooks import DEBUG_VARIABLE

    ctx = ScratchContext(tempfile.gettempdir(), resume_from=last, settings=settings, options=node.step.how)
    resumed = f", from its checkpoint at step {last.step}" if last else ""
    print(printable(f"Debugging {node.name}{resumed}. Nothing is cached. Its output goes to {ctx.out}"))
    sys.stdout.flush()
    os.environ.update(node.step.how.variables)
    if is_program := node.step.function is command:  # It opens pdb itself. Our frames are of no use.
        os.environ[DEBUG_VARIABLE] = "1"
    function, arguments = unpack_call(
        CallPickler(graph).pack(node),
        node.sources,
        lambda hash, name: Input(ledger, hash, commits[hash], name),
    )
    call = Call(function, node.identity, node.sources, node.step.how, make_bundle(graph).sources, {})
    with ctx.guarding(node.sources):
        try:
            with Tracer(call, settings, f"{ctx.out}.work/reads"):  # A `command` needs one.
                returned = function.execute(ctx, arguments)
            result = ctx.conclude(returned)
        except bdb.BdbQuit:
            error = "The debugger quit before the step had finished."
            print(error, file=sys.stderr)
        except (Exception, SystemExit) as raised:
            print(error := secrets.mask(format_error(raised)), file=sys.stderr, flush=True)
            if not is_program:
                pdb.post_mortem(raised.__traceback__)
        else:
            print(printable(f"{node.name} returned {json.dumps(result, ensure_ascii=False)}"))
            return {"state": "done", "path": str(ctx.out), "result": result}
    return {"state": "failed", "path": None, "result": None, "error": error}
