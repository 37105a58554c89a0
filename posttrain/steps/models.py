"""The `download` step, and what is known of a model before its step has run."""

import functools
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fsspec

from executor import Artifact, Context, Estimate, Source, Step, UsageError, step
from posttrain.hf.dimensions import ModelDims
from posttrain.hf.families import check_family
from posttrain.hub import HubModel, hub_config
from posttrain.steps.tokenize import TOKENIZER_BYTES

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]
_DOWNLOAD_RATE = 1e8  # bytes per second


def expected_dimensions(model: Artifact) -> ModelDims:
    """Return a model's dimensions without its weights, even if the step that makes it has not run."""
    while isinstance(model, Step) and not model.finished and _built_in(model) in ("download", "export"):
        model = model.arguments["model"]
    if isinstance(model, HubModel):
        config = hub_config(model.pinned)
    else:
        config = _config_at(model.url, model.pinned if isinstance(model, Source) else "")
    check_family(config)
    return ModelDims.from_config(config)


def later_stage_version(arguments: Mapping[str, Any]) -> str | None:
    """Give a new version to the calls in which 0.1.0 rounded a model's merged adapters away."""
    return (
        "2"
        if arguments["compute"].precision == "bfloat16" and _has_merged_adapters(arguments["model"])
        else None
    )


def _has_merged_adapters(model: Artifact) -> bool:
    """Whether a model is an export with LoRA merged into it, even if the step that makes it has not run."""
    if isinstance(model, Source):
        files, folder = fsspec.url_to_fs(model.url)
        export = folder.rstrip("/").removesuffix("/merged")
        return files.isdir(f"{export}/merged") and files.isdir(f"{export}/adapter")
    if not (isinstance(model, Step) and _built_in(model) == "export"):
        return False
    run = model.arguments["run"]
    training = run.arguments.get("training") if isinstance(run, Step) else None
    return bool(run and getattr(training, "adapter", True)) or _has_merged_adapters(model.arguments["model"])


def _built_in(step: Step) -> str | None:
    return step.function.__name__ if step.function.__module__.startswith("posttrain.") else None


@functools.cache  # `content` is there to be part of the key.
def _config_at(url: str, content: str) -> dict:
    files, folder = fsspec.url_to_fs(url)
    for file in (f"{folder}/config.json", f"{folder}/merged/config.json"):
        if files.isfile(file):
            return json.loads(files.cat_file(file))
    raise UsageError(f"{url} is not a Hugging Face model folder: it has no config.json.")


def _estimate_download(model: Source, weights: bool) -> Estimate:
    size = 2 * expected_dimensions(model).parameters if weights else 0
    return Estimate(
        1 + size / _DOWNLOAD_RATE, memory=TOKENIZER_BYTES, output_bytes=size, rough=True, disk=size
    )


@step(version="1", warm="posttrain", estimate=_estimate_download, notes=["commit"])
def download(ctx: Context, model: HubModel, weights: bool = True) -> dict:
    """Fetch a Hub model's config, tokenizer and safetensors weights, but never code or pickles."""
    from huggingface_hub import constants

    from posttrain.hf import folders
    from posttrain.hf.stages import ALL_ADAPTERS
    from posttrain.hf.weights import weight_files

    repo, commit = model.pinned.split("@")

    def fetch(patterns: list[str], ignore: str | None = "*/*") -> None:
        snapshot = fetch_from_hub(model, patterns, ignore)
        for file in {file for pattern in patterns for file in snapshot.glob(pattern)}:
            (copy := ctx.out / file.relative_to(snapshot)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)

    fetch(_SMALL_FILES)
    if weights:
        check_family(folders.read_json(folders.model_folder(ctx.out) / "config.json"))
        if (ctx.out / "model.safetensors.index.json").exists() and not constants.HF_HUB_OFFLINE:
            # A model in several files is large, and the Hub's cache would keep a second copy for ever.
            fetch_from_hub(model, ["model*.safetensors"], into=ctx.out)
            shutil.rmtree(ctx.out / ".cache", ignore_errors=True)
        else:
            fetch(["model*.safetensors"])
        fetch([f"{ALL_ADAPTERS}/{name}" for name in (folders.ADAPTER_CONFIG, folders.ADAPTER_WEIGHTS)], None)
        weight_files(ctx.out)
    return {"repo": repo, "commit": commit}


def fetch_from_hub(
    model: HubModel, patterns: list[str] = _SMALL_FILES, ignore: str | None = "*/*", into: Path | None = None
) -> Path:
    """Fetch these files `into` a folder, or else the Hub client's cache, and return their folder."""
    from huggingface_hub import snapshot_download

    repo, commit = model.pinned.split("@")
    return Path(
        snapshot_download(
            repo,
            revision=commit,
            allow_patterns=patterns,
            ignore_patterns=ignore,
            etag_timeout=10,
            local_dir=into,
        )
    )
