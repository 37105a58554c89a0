"""Formats a launch's plan and results, as text and as JSON."""

import json
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from executor.hardware.places import LOCAL
from executor.plan.state import State, StepState
from executor.store.files import Files
from stepwell_common.text import count, printable, short_path, size, table

_MAX_RESULTS = 20
_MAX_RESULT_LENGTH = 600


def plan_table(rows: Collection[StepState]) -> str:
    on_a_fleet = any(row.region not in (None, LOCAL) for row in rows)

    def line(row: StepState) -> list[str]:
        where = [row.region or "", size(row.moved_bytes) if row.moved_bytes else ""] if on_a_fleet else []
        return [row.node.name, row.node.hash[:12], row.state, *where, row.why or ""]

    headings = ["step", "hash", "state", *(["region", "copied in"] if on_a_fleet else []), "why"]
    return table([headings, *map(line, rows)])


def tally(rows: Collection[StepState]) -> str:
    counts = Counter(row.state for row in rows)
    words = {State.PLANNED: "to run"}
    parts = [f"{counts[state]:,} {words.get(state, state)}" for state in State if counts[state]]
    if to_copy := sum(row.moved_bytes for row in rows if row.state is State.PLANNED):
        parts.append(f"at least {size(to_copy)} to copy between regions")
    return f"{count(len(rows), 'step')}: {', '.join(parts)}"


def results(rows: Collection[StepState]) -> str:
    """Format the result and path of each finished step that no other step depends on."""
    used = {other for row in rows for other in row.node.inputs}
    sinks = [row for row in rows if row.output and row.node.hash not in used]
    shown = [_result(row) for row in sinks[:_MAX_RESULTS]]
    if len(sinks) > len(shown):
        shown.append(f"And {len(sinks) - len(shown):,} more. See them with --json.")
    return "\n".join(shown)


def _result(row: StepState) -> str:
    assert row.output
    result, describe = row.output.result, row.node.step.function.describe
    text = describe(result) if describe else "" if result is None else json.dumps(result, ensure_ascii=False)
    if not describe and len(text) > _MAX_RESULT_LENGTH:
        text = f"{text[:_MAX_RESULT_LENGTH]}... (see all of it with `stepwell show`)"
    return printable(f"{row.node.name}: {short_path(row.output.url)}\n{textwrap.indent(text, '  ')}".rstrip())


def steps_as_json(rows: Iterable[StepState], files: Files) -> list[dict[str, Any]]:
    def describe(row: StepState) -> dict[str, Any]:
        return {
            "name": row.node.name,
            "function": row.node.function,
            "hash": row.node.hash,
            "state": State.PLANNED if row.state is State.PAUSED else row.state,
            "path": row.output.url if row.output else None,
            "result": row.output.result if row.output else None,
            "region": row.output.ending.region if row.output else row.region,
            "moved_bytes": row.output.ending.moved_bytes if row.output else row.moved_bytes,
            "attempts": row.attempts,
            **({} if row.state is State.CACHED else {"why": row.why}),
            **({"error": row.error, "log": row.log} if row.state is State.FAILED else {}),
        }

    return files.each(describe, rows)
