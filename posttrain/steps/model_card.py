"""Traces how an export was made, and writes that as a model card. Of a file, only its name is told."""

import json
import re
from dataclasses import fields, is_dataclass
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from executor import Artifact, Source, Step
from posttrain.endpoint.config import Endpoint
from posttrain.hub import HubModel
from posttrain.settings import Loss, Training
from posttrain.steps.export import export
from posttrain.steps.models import describe_model, download
from posttrain.steps.on_policy import train_distill, train_grpo
from posttrain.steps.train import train_dpo, train_sft

type Stage = list[tuple[str, str]]  # its settings, by name

_METHODS = {train_sft: "sft", train_dpo: "dpo", train_grpo: "grpo", train_distill: "distillation"}
_LEFT_OUT = ("eval_every", "keep_every")


def lineage(model: Artifact) -> tuple[HubModel | str, list[Stage]]:
    """Return the model that an export began as, and its stages of training, first to last."""
    stages: list[Stage] = []
    while isinstance(model, Step) and model.function is export:
        run, checkpoint = model.arguments["run"], model.arguments["checkpoint"]
        while isinstance(run, Step) and run.function in _METHODS:
            stages.append(_stage(run, checkpoint))
            run, checkpoint = run.arguments["continue_from"], run.arguments["continue_checkpoint"]
        if run:
            stages.append([("method", "other"), ("run", _name(run))])
        model = model.arguments["model"]
    if isinstance(model, Step) and model.function in (download, describe_model):
        model = model.arguments["model"]
    return model if isinstance(model, HubModel) else _name(model), stages[::-1]


def model_card(repo: str, base: HubModel | str, stages: list[Stage], metrics: dict, is_adapter: bool) -> str:
    name = base.pinned if isinstance(base, HubModel) else base
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["stepwell", *sorted({dict(stage)["method"] for stage in stages} - {"other"})],
    } | ({"base_model": name.partition("@")[0]} if isinstance(base, HubModel) else {})
    kind = "A LoRA adapter for" if is_adapter else "A model trained from"
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---", ""]
    lines += [f"# {repo}", "", f"{kind} {_code(name)}, made with Stepwell.", ""]
    if not is_adapter:
        lines += ["The weights are in float32. A cast to bfloat16 can round away much of a small update.", ""]
    for number, stage in enumerate(stages, 1):
        lines += [f"## Stage {number}", "", *_table(["Setting", "Value"], stage)]
    if after := {metric: value for metric, value in metrics.items() if isinstance(value, int | float)}:
        rows = [
            (metric, _name(metrics.get("before", {}).get(metric, "")), _name(after[metric]))
            for metric in sorted(after)
        ]
        lines += ["## Evaluation", "", *_table(["Metric", "Before the last stage", "After"], rows)]
    return "\n".join(lines)


def _stage(run: Step, checkpoint: str | None) -> Stage:
    given = run.arguments
    data = (
        given["data"].arguments.get("train", given["data"])
        if isinstance(given["data"], Step)
        else given["data"]
    )
    settings = {"method": _METHODS[run.function], "data": data}
    if run.function is train_dpo:
        loss = given["loss"] or Loss()
        settings["loss"] = " + ".join(f"{weight:g} × {_name(term)}" for term, weight in loss.terms)
        settings |= {"beta": given["beta"], "label_smoothing": loss.label_smoothing or None}
        settings["simpo_gamma"] = loss.simpo_gamma if "simpo" in dict(loss.terms) else None
    if "rollouts" in given:
        settings |= {name: given.get(name) for name in ("rewards", "teacher", "rollouts", "loss")}
    for field in fields(Training):
        value = getattr(given["training"], field.name)
        settings[field.name] = None if value == field.default or field.name in _LEFT_OUT else value
    settings |= {"precision": given["compute"].precision, "checkpoint": checkpoint}
    settings["continues"] = given["continue_from"] and "the stage before, with its optimizer's state"
    return [(name, _name(value)) for name, value in settings.items() if value is not None]


def _name(value: Any) -> str:
    if isinstance(value, Source):
        return (
            value.location
            if value.location.startswith("hf://")
            else PurePosixPath(urlsplit(value.location).path).name
        )
    if isinstance(value, Endpoint):
        return value.model
    if isinstance(value, Step) and value.function in (download, describe_model):
        model = value.arguments["model"]
        return model.pinned if isinstance(model, HubModel) else _name(model)
    if isinstance(value, Artifact):
        return f"the output of {getattr(value, 'name', 'a step')}"
    if is_dataclass(value):
        return ", ".join(f"{field.name}={_name(getattr(value, field.name))}" for field in fields(value))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_name, value))}]"
    if isinstance(value, dict):
        return ", ".join(f"{_name(key)}: {_name(item)}" for key, item in value.items())
    if callable(value):
        return getattr(getattr(value, "func", value), "__name__", type(value).__name__)
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _table(header: list[str], rows: list) -> list[str]:
    cells = [header, ["---"] * len(header), *([_code(cell) for cell in row] for row in rows)]
    return [*(f"| {' | '.join(row)} |" for row in cells), ""]


def _code(text: str) -> str:
    """Make a code span that no text can end."""
    return text and f"`{re.sub(r'[`|\s]+', ' ', text)}`"
