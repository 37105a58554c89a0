"""The steps that provide a model, and what is known of a model before its step has run."""

import functools
import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fsspec

from executor import Artifact, Context, Estimate, Source, Step, UsageError, step
from posttrain.hf import custom
from posttrain.hf.architecture import Architecture
from posttrain.hf.families import Family, describe
from posttrain.hf.families.gemma import misnames_gelu
from posttrain.hub import HubModel, hub_config
from posttrain.steps.tokenize import TOKENIZER_BYTES

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]
_DOWNLOAD_RATE = 1e8  # bytes per second
_MAY_BE_GEMMA_1 = re.compile(r"gemma(?![-_]?[23](?!b))", re.IGNORECASE)  # gemma-2b, but not gemma-2-2b


def expected_architecture(model: Artifact) -> Architecture:
    """Describe a model without its weights, even if the step that makes it has not run."""
    while isinstance(model, Step) and not model.finished and _built_in(model) in ("download", "export"):
        model = model.arguments["model"]
    if isinstance(model, Step) and not model.finished and _built_in(model) == "describe_model":
        return describe(_config_of(model.arguments["model"]), model.arguments["family"])
    return describe(_config_of(model))


def _config_of(model: Artifact) -> dict:
    if isinstance(model, HubModel):
        return hub_config(model.pinned)
    return _config_at(model.url, model.pinned if isinstance(model, Source) else "")


def model_version(arguments: Mapping[str, Any]) -> str | None:
    """Give a new version to the calls whose model 0.1.0 computed wrongly. These rules are, in effect, hashed.

    It rounded merged adapters away in bfloat16, and gave Gemma 1 the exact GELU.
    """
    if _misnames_gelu(arguments["model"]):
        return "3"
    is_rounded = arguments["compute"].precision == "bfloat16" and _has_merged_adapters(arguments["model"])
    return "2" if is_rounded else None


def _misnames_gelu(model: Artifact) -> bool:
    while isinstance(model, Step) and _built_in(model) in ("download", "export"):
        model = model.arguments["model"]
    if isinstance(model, HubModel):  # No other model's hash should have to wait for its config.json.
        return bool(_MAY_BE_GEMMA_1.search(model.location)) and misnames_gelu(_latest_config(model.location))
    try:
        return isinstance(model, Source) and misnames_gelu(_read_config(model.url))
    except (UsageError, ValueError):
        return False  # The plan or the step reports it.


@functools.cache
def _latest_config(location: str) -> dict:
    return hub_config(HubModel(location).pin())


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
    return _read_config(url)


def _read_config(url: str) -> dict:
    files, folder = fsspec.url_to_fs(url)
    for file in (f"{folder}/config.json", f"{folder}/merged/config.json"):
        if files.isfile(file):
            return json.loads(files.cat_file(file))
    raise UsageError(f"{url} is not a Hugging Face model folder: it has no config.json.")


def _estimate_download(model: Source, weights: bool) -> Estimate:
    return _fetching(2 * expected_architecture(model).parameters if weights else 0)


def _fetching(size: int) -> Estimate:
    return Estimate(
        1 + size / _DOWNLOAD_RATE, memory=TOKENIZER_BYTES, output_bytes=size, rough=True, disk=size
    )


@step(version="1", warm="posttrain", estimate=_estimate_download, notes=["commit"])
def download(ctx: Context, model: HubModel, weights: bool = True) -> dict:
    """Fetch a Hub model's config, tokenizer and safetensors weights, but never code or pickles."""
    from posttrain.hf import folders

    _fetch(model, _SMALL_FILES, ctx.out)
    if weights:
        folders.read_architecture(folders.model_folder(ctx.out))  # to refuse it early
        _fetch_weights(model, ctx.out)
    return _origin(model)


def _estimate_describing(model: Artifact, family: Family) -> Estimate:
    return _fetching(2 * describe(_config_of(model), family).parameters)


@step(version="1", warm="posttrain", estimate=_estimate_describing, notes=["commit"])
def describe_model(ctx: Context, model: Artifact, family: Family) -> dict:
    """Fetch or copy a model, and add to its config.json the architecture that `family` reads from it."""
    from posttrain.hf import folders

    if isinstance(model, HubModel):
        _fetch(model, _SMALL_FILES, ctx.out)
    else:
        _copy(
            folders.model_folder(model.path), [*_SMALL_FILES, "model*.safetensors", "all_adapters/*"], ctx.out
        )
    config = folders.read_json(folders.model_folder(ctx.out) / "config.json")
    architecture = describe(config, family)
    if isinstance(model, HubModel):
        _fetch_weights(model, ctx.out)
    custom.check_weights(architecture, ctx.out)
    folders.write_json(ctx.out / "config.json", config | {custom.KEY: custom.to_json(architecture)})
    return _origin(model) if isinstance(model, HubModel) else {}


def _fetch(model: HubModel, patterns: list[str], out: Path, ignore: str | None = "*/*") -> None:
    _copy(fetch_from_hub(model, patterns, ignore), patterns, out)


def _copy(folder: Path, patterns: list[str], out: Path) -> None:
    for file in {file for pattern in patterns for file in folder.glob(pattern)}:
        (copy := out / file.relative_to(folder)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)


def _fetch_weights(model: HubModel, out: Path) -> None:
    from huggingface_hub import constants

    from posttrain.hf.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS
    from posttrain.hf.stages import ALL_ADAPTERS
    from posttrain.hf.weights import weight_files

    if (out / "model.safetensors.index.json").exists() and not constants.HF_HUB_OFFLINE:
        # A model in several files is large, and the Hub's cache would keep a second copy for ever.
        fetch_from_hub(model, ["model*.safetensors"], into=out)
        shutil.rmtree(out / ".cache", ignore_errors=True)
    else:
        _fetch(model, ["model*.safetensors"], out)
    _fetch(model, [f"{ALL_ADAPTERS}/{name}" for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)], out, None)
    weight_files(out)


def _origin(model: HubModel) -> dict:
    repo, commit = model.pinned.split("@")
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
