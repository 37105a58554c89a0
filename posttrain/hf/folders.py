"""Reads and writes Hugging Face model folders, one tensor at a time.

A training step saves only what it trained: a PEFT adapter, or all the weights. `write_merged` combines that
with the base model's folder into a whole model.
"""

import json
import math
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from executor import UsageError
from posttrain.hf import peft, tensor_names
from posttrain.hf.architecture import Architecture
from posttrain.hf.families import describe
from posttrain.hf.weights import Weights, open_weights, weight_files, write_weights
from posttrain.settings import Lora

_TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt")
_PROCESSOR_FILES = "*processor_config.json"  # how a multimodal model reads images


def read_json(file: Path) -> dict:
    return json.loads(file.read_bytes())


def write_json(file: Path, value: dict) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n")


def read_architecture(folder: Path) -> Architecture:
    return describe(read_json(folder / "config.json"))


def model_folder(path: Path) -> Path:
    """Find the model folder in `path`, which may be the output of `export`."""
    for folder in (path, path / "merged"):
        if (folder / "config.json").is_file():
            return folder
    if (path / "adapter").is_dir():
        raise UsageError(f"{path} holds an adapter but no model. Export it without adapter_only.")
    raise UsageError(f"{path} is not a Hugging Face model folder: it has no config.json.")


def config_folder(base: Path, run: Path | None) -> Path:
    """Return the folder whose config.json applies. A training step's output has none, and uses its base's."""
    return run if run and (run / "config.json").is_file() else base


def tokenizer_folder(path: Path) -> Path:
    return path / "merged" if (path / "merged").is_dir() else path


def trained_folder(run: Path | None, checkpoint: str | None) -> Path | None:
    """Find the adapter or weights of `run`, or of a checkpoint that it kept."""
    if checkpoint is None:
        return run and next((run / name for name in ("adapter", "merged") if (run / name).is_dir()), run)
    kept = {folder.name: folder for folder in run.glob("checkpoints/*")} if run else {}
    if checkpoint not in kept:
        raise UsageError(
            f"`run` has no checkpoint {checkpoint!r}. It kept {', '.join(sorted(kept)) or 'none'}; see "
            "keep_every and keep_best."
        )
    return kept[checkpoint]


def stop_tokens(base: Path, chat_stops: list[int]) -> list[int]:
    inherited = _generation_config(base).get("eos_token_id")
    stops = [*chat_stops, *(inherited if isinstance(inherited, list) else [inherited])]
    return [token for token in dict.fromkeys(stops) if token is not None]


def check_model(folder: Path, metadata: dict) -> None:
    """Refuse a model that is unsupported, or that does not suit the token cache with this `metadata`."""
    from tokenizers import Tokenizer

    model = read_architecture(folder)
    weight_files(folder)
    if metadata["longest"] > (context := model.context or math.inf):
        raise UsageError(
            f"The model's context is {context} tokens, but one example has {metadata['longest']}. "
            f"Set max_length={context}."
        )
    fits = metadata["largest"] < model.vocab_size
    if fits and (folder / "tokenizer.json").exists():
        own = Tokenizer.from_file(str(folder / "tokenizer.json"))
        # Not all need agree: a chat tokenizer may rename some of its base model's spare tokens.
        fits = np.mean([own.token_to_id(piece) == id for piece, id in metadata["sample"].items()]) > 0.8
    if not fits:
        raise UsageError(
            f"The model in {folder} has a different vocabulary from the tokenizer. "
            "`model`, `reference` and `tokenizer` must share one."
        )


def write_trained(out: Path, weights: Weights, adapter: Lora | None) -> None:
    """Save an adapter or all the weights. Each tensor is read once, in order of name."""
    if adapter is None:
        write_weights(out, *weights)
    else:
        peft.write_adapter(out, weights, adapter)


def write_merged(
    out: Path, base: Path, run: Path | None, watch: Callable[[str, np.ndarray], None] = lambda *_: None
) -> None:
    """Write the merged model, in float32: bfloat16 would round away most of a small update.

    `watch` is shown each tensor on its way.
    """

    def watched(name: str) -> np.ndarray:
        watch(name, tensor := weights.read(name))
        return tensor

    out.mkdir(exist_ok=True)
    origin, is_adapter = config_folder(base, run), run and peft.read_lora_config(run)
    # BLAS's threads spin between products, which slows any training run on the same machine.
    with threadpool_limits(1), ExitStack() as stack:
        weights = stack.enter_context(open_weights(base if is_adapter else origin))
        if run and is_adapter:
            weights = weights._replace(read=merged_reader(weights, run))
        elif run and run != origin:
            weights = tensor_names.replaced(weights, stack.enter_context(open_weights(run)))
        write_weights(out, weights.shapes, watched)
    config = read_json(origin / "config.json")
    config.pop("auto_map", None)
    for part in (config, *filter(None, map(config.get, ("text_config", "vision_config")))):
        part |= {"torch_dtype": "float32", "dtype": "float32"}
    write_json(out / "config.json", config)


def write_adapter(out: Path, run: Path, base_name: str, revision: str | None) -> None:
    out.mkdir()
    shutil.copyfile(run / peft.ADAPTER_WEIGHTS, out / peft.ADAPTER_WEIGHTS)
    shutil.copyfile(run / peft.ADAPTER_CONFIG, out / peft.ADAPTER_CONFIG)
    set_origin(out, base_name, revision)


def set_origin(adapter: Path, base_name: str, revision: str | None) -> None:
    origin = {"base_model_name_or_path": base_name, "revision": revision}
    write_json(adapter / peft.ADAPTER_CONFIG, read_json(adapter / peft.ADAPTER_CONFIG) | origin)


def write_chat_files(out: Path, base: Path, tokenizer: Path, template: str | None, stops: list[int]) -> None:
    """Copy the tokenizer, and add the chat template and stop tokens that a server needs."""
    for file in (file for pattern in _TOKENIZER_FILES for file in tokenizer.glob(pattern)):
        if file.is_file() and file.suffix != ".py":
            shutil.copyfile(file, out / file.name)
    config = read_json(tokenizer / "tokenizer_config.json")
    config.pop("auto_map", None)
    write_json(out / "tokenizer_config.json", config | {"chat_template": template})
    for file in base.glob(_PROCESSOR_FILES):
        shutil.copyfile(file, out / file.name)
        if template:  # A processor does not look in the tokenizer's config.
            (out / "chat_template.jinja").write_text(template, "utf-8")
    generation = _generation_config(base) | {"eos_token_id": stop_tokens(base, stops)}
    generation.pop("_from_model_config", None)  # with it, transformers may rebuild the file from config.json
    write_json(out / "generation_config.json", generation)


def _generation_config(base: Path) -> dict:
    return read_json(base / "generation_config.json") if (base / "generation_config.json").exists() else {}


def merged_reader(weights: Weights, run: Path, sign: int = 1) -> Callable[[str], np.ndarray]:
    """Return a reader of the weights plus the update of the adapter in `run`, or minus it."""
    adapter = peft.read_lora_config(run)
    assert adapter
    tensors, scale = peft.read_adapter(run), np.float32(sign * (adapter.alpha or adapter.rank) / adapter.rank)
    shapes, factors = tensor_names.standardized(weights).shapes, {}
    for layer in sorted({name.rpartition(".lora_")[0] for name in tensors}):
        a, b = (tensors.get(f"{layer}.lora_{side}.weight") for side in "AB")
        name = tensor_names.standard_name(layer)
        name = name if name in shapes else f"{name}.weight"  # Fused experts have no suffix.
        if a is None or b is None or shapes.get(name) != (*b.shape[:-1], a.shape[-1]):
            raise UsageError(f"The adapter in {run} is for another model: no layer matches {layer}.")
        factors[name] = b, a

    def merged(name: str) -> np.ndarray:
        weight, place = weights.read(name).astype(np.float32), tensor_names.place_of(name)
        if place.name in factors:
            b, a = factors[place.name]
            weight += scale * (
                b @ a if place.expert is None else place.within(b, len(weight)) @ a[place.expert]
            )
        return weight

    return merged
