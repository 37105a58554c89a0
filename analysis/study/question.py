"""Says how to filter, group and rank runs, and reads that from a report file:

title: LoRA against full DPO
sources:
  new: outputs
  old: {path: archives/full, metrics: {eval/*: eval/val/*}, config: {learning_rate: lr}, step_offset: 1}
select: {maximize: eval/val/dpo_accuracy, then_minimize: eval/val/loss}
groups:
  Full DPO: {source: old}
  Best LoRA: {source: new, where: {adapter.rank: 64}, best: true}
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from analysis.archive.reader import read_archive
from analysis.errors import AnalysisError
from analysis.ranking import Rule
from analysis.runs.examples import FIELDS
from analysis.runs.filters import Condition, Filter
from analysis.runs.run import Row, Run
from stepwell_common.text import suggest
from stepwell_common.yaml_file import Entry, read_yaml

type Refresh = Callable[[str], None]


@dataclass(frozen=True)
class NamedGroup:
    name: str
    where: Filter = ()
    exclude: tuple[Filter, ...] = ()
    best: bool = False


@dataclass(frozen=True)
class Question:
    """How to filter, group and rank. By default, groups go by all settings and the rule is guessed."""

    by: tuple[str, ...] = ()
    rule: Rule | None = None
    where: Filter = ()
    exclude: tuple[Filter, ...] = ()
    ignore: tuple[str, ...] = ()
    groups: tuple[NamedGroup, ...] = ()
    title: str = ""

    def merged_with(self, other: "Question") -> "Question":
        """Merge two questions. Filters add up; otherwise `other` takes precedence."""
        return Question(
            by=other.by or self.by,
            rule=other.rule or self.rule,
            where=self.where + other.where,
            exclude=self.exclude + other.exclude,
            ignore=self.ignore + other.ignore,
            groups=self.groups + other.groups,
            title=other.title or self.title,
        )


def read_sources(
    sources: Iterable[str | os.PathLike[str]], refresh: Refresh = lambda source: None
) -> tuple[list[Run], Question]:
    """Read the runs of archives, stores and report files, and the report files' question.

    `refresh` is called with each archive or store before it is read.
    """
    runs, question = [], Question()
    for source in dict.fromkeys(os.fspath(source) for source in sources):
        if source.lower().endswith((".yaml", ".yml")):
            found, asked = _read_report_file(Path(source), refresh)
            question = question.merged_with(asked)
        else:
            found = _read(source, refresh)
        runs += found
    return runs, question


def _read(source: str, refresh: Refresh) -> list[Run]:
    refresh(source)
    if runs := read_archive(source):
        return runs
    raise AnalysisError(f"{source} holds no runs: no folder in it has a run_metadata.json or a history.")


def _read_report_file(path: Path, refresh: Refresh) -> tuple[list[Run], Question]:
    top = read_yaml(path, AnalysisError)
    fields = top.fields(["title", "sources", "select", "by", "where", "exclude", "ignore", "groups"])
    if (declared := fields.get("sources")) is None:
        raise top.error("a report file needs `sources:`, with the archives or stores to read.")
    sources = (
        declared.fields()
        if declared.is_mapping
        else {_source_fields(item)["path"].text(): item for item in declared.items()}
    )
    groups = fields["groups"].fields() if "groups" in fields else {}
    question = Question(
        by=fields["by"].texts() if "by" in fields else (),
        rule=Rule.from_yaml(fields["select"]) if "select" in fields else None,
        where=_filter(fields.get("where")),
        exclude=_filters(fields.get("exclude")),
        ignore=fields["ignore"].texts() if "ignore" in fields else (),
        groups=tuple(_group(name, entry, sources) for name, entry in groups.items()),
        title=fields["title"].text(allow_empty=True) if "title" in fields else "",
    )
    return [run for name, entry in sources.items() for run in _source(name, entry, refresh)], question


def _filter(entry: Entry | None) -> Filter:
    conditions = []
    for item in entry.items() if entry else ():
        if item.is_mapping:
            for key, value in item.fields().items():
                values = [value] if value.raw is None else value.items()  # An empty value matches null.
                conditions.append(Condition(key, "=", tuple(each.text(allow_empty=True) for each in values)))
        else:
            conditions.append(Condition.parse(item.text()))
    return tuple(conditions)


def _filters(entry: Entry | None) -> tuple[Filter, ...]:
    return tuple(found for item in (entry.items() if entry else ()) if (found := _filter(item)))


def _group(name: str, entry: Entry, sources: Mapping[str, Entry]) -> NamedGroup:
    fields = entry.fields(["source", "where", "exclude", "best"])
    where = _filter(fields.get("where"))
    if source := fields.get("source"):
        for wanted in source.texts():
            if wanted not in sources:
                raise source.error(f"no source is called {wanted!r}. {suggest(wanted, sources)}")
        where = (Condition("run.source", "=", source.texts()), *where)
    return NamedGroup(
        name, where, _filters(fields.get("exclude")), "best" in fields and fields["best"].boolean()
    )


def _source_fields(entry: Entry) -> dict[str, Entry]:
    fields = entry.fields(["path", "metrics", "config", "step", "step_offset"]) if entry.is_mapping else {}
    if entry.is_mapping and "path" not in fields:
        raise entry.error("this source needs a `path:`.")
    return fields or {"path": entry}


def _source(name: str, entry: Entry, refresh: Refresh) -> list[Run]:
    fields = _source_fields(entry)
    location = fields["path"].text()
    if "://" not in location:
        location = str(entry.file.parent / Path(location).expanduser())
    try:
        runs = _read(location, refresh)
    except AnalysisError as error:
        raise entry.error(str(error)) from error
    metrics = _renamer(fields.get("metrics"), "metric", {key for run in runs for key in run.summary})
    config = _renamer(fields.get("config"), "config key", {key for run in runs for key in run.config})
    step_key = fields["step"].text() if "step" in fields else None
    if step_key and not any(step_key in row for run in runs for row in run.rows()):
        raise fields["step"].error(f"no run of this source logged {step_key!r}.")

    def per_example(name: str) -> str:
        return name if name in FIELDS else metrics(name)

    return [
        replace(
            run,
            source=name,
            config=_renamed(run.config, config),
            summary=_renamed(run.summary, metrics),
            rows=partial(_renamed_rows, run.rows, metrics) if "metrics" in fields else run.rows,
            examples=partial(_renamed_rows, run.examples, per_example) if run.has_examples else tuple,
            step_key=step_key and metrics(step_key),
            step_offset=fields["step_offset"].number(allow_fraction=False) if "step_offset" in fields else 0,
        )
        for run in runs
    ]


def _renamer(entry: Entry | None, noun: str, known: set[str]) -> Callable[[str], str]:
    """Build a function from `old: new` lines. A name that ends in `*` renames a prefix."""
    exact, prefixes = {}, {}
    for old, value in entry.fields().items() if entry else ():
        new = value.text()
        if old.endswith("*") != new.endswith("*"):
            raise value.error("either both names end in `*` or neither does.")
        if old.endswith("*") and any(name.startswith(old[:-1]) for name in known):
            prefixes[old[:-1]] = new[:-1]
        elif old in known:
            exact[old] = new
        else:
            raise value.error(f"no run of this source has the {noun} {old!r}. {suggest(old, known)}")

    @cache
    def rename(name: str) -> str:
        if name in exact or name.startswith("_"):
            return exact.get(name, name)
        prefix = max((prefix for prefix in prefixes if name.startswith(prefix)), key=len, default="")
        return prefixes.get(prefix, "") + name.removeprefix(prefix)

    return rename


def _renamed(row: Row, rename: Callable[[str], str]) -> Row:
    """Rename a row's keys. A renamed value replaces one that already had the new name."""
    return {rename(key): row[key] for key in sorted(row, key=lambda key: rename(key) != key)}


def _renamed_rows(rows: Callable[[], Iterable[Row]], rename: Callable[[str], str]) -> Iterator[Row]:
    return (_renamed(row, rename) for row in rows())
