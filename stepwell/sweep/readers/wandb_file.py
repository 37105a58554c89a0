"""Reads a W&B sweep file as it is. Each member is a `command` step, started as W&B's agent would start it."""

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from analysis.ranking import Goal, Rule
from executor import Step, command
from executor.api.config import ITERATIONS_VARIABLE, parse_value
from stepwell.sweep.readers import grid
from stepwell.sweep.readers.wandb_parameters import flatten_parameters, grid_values, search_range, wandb_value
from stepwell.sweep.spec import HalvingSpec, Point, Rung, SearchSpec, Selection, Sweep, check_size
from stepwell_common.text import suggest
from stepwell_common.yaml_file import Entry, required

DEFAULT_TRIALS = 20  # W&B would go on until someone stopped it.
_KEYS = (
    *("program", "method", "metric", "parameters", "command", "run_cap", "early_terminate"),
    *("name", "description", "project", "entity", "controller"),
)
_LAUNCH_KEYS = ("job", "image_uri", "scheduler", "launch", "queue")
_DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")
_MAX_BRACKETS = 30


def is_wandb_file(top: Entry) -> bool:
    keys = top.raw.keys() if top.is_mapping else set()
    return "experiment" not in keys and bool(keys & {"program", "parameters", "method"})


@dataclass(frozen=True)
class WandbProgram:
    words: list[Entry]
    program: str
    paths: dict[str, tuple[str, ...]]  # Dots in a key may be nesting, or part of a name.
    constants: Point
    overrides: Mapping[str, str]
    code: Sequence[str]
    env: Mapping[str, str]

    def configure(self, point: Point) -> dict[str, Any]:
        values = {key: entry.raw for key, entry in (self.constants | point).items()}
        for key, text in self.overrides.items():
            values[key] = parse_value(text, key) if text.startswith(("[", "{")) else text
        config: dict[str, Any] = {}
        for key in sorted(values):
            *parents, name = self.paths.get(key, (key,))
            section = config
            for parent in parents:
                section = section.setdefault(parent, {})
            section[name] = wandb_value(values[key])
        return config

    def build(self, config: dict[str, Any], point: Point) -> list[Step]:
        macros = _macros(config, self.program)
        argv = [word for entry in self.words for word in _expand_macros(entry, macros)]
        if argv[:1] == ["env"] and argv[1:] and not re.match(r"-|\w+=", argv[1]):
            del argv[0]
        return [command(argv, code=self.code, config=config).options(env=self.env)]


def _macros(config: dict[str, Any], program: str) -> dict[str, list[str]]:
    pairs = [f"{key}={value}" for key, value in config.items()]
    return {
        "env": ["env"],
        "interpreter": [sys.executable],
        "program": [program],
        "args": [f"--{pair}" for pair in pairs],
        "args_no_hyphens": pairs,
        "args_no_equals": [word for key, value in config.items() for word in (f"--{key}", str(value))],
        "args_no_boolean_flags": [
            f"--{key}" if value is True else f"--{key}={value}"
            for key, value in config.items()
            if value is not False
        ],
        "args_append_hydra": [f"+{pair}" for pair in pairs],
        "args_override_hydra": [f"++{pair}" for pair in pairs],
        "args_json": [json.dumps(config)],
        "args_json_file": ["{config}"],
    }


def _expand_macros(entry: Entry, macros: dict[str, list[str]]) -> list[str]:
    def variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise entry.error(f"the command needs the environment variable {match[1]}. Set it.")
        return os.environ[match[1]]

    word = entry.raw if isinstance(entry.raw, str) else entry.text()
    if not (macro := re.fullmatch(r"\$\{(\w+)\}", word)):
        return [re.sub(r"\$\{envvar:(\w+)\}", variable, word)]
    if macro[1] not in macros:
        raise entry.error(f"{word} is not a macro. {suggest(macro[1], macros)}")
    return macros[macro[1]]


def read_wandb(top: Entry, overrides: Mapping[str, str], code: Sequence[str], dry_run: bool) -> Sweep:
    fields = top.fields([*_KEYS, *_LAUNCH_KEYS])
    notes = [
        fields[key].locate(f"{key} is for W&B Launch, and is not honoured.")
        for key in _LAUNCH_KEYS
        if key in fields
    ]
    method = required(fields, "method", top, "grid").choice("grid", "random", "bayes")
    parameters = dict(flatten_parameters(required(fields, "parameters", top, "{lr: {values: [0.1, 0.01]}}")))
    paths = {".".join(path): path for path in parameters}
    if len(paths) < len(parameters):
        raise fields["parameters"].error(
            "a parameter is there both nested and with dots in its name. Remove one."
        )
    ranges = {key: search_range(parameters[path], notes) for key, path in paths.items()}
    constants = {key: each.choices[0] for key, each in ranges.items() if len(each.choices) == 1}
    ranges = {key: ranges[key] for key in sorted(ranges) if key not in constants and key not in overrides}

    selection, target = _metric(fields["metric"], method, notes) if "metric" in fields else (None, None)
    if selection is None and (method == "bayes" or "early_terminate" in fields):
        needy = fields.get("early_terminate", fields["method"])
        raise needy.error("this needs a metric to rank by. Add `metric: {name: loss, goal: minimize}`.")
    halving = None
    if selection and "early_terminate" in fields:
        halving = _hyperband(fields["early_terminate"], selection.rule, notes)

    cap = fields["run_cap"].integer() if "run_cap" in fields else None
    points: list[Point] = [{}]
    search = None
    if method == "grid":
        axes = [[{key: value} for value in grid_values(each)] for key, each in ranges.items()]
        check_size(min(grid.size(axes), cap or grid.size(axes)), fields["parameters"])
        points = grid.product(axes, cap)
    else:
        check_size(cap or 0, fields.get("run_cap", top))
        search = SearchSpec(ranges, method == "bayes", cap or DEFAULT_TRIALS, target=target)
        if cap is None:
            notes.append(
                fields["method"].locate(f"without run_cap or --trials, this ends at {DEFAULT_TRIALS} runs.")
            )

    env = {f"WANDB_{key.upper()}": fields[key].text() for key in ("project", "entity") if key in fields}
    env |= {ITERATIONS_VARIABLE: halving.rule.goal.metric} if halving else {}
    words = _command(top, fields)
    program = (
        _program(top, fields, notes if dry_run else None) if any(w.raw == "${program}" for w in words) else ""
    )
    experiment = WandbProgram(words, program, paths, constants, overrides, code, env)
    return Sweep(
        top.file, experiment, points, selection=selection, halving=halving, search=search, notes=notes
    )


def _command(top: Entry, fields: dict[str, Entry]) -> list[Entry]:
    if "command" not in fields:
        return [top.with_value(word) for word in _DEFAULT_COMMAND]
    if not isinstance(fields["command"].raw, list) or not fields["command"].raw:
        raise fields["command"].error("command must be a list with one word on each line. No shell reads it.")
    return fields["command"].items()


def _program(top: Entry, fields: dict[str, Entry], notes: list[str] | None) -> str:
    """Find the program: in the working directory, as W&B's agent does, or else beside the file."""
    entry = required(fields, "program", top, "train.py")
    name = entry.text()
    if os.path.isfile(name) or not name.endswith((".py", ".sh")):
        return name
    if (beside := top.file.parent / name).is_file():
        return str(beside)
    problem = f"the program {name} is neither in the working directory nor beside this file. Check the path."
    if notes is None:
        raise entry.error(problem)
    notes.append(entry.locate(problem))
    return name


def _metric(entry: Entry, method: str, notes: list[str]) -> tuple[Selection, float | None]:
    fields = entry.fields(["name", "goal", "target", "impute", "impute_while_running"])
    maximize = "goal" in fields and fields["goal"].choice("minimize", "maximize") == "maximize"
    name = required(fields, "name", entry, "loss")
    for key in sorted(fields.keys() & {"impute", "impute_while_running"}):
        notes.append(fields[key].locate(f"{key} is not honoured: a failed run counts as the worst."))
    if "target" in fields and method == "grid":
        notes.append(fields["target"].locate("target is not honoured in a grid, all of which is run."))
    selection = Selection(
        name, Rule(Goal(name.text(), maximize)), mean_over=(), must_be_logged=method == "bayes"
    )
    return selection, fields["target"].number() if "target" in fields else None


def _hyperband(entry: Entry, rule: Rule, notes: list[str]) -> HalvingSpec:
    fields = entry.fields(["type", "min_iter", "max_iter", "s", "eta", "strict"])
    required(fields, "type", entry, "hyperband").choice("hyperband")
    eta = fields["eta"].number() if "eta" in fields else 3
    if not 1 < eta <= 1000:
        raise fields["eta"].error("eta must be above 1, and at most 1000.")
    if "strict" in fields and not fields["strict"].boolean():
        notes.append(fields["strict"].locate("strict: false is not honoured: runs are cut at every bracket."))
    if "max_iter" in fields:
        if "min_iter" in fields:
            notes.append(fields["min_iter"].locate("min_iter is not honoured beside max_iter, as in W&B."))
        count = min(required(fields, "s", entry, "2").integer(), _MAX_BRACKETS)
        brackets = {int(fields["max_iter"].integer() / eta ** (n + 1)) for n in range(count)} - {0}
    else:
        first = required(fields, "min_iter", entry, "3").integer()
        brackets = {int(first * eta**n) for n in range(_MAX_BRACKETS)}
    if not brackets:
        raise entry.error("this leaves no bracket. Raise max_iter, or lower eta.")
    rungs = tuple(Rung(iteration=each) for each in sorted(brackets))
    return HalvingSpec(rule, rungs, keep=1 / eta, as_wandb=True)
