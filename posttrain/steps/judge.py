"""The `judge` step."""

import asyncio
import inspect
import json
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, starmap
from typing import Any

from executor import Artifact, Context, Estimate, Step, UsageError, step
from posttrain.endpoint.config import Endpoint
from posttrain.settings import check

_CONCURRENCY = 16  # calls of an async function
_MAX_UNJUDGED = 0.1  # of the prompts
_CALL_SECONDS, _REPLY_SECONDS = 0.001, 3.0  # guesses, which finished runs correct
_VERDICTS = "verdicts.json"
_ASK_AGAIN = (
    "Replies are stored. To get others, change the criteria, or the endpoint's revision or parameters, such "
    "as max_tokens if they are cut off."
)

type Case = tuple[str, ...]  # a prompt, and one answer or two
type Verdict = tuple[float | None, str | None]  # a score or the first answer's share of the win, and a reply


def judge(
    samples: Artifact, by: Callable | Endpoint, pairwise: bool = False, criteria: str | None = None
) -> Step:
    """Measure how often the tuned answers in the output of `generate` beat the base model's.

    Each answer gets a score, or with `pairwise` the two are compared in both orders. A function `by` takes
    (prompt, answer) or (prompt, first, second). An endpoint is told the `criteria`.
    """
    check(isinstance(samples, Artifact), "samples", samples, "a `generate` step; a pipeline needs `prompts`")
    if not isinstance(by, Endpoint):
        check(callable(by), "by", by, "a function or an Endpoint")
        check(criteria is None, "criteria", criteria, "left out when the judge is a function")
        names = ("prompt", "first", "second") if pairwise else ("prompt", "answer")
        try:
            inspect.signature(by).bind(*names)
        except TypeError:
            raise UsageError(f"With pairwise={pairwise}, the judge must take ({', '.join(names)}).") from None
    secrets = by.secrets if isinstance(by, Endpoint) else []
    return judge_samples(samples, by, pairwise, criteria).options(name="judge", secrets=secrets)


def _estimate(samples: Artifact, by: Callable | Endpoint) -> Estimate:
    from posttrain.planning.dataset_estimates import prompt_lengths

    if isinstance(samples, Step) and "prompts" in samples.arguments and not samples.finished:
        _, count = prompt_lengths(samples.arguments["prompts"])
    else:
        count = len(_read_samples(samples))
    each = _REPLY_SECONDS / by.concurrency if isinstance(by, Endpoint) else _CALL_SECONDS
    return Estimate(2 * count * each, rough=True)


def _describe(result: dict) -> str:
    error = f" ± {error:.1%}" if (error := result["judge/win_rate_stderr"]) is not None else ""
    counts = (f"{name}: {result[f'judge/{name}']}" for name in ("wins", "ties", "losses", "unjudged"))
    return f"Win rate against the base model: {result['judge/win_rate']:.1%}{error} ({', '.join(counts)})"


@step(version="1", estimate=_estimate, describe=_describe)
def judge_samples(
    ctx: Context, samples: Artifact, by: Callable | Endpoint, pairwise: bool, criteria: str | None
) -> dict:
    """Write `judgements.json`: the samples, with their verdicts and the tuned answer's share of the win."""
    rows = _read_samples(samples)
    cases = [_cases(row, pairwise) for row in rows]
    verdicts = _judge_all(ctx, list(dict.fromkeys(case for each in cases for case in each)), by, criteria)
    for row, own in zip(rows, cases, strict=True):
        row["verdicts"] = values = [verdicts[case][0] for case in own]
        row["replies"] = [reply for case in own if (reply := verdicts[case][1]) is not None]
        row["win"] = _win(values, pairwise)
    (ctx.out / "judgements.json").write_text(json.dumps(rows, indent=2, ensure_ascii=False), "utf-8")

    judged = [row for row in rows if row["win"] is not None]
    if (unjudged := len(rows) - len(judged)) > _MAX_UNJUDGED * len(rows):
        reply = next(reply for value, reply in verdicts.values() if value is None)
        example = "" if reply is None else f" One reply ends with {reply[-200:]!r}. {_ASK_AGAIN}"
        raise UsageError(f"The judge gave no verdict on {unjudged} of {len(rows)} prompts.{example}")
    return _metrics(judged, pairwise) | {"judge/unjudged": unjudged}


def _read_samples(samples: Artifact) -> list[dict[str, Any]]:
    file, keys = (
        samples.path / "samples.json" if samples.path.is_dir() else samples.path,
        ("prompt", "base", "tuned"),
    )
    try:
        rows = [{key: row[key] for key in keys} for row in json.loads(file.read_bytes())]
    except (OSError, ValueError, LookupError, TypeError):
        rows = []
    if not (rows and all(isinstance(text, str) for row in rows for text in row.values())):
        raise UsageError(f"{file} must be what `generate` writes: a JSON list of {', '.join(keys)} texts.")
    return rows


def _cases(row: dict[str, Any], pairwise: bool) -> list[Case]:
    """List what the judge is asked about a sample. The tuned answer comes first."""
    prompt, tuned, base = row["prompt"], row["tuned"], row["base"]
    if pairwise:
        return [] if tuned == base else [(prompt, tuned, base), (prompt, base, tuned)]
    return [(prompt, tuned), (prompt, base)]


def _win(values: list, pairwise: bool) -> float | None:
    if None in values:
        return None
    first, second = values or (0, 0)
    return (1 + (first - second if pairwise else (first > second) - (first < second))) / 2


def _metrics(rows: list[dict[str, Any]], pairwise: bool) -> dict[str, Any]:
    wins = [row["win"] for row in rows]
    metrics = _mean("judge/win_rate", wins) | {
        "judge/wins": sum(win > 0.5 for win in wins),
        "judge/ties": wins.count(0.5),
        "judge/losses": sum(win < 0.5 for win in wins),
    }
    if pairwise:
        firsts = [value for row in rows for value in row["verdicts"]]
        return metrics | {"judge/first_answer_win_rate": statistics.fmean(firsts or [0.5])}
    after, before = (_mean("judge/score", [row["verdicts"][side] for row in rows]) for side in (0, 1))
    return metrics | after | {"before": before}


def _mean(name: str, values: list[float]) -> dict[str, Any]:
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return {name: statistics.fmean(values), f"{name}_stderr": error}


def _judge_all(
    ctx: Context, cases: list[Case], by: Callable | Endpoint, criteria: str | None
) -> dict[Case, Verdict]:
    saved = json.loads((ctx.last_checkpoint.path / _VERDICTS).read_bytes()) if ctx.last_checkpoint else []
    done: dict[Case, Verdict] = {cases[number]: verdict for number, verdict in saved}
    pending = [case for case in cases if case not in done]

    def save() -> None:
        with ctx.checkpoint(len(done)) as folder:
            numbered = [(number, done[case]) for number, case in enumerate(cases) if case in done]
            (folder / _VERDICTS).write_text(json.dumps(numbered))

    if isinstance(by, Endpoint):
        from posttrain.endpoint.client import Client
        from posttrain.endpoint.verdicts import CRITERIA, ask

        found: Any = ask(Client(ctx, by), pending, criteria or CRITERIA)
    else:
        found = _call(by, pending)
    try:
        for verdicts in found:
            done |= verdicts
            ctx.progress(len(done), len(cases))
            if len(done) < len(cases) and ctx.checkpoint_due:
                save()
    except Exception:
        if len(done) > len(saved):  # A function may have paid for them.
            save()
        raise
    finally:
        found.close()  # Calls that are under way finish now, and are charged.
    return {case: done[case] for case in cases}


def _call(function: Callable, cases: Sequence[Case]) -> Iterator[dict[Case, Verdict]]:
    """Yield verdicts as they come. If one of several calls fails, the others' come before its error."""
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    async def awaited(case: Case, value: Any) -> Verdict:
        with _naming(case):
            return _checked(await value if inspect.isawaitable(value) else value, case)

    async def together(values: dict[Case, Any]) -> dict[Case, Any]:
        outcomes = await asyncio.gather(*starmap(awaited, values.items()), return_exceptions=True)
        return dict(zip(values, outcomes, strict=True))

    with asyncio.Runner() as runner:
        for batch in batched(cases, _CONCURRENCY if is_async else 1):
            with _naming(batch[0]):  # Outside the event loop, so that a plain function can run its own.
                values = {case: function(*case) for case in batch}
            outcomes = runner.run(together(values))
            errors = [each for each in outcomes.values() if isinstance(each, BaseException)]
            yield {case: each for case, each in outcomes.items() if each not in errors}
            if errors:
                raise errors[0]


@contextmanager
def _naming(case: Case) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"The judge was given {', '.join(repr(text[:500]) for text in case)}.")
        raise


def _checked(value: Any, case: Case) -> Verdict:
    if value is None:
        return None, None
    number, pairwise = float(value) if hasattr(value, "__float__") else math.nan, len(case) == 3
    expected = "None, or the first answer's share from 0 to 1" if pairwise else "None or a finite number"
    usable = 0 <= number <= 1 if pairwise else math.isfinite(number)
    check(usable, f"What the judge returns for the prompt {case[0][:60]!r}", value, expected)
    return number, None
