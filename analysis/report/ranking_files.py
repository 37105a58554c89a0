"""Writes the ranking as CSV, Markdown and LaTeX. Users' text stays text in each."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from analysis.formatting import format_means
from analysis.study.groups import Group, Study
from analysis.study.significance import Verdict
from stepwell_common.text import listed

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",  # After a row's \\, these would be read as its options.
    "±": r"$\pm$",
    "×": r"$\times$",
    "−": "$-$",
    "–": "--",
    "∞": r"$\infty$",
    "…": r"\ldots{}",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
}


def ranking_files(study: Study, verdict: Verdict) -> dict[str, str]:
    """Get the text of each file, by its extension."""
    rows = _formatted(study, verdict)
    caption = f"{verdict.headline}. Final values, as mean ± standard deviation over seeds."
    return {"csv": _csv(study, verdict), "md": _markdown(rows, caption), "tex": _latex(rows, caption)}


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """Format rows as CSV. Text that a spreadsheet would take for a formula gets a quote in front."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell for cell in row]
        for row in rows
    )
    return text.getvalue()


def _place(study: Study, index: int) -> int | None:
    scored = study.rule and study.groups[index].score.signed_mean(study.rule.goal) is not None
    return index + 1 if scored else None


def _note(group: Group, verdict: Verdict) -> str:
    if not group.finished:
        return listed(dict.fromkeys(run.state for run in group.runs))
    lead = verdict.leads.get(group)
    return "within noise of the first" if lead and lead.within_noise else ""


def _csv(study: Study, verdict: Verdict) -> str:
    metrics = [goal.metric for goal in study.rule.goals] if study.rule else []
    keys = list(dict.fromkeys(key for group in study.groups for key in group.key if key != "group"))
    columns = [f"{metric} {part}" for metric in metrics for part in ("mean", "std")]
    rows: list[list[object]] = [["rank", "group", *keys, "finished runs", "runs", *columns, "note"]]
    for index, group in enumerate(study.groups):
        values = [value for m in metrics for value in (group.score.metrics.get(m), group.score.stdev(m))]
        about = [_place(study, index), group.label, *map(group.key.get, keys)]
        rows.append([*about, len(group.finished), len(group.runs), *values, _note(group, verdict)])
    return csv_text(rows)


def _formatted(study: Study, verdict: Verdict) -> list[list[str]]:
    goals = study.rule.goals if study.rule else []
    columns = [format_means([group.score for group in study.groups], goal.metric) for goal in goals]
    rows = [["#", "Group", "Runs", *(f"{g.metric} {'↑' if g.maximize else '↓'}" for g in goals), "Note"]]
    for index, group in enumerate(study.groups):
        done, runs = len(group.finished), len(group.runs)
        about = [
            str(_place(study, index) or "–"),
            group.label,
            f"{done} of {runs}" if done < runs else str(runs),
        ]
        rows.append([*about, *(" ± ".join(filter(None, c[index])) for c in columns), _note(group, verdict)])
    return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]


def _is_text(heading: str) -> bool:
    return heading in ("Group", "Note")


def _markdown(rows: list[list[str]], caption: str) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#@]|:(?=//)|(?<=www)\.", r"\\\g<0>", " ".join(text.split()))

    head, *body = [[escape(cell) for cell in row] for row in rows]
    rule = [":--" if _is_text(heading) else "--:" for heading in rows[0]]
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, rule, *body]) + f"\n*{escape(caption)}*\n"


def _latex(rows: list[list[str]], caption: str) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX.get(c, c) for c in " ".join(text.split()) if c.isprintable())

    head, *body = ["    " + " & ".join(map(escape, row)) + r" \\" for row in rows]
    alignment = "".join("l" if _is_text(heading) else "r" for heading in rows[0])
    lines = [r"% Needs \usepackage{booktabs}", r"\begin{table}", r"  \centering"]
    lines += [rf"  \caption{{{escape(caption)}}}", rf"  \begin{{tabular}}{{{alignment}}}", r"    \toprule"]
    lines += [head, r"    \midrule", *body, r"    \bottomrule", r"  \end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"
