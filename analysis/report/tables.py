"""The page's tables: the ranking, final values, runs, settings and sampled answers."""

from collections.abc import Mapping, Sequence
from typing import Any

from analysis.archive.reader import read_samples
from analysis.formatting import format_means, format_number
from analysis.report.chart_data import run_keys
from analysis.report.colours import Colours
from analysis.report.markup import Html, join, table, tag
from analysis.report.swept import Effect
from analysis.runs.config import differing_keys, format_settings, format_value, seeds
from analysis.runs.run import Run
from analysis.study.groups import Group, Study
from analysis.study.significance import Verdict
from stepwell_common.text import listed

MAX_SAMPLED_RUNS, MAX_SAMPLES = 12, 50


def group_label(group: Group, colours: Colours) -> Html:
    return join([tag("span.dot", style=f"background:{colours[group]}"), group.label])


def _metric_heading(metric: str, arrow: str = "") -> Html:
    prefix, slash, leaf = metric.rpartition("/")
    return tag("th.number", tag("small", prefix + slash), leaf, arrow)


def _means(groups: Sequence[Group], metric: str) -> list[Html]:
    return [
        tag("td.number", mean, tag("span.faint", f" ± {deviation}") if deviation else None)
        for mean, deviation in format_means([group.score for group in groups], metric)
    ]


def ranking(study: Study, verdict: Verdict, colours: Colours) -> Html:
    goals = study.rule.goals if study.rule else []
    head = [tag("th.number", "#"), tag("th", "Group"), tag("th.number", "Runs")]
    head += [_metric_heading(goal.metric, " ↑" if goal.maximize else " ↓") for goal in goals]
    means = [_means(study.groups, goal.metric) for goal in goals]
    rows = []
    for place, group in enumerate(study.groups, 1):
        scored = bool(goals) and group.score.signed_mean(goals[0]) is not None
        finished = len(group.finished)
        cells = [
            tag("td.number.faint", place if scored else "–"),
            tag("td.name", group_label(group, colours)),
            tag(
                "td.number",
                finished,
                tag("span.faint", f" of {len(group.runs)}") if finished < len(group.runs) else None,
            ),
            *(column[place - 1] for column in means),
            tag("td", _gap_to_first(group, verdict)),
        ]
        rows.append(tag("tr.first" if scored and place == 1 else "tr", *cells))
    return table([*head, tag("th", "Behind the first" if verdict.leads else "")], rows, ".ranking")


def _gap_to_first(group: Group, verdict: Verdict) -> Html | None:
    if not group.finished:
        return tag("span.badge", listed(dict.fromkeys(run.state for run in group.runs)))
    if (lead := verdict.leads.get(group)) is None:
        return None
    gap = tag("span.gap", format_number(lead.size, 2) if lead.size else "tied")
    if lead.by_tie_break:
        gap = join([gap, tag("span.faint", f" in {lead.metric.rpartition('/')[2]} ")])
    if lead.noise is None:
        return join([gap, tag("span.badge", "noise unknown")])
    badge, words = (
        ("span.badge.unsure", "within noise") if lead.within_noise else ("span.badge", "beyond noise")
    )
    return join([gap, tag(badge, words, title=f"Noise is ±{format_number(lead.noise, 2)}")])


def _by_group(corner: str, rows: Mapping[str, list[Html]], groups: Sequence[Group], colours: Colours) -> Html:
    head = [tag("th", corner), *(tag("th.number.group", group_label(group, colours)) for group in groups)]
    return table(head, (tag("tr", tag("th", name), *cells) for name, cells in rows.items()), ".matrix")


def importance(effects: Sequence[Effect]) -> Html | None:
    rows = [
        tag(
            "tr",
            tag("td.name", effect.key),
            tag(
                "td",
                tag("progress", value=f"{effect.share:.3f}", aria_label=effect.key),
                f"{effect.share:.0%}",
            ),
            tag("td.number", f"{format_number(effect.low)} to {format_number(effect.high)}"),
        )
        for effect in effects
    ]
    head = ["Setting", "Share of the variance", tag("th.number", "Means over its values")]
    return table(head, rows, ".importance") if rows else None


def final_values(study: Study, colours: Colours) -> Html:
    names = sorted({name for run in study.runs for name in run.final})
    rows = {name: _means(study.groups, name) for name in names}
    return _by_group("Metric", rows, study.groups, colours)


def different_settings(study: Study, colours: Colours) -> Html | None:
    keys = differing_keys([group.settings for group in study.groups])
    rows = {
        key: [tag("td.number", format_value(group.settings.get(key))) for group in study.groups]
        for key in keys
    }
    return _by_group("Setting", rows, study.groups, colours) if keys else None


def shared_settings(study: Study) -> Html | None:
    different = set(differing_keys([group.settings for group in study.groups]))
    shared = {k: v for group in study.groups[:1] for k, v in group.settings.items() if k not in different}
    return _pairs(shared) if shared else None


def _pairs(values: Mapping[str, Any]) -> Html:
    return tag(
        "dl", *(tag("div", tag("dt", key), tag("dd", format_value(values[key]))) for key in sorted(values))
    )


def runs(study: Study, lengths: Mapping[Run, float | None], colours: Colours) -> Html:
    metrics = [goal.metric for goal in study.rule.goals] if study.rule else []
    head = ["Run", "", "Group", "State", "Seeds", "Tags", "Source"]
    keys = run_keys(study)
    rows = [
        tag(
            "tr",
            tag("td.name", tag("button.link", run.name, data_config=keys[run], title=f"id {run.id}")),
            tag(
                "td",
                tag("button.small", "Show alone", data_alone=keys[run], aria_label=f"Show {run.name} alone"),
            ),
            tag("td.name", group_label(group, colours)),
            tag(
                "td",
                run.state if run.known_state == "finished" else tag("span.badge.unsure", run.known_state),
            ),
            tag("td", format_settings(seeds(run))),
            tag(
                "td",
                ", ".join(map(format_value, tags)) if isinstance(tags := run.get("run.tags"), list) else tags,
            ),
            tag("td.faint", run.source),
            tag("td.number", "–" if (length := lengths[run]) is None else f"{length:,.0f}"),
            *(
                tag(
                    "td.number" if run.finished else "td.number.faint",
                    format_number(run.final[m]) if m in run.final else "–",
                )
                for m in metrics
            ),
        )
        for group in study.groups
        for run in group.runs
    ]
    return table([*head, tag("th.number", "Last step"), *map(_metric_heading, metrics)], rows)


def left_out(study: Study) -> Html | None:
    rows = [
        tag("tr", tag("td.name", run.name), tag("td.faint", run.source), tag("td", why))
        for run, why in study.left_out.items()
    ]
    return table(["Run", "Source", "Why"], rows) if rows else None


def samples(study: Study) -> Html | None:
    """Show sampled answers with a menu of runs, the best group's first."""
    options: list[Html] = []
    tables, keys = [], run_keys(study)
    for run in study.runs:
        if len(options) == MAX_SAMPLED_RUNS:
            break
        if found := read_samples(run):
            rows = (tag("tr", *(tag("td", text) for text in row.values())) for row in found[:MAX_SAMPLES])
            head = ["Prompt", "Base model", "Tuned model"]
            more = (
                tag("p.note", f"The first {MAX_SAMPLES} of {len(found):,}.") if found[MAX_SAMPLES:] else None
            )
            tables.append(tag("div.answers", table(head, rows), more, hidden="" if options else None))
            options.append(tag("option", keys[run], value=keys[run]))
    if not options:
        return None
    return join(
        [tag("label.pick", "Run ", tag("select", *options, id="sampled-run", autocomplete="off")), *tables]
    )
