"""Formats a launch's plan and results, as text and as JSON."""

import json
import sys
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from executor.hardware.places import LOCAL
from executor.plan.state import State, StepState
from executor.store.files import Files
from stepwell_common.text import count, printable, short_path, size, table

_MAX_RESULTS = _MAX_WARNINGS = 20
_MAX_RESULT_LENGTH = 600


def plan_table(steps: Collection[StepState]) -> str:
    on_a_fleet = any(step.region not in (None, LOCAL) for step in steps)

    def line(step: StepState) -> list[str]:
        where = [step.region or "", size(step.moved_bytes) if step.moved_bytes else ""] if on_a_fleet else []
        return [step.node.name, step.node.hash[:12], step.state, *where, step.why or ""]

    headings = ["step", "hash", "state", *(["region", "copied in"] if on_a_fleet else []), "why"]
    return table([headings, *map(line, steps)])


def tally(steps: Collection[StepState]) -> str:
    counts = Counter(step.state for step in steps)
    words = {State.PLANNED: "to run"}
    parts = [f"{counts[state]:,} {words.get(state, state)}" for state in State if counts[state]]
    if to_copy := sum(step.moved_bytes for step in steps if step.state is State.PLANNED):
        parts.append(f"at least {size(to_copy)} to copy between regions")
    return f"{count(len(steps), 'step')}: {', '.join(parts)}"


def results(steps: Collection[StepState]) -> str:
    """Format the result and path of each finished step that no other step depends on."""
    used = {other for step in steps for other in step.node.inputs}
    sinks = [step for step in steps if step.output and step.node.hash not in used]
    shown = [_result(step) for step in sinks[:_MAX_RESULTS]]
    if len(sinks) > len(shown):
        shown.append(f"And {len(sinks) - len(shown):,} more. See them with --json.")
    return "\n".join(shown)


def _result(step: StepState) -> str:
    assert step.output
    result, describe = step.output.ending.result, step.node.step.function.describe
    text = describe(result) if describe else "" if result is None else json.dumps(result, ensure_ascii=False)
    if not describe and len(text) > _MAX_RESULT_LENGTH:
        text = f"{text[:_MAX_RESULT_LENGTH]}... (see all of it with `stepwell show`)"
    return printable(
        f"{step.node.name}: {short_path(step.output.url)}\n{textwrap.indent(text, '  ')}".rstrip()
    )


def print_warnings(steps: Iterable[StepState]) -> None:
    """Print the warnings of finished steps. One that several steps give is printed once."""
    names: dict[str, list[str]] = {}
    for step in steps:
        for text in _warnings(step):
            names.setdefault(text, []).append(step.node.name)
    for text, (name, *others) in list(names.items())[:_MAX_WARNINGS]:
        more = f" and {len(others):,} more" if others else ""
        print(printable(f"warning: {name}{more}: {text}"), file=sys.stderr)
    if len(names) > _MAX_WARNINGS:
        print(f"And {len(names) - _MAX_WARNINGS:,} more warnings. See them with --json.", file=sys.stderr)


def _warnings(step: StepState) -> list[str]:
    warnings = step.node.step.function.warnings
    found = warnings(step.output.ending.result) if warnings and step.output else None
    return [found] if isinstance(found, str) and found else list(map(str, found or ()))


def steps_as_json(steps: Iterable[StepState], files: Files) -> list[dict[str, Any]]:
    def describe(step: StepState) -> dict[str, Any]:
        return {
            "name": step.node.name,
            "function": step.node.function,
            "hash": step.node.hash,
            "state": State.PLANNED if step.state is State.PAUSED else step.state,
            "path": step.output.url if step.output else None,
            "result": step.output.ending.result if step.output else None,
            "region": step.output.ending.region if step.output else step.region,
            "moved_bytes": step.output.ending.moved_bytes if step.output else step.moved_bytes,
            "attempts": step.attempts,
            **({"warnings": warnings} if (warnings := _warnings(step)) else {}),
            **({} if step.state is State.CACHED else {"why": step.why}),
            **({"error": step.error, "log": step.log} if step.state is State.FAILED else {}),
        }

    return files.each(describe, steps)
