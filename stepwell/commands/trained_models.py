"""Finds, from a store's records alone, a run's weights and the settings that it was trained with."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from executor import Source, UsageError
from executor.api import Store
from posttrain.settings import Precision


@dataclass(frozen=True)
class TrainedModel:
    base: Path
    run: Path | None = None
    tokenizer: Path | None = None
    template: str | None = None
    template_kwargs: dict[str, Any] | None = None
    precision: Precision = "float32"


def find_model(store: Store, name: str, checkpoint: str | None, base: str | None) -> TrainedModel:
    """`name` is a training step, a step that reads one, a sweep's member, or a step that makes a model."""
    record = store.show(_find_step(store, name))
    arguments = _decoded(record["identity"]["arguments"])
    if reads := (arguments.get("run") or {}).get("step"):
        return find_model(store, reads, checkpoint or arguments.get("checkpoint"), base)
    if not {"model", "training"} <= arguments.keys():
        if checkpoint or base:
            raise UsageError(f"--checkpoint and --model need a training step, and {name} is not one.")
        return TrainedModel(_local(store.path(record["hash"])))

    def folder(artifact: dict[str, str]) -> Path:
        if "step" in artifact:
            return _local(store.path(artifact["step"]))
        return _source(record, artifact["source"], base if artifact == arguments["model"] else None)

    weights = _kept(store, record["hash"], checkpoint) if checkpoint else store.path(record["hash"])
    model, settings = folder(arguments["model"]), arguments
    if data := (arguments.get("data") or {}).get("step"):
        record = store.show(data)  # The step that read the data has the tokenizer and the template.
        settings = _decoded(record["identity"]["arguments"])
    settings = settings | (settings.get("reading") or {})
    tokenizer = settings.get("tokenizer")
    return TrainedModel(
        model,
        _local(weights),
        folder(tokenizer) if tokenizer and tokenizer != arguments["model"] else None,
        settings.get("chat_template"),
        settings.get("chat_template_kwargs"),
        arguments.get("compute", {}).get("precision", "float32"),
    )


def _find_step(store: Store, name: str) -> str:
    try:
        return store.find(name)
    except UsageError as error:
        try:
            return store.find(f"{name}/train*")  # A member has many steps.
        except UsageError:
            raise error from None


def _kept(store: Store, step: str, label: str) -> str:
    """Find a kept checkpoint, whether or not its run has finished."""
    found = store.checkpoints(step)
    kept = {each["label"]: each["path"] for each in found["checkpoints"] if each["label"] and each["current"]}
    if label not in kept:
        raise UsageError(f"{found['name']} has no checkpoint {label!r}. It kept {', '.join(kept) or 'none'}.")
    return f"{store.path(step)}/checkpoints/{label}" if found["state"] == "done" else kept[label]


def _source(record: dict[str, Any], pin: str, moved_to: str | None) -> Path:
    """Find a source of a step, and check that it still has the content that the step read."""
    url = next(location for location, pinned in record["sources"].items() if pinned == pin)
    url = moved_to or (url if "://" in url else os.path.join(record.get("directory", ""), url))
    if not (("://" in url or os.path.exists(url)) and Source(url).pin() == pin):
        raise UsageError(
            f"{url} does not hold what {record['name']} read. If the base model has moved, give --model."
        )
    return Source(url).pinned_to(pin).path


def _local(url: str) -> Path:
    return Source(url).pinned_to(Source(url).pin()).path if "://" in url else Path(url)


def _decoded(value: Any) -> Any:
    """Turn arguments, as they are hashed, into plain values. Artifacts stay as {"step"} or {"source"}."""
    match value:
        case {"type": _, "fields": inner} | {"tuple": list(inner)}:
            return _decoded(inner)
        case {"dict": list(pairs)}:
            return {str(key): _decoded(item) for key, item in pairs}
        case dict():
            return {key: _decoded(item) for key, item in value.items()}
        case list():
            return list(map(_decoded, value))
    return value
