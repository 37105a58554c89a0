"""The steps whose output is a model folder: `download` and `export`."""

import functools
import json
import shutil
from pathlib import Path

import fsspec

from executor import Artifact, Context, Estimate, Source, Step, UsageError, step
from posttrain.hf.dimensions import ModelDims
from posttrain.hf.families import check_family
from posttrain.hub import HubModel, hub_config
from posttrain.steps.tokenize import TOKENIZER_BYTES, TOKENIZER_SECONDS

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]
_DOWNLOAD_RATE, _MERGE_RATE = 1e8, 2e8  # bytes per second


def expected_dimensions(model: Artifact) -> ModelDims:
    """Return a model's dimensions without its weights, even if the step that makes it has not run."""
    while isinstance(model, Step) and not model.finished and model.function in (download, export):
        model = model.arguments["model"]
    if isinstance(model, HubModel):
        config = hub_config(model.pinned)
    else:
        config = _config_at(model.url, model.pinned if isinstance(model, Source) else "")
    check_family(config)
    return ModelDims.from_config(config)


@functools.cache  # `content` is there to be part of the key.
def _config_at(url: str, content: str) -> dict:
    files, folder = fsspec.url_to_fs(url)
    for file in (f"{folder}/config.json", f"{folder}/merged/config.json"):
        if files.isfile(file):
            return json.loads(files.cat_file(file))
    raise UsageError(f"{url} is not a Hugging Face model folder: it has no config.json.")


def _estimate_download(model: Source, weights: bool) -> Estimate:
    size = 2 * expected_dimensions(model).parameters if weights else 0
    return Estimate(1 + size / _DOWNLOAD_RATE, memory=TOKENIZER_BYTES, output_bytes=size, rough=True)


@step(version="1", estimate=_estimate_download)
def download(ctx: Context, model: HubModel, weights: bool = True) -> dict:
    """Fetch a Hub model's config, tokenizer and safetensors weights, but never code or pickles."""
    from huggingface_hub import snapshot_download

    from posttrain.hf import folders
    from posttrain.hf.weights import weight_files

    repo, commit = model.pinned.split("@")

    def fetch(patterns: list[str]) -> None:
        snapshot = snapshot_download(
            repo, revision=commit, allow_patterns=patterns, ignore_patterns=["*/*"], etag_timeout=10
        )
        for file in {file for pattern in patterns for file in Path(snapshot).glob(pattern)}:
            shutil.copyfile(file, ctx.out / file.name)

    fetch(_SMALL_FILES)
    if weights:
        check_family(folders.read_json(folders.model_folder(ctx.out) / "config.json"))
        fetch(["model*.safetensors"])
        weight_files(ctx.out)
    return {"repo": repo, "commit": commit}


def _estimate_export(model: Artifact) -> Estimate:
    dimensions = expected_dimensions(model)
    size = 4 * dimensions.parameters
    memory = TOKENIZER_BYTES + 8 * dimensions.head_params  # its largest tensor, twice
    return Estimate(size / _MERGE_RATE, TOKENIZER_SECONDS, 0.3, memory, output_bytes=size, rough=True)


def _describe_export(result: dict) -> str:
    readers = {"merged": "transformers", "adapter": "PEFT"}
    return "The model is in " + " and ".join(f"{name}/ (for {readers[name]})" for name in result["folders"])


@step(version="1", estimate=_estimate_export, describe=_describe_export)
def export(
    ctx: Context,
    model: Artifact,
    run: Artifact | None = None,
    checkpoint: str | None = None,
    tokenizer: Artifact | None = None,
    chat_template: str | None = None,
) -> dict:
    """Write `run`, trained from `model`, as `merged/`, and also as `adapter/` if it is LoRA."""
    from posttrain.data.chat import ChatTemplate, load_tokenizer
    from posttrain.hf import folders

    base = folders.model_folder(model.path)
    trained = folders.trained_folder(run.path if run else None, checkpoint)
    written = ["merged"]
    folders.write_merged(ctx.out / "merged", base, trained)
    if trained and folders.read_lora_config(trained):
        written.append("adapter")
        folders.write_adapter(ctx.out / "adapter", trained, *_origin(model, base))

    source = folders.tokenizer_folder(tokenizer.path) if tokenizer else base
    loaded = load_tokenizer(source)
    chat = ChatTemplate(loaded, chat_template) if chat_template or loaded.chat_template else None
    for name in written:
        template, stops = (chat.template, chat.stop_tokens()) if chat else (None, [])
        folders.write_chat_files(ctx.out / name, base, source, template, stops)
    return {"folders": written}


def _origin(model: Artifact, folder: Path) -> tuple[str, str | None]:
    """Return the name and revision by which PEFT finds the base model."""
    result = None if isinstance(model, Source) else model.result
    if isinstance(result, dict) and {"repo", "commit"} <= result.keys():
        return result["repo"], result["commit"]
    return str(folder), None
