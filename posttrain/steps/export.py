"""The `export` step."""

import functools
import math
import shutil
from pathlib import Path

from executor import Artifact, Context, Estimate, Source, UsageError, step
from posttrain.settings import added
from posttrain.steps.inputs import trained_weights
from posttrain.steps.models import expected_architecture
from posttrain.steps.tokenize import TOKENIZER_BYTES, TOKENIZER_SECONDS

_MERGE_RATE = 2e8  # bytes per second
_ENOUGH_KEPT = 0.95  # of the update, for merged weights to be served in bfloat16


def _estimate(model: Artifact, adapter_only: bool) -> Estimate:
    architecture = expected_architecture(model)
    size = 0 if adapter_only else 4 * architecture.parameters
    largest = max(map(math.prod, architecture.weights().values()))
    memory = TOKENIZER_BYTES + 2 * 4 * largest
    return Estimate(
        size / _MERGE_RATE,
        TOKENIZER_SECONDS,
        0.3,
        memory,
        size,
        rough=True,
        disk=size + 6 * architecture.parameters,
    )


def _describe(result: dict) -> str:
    places = (f"{name}/ (for {'transformers' if name == 'merged' else 'PEFT'})" for name in result["folders"])
    text = "The model is in " + " and ".join(places)
    if (kept := result.get("kept_in_bfloat16")) is None:
        return text
    advice = "serve merged/, in either precision"
    if kept < _ENOUGH_KEPT:
        advice = "serve merged/ in float32"
        advice += "" if result["serve"] == "merged" else f", or {result['serve']}/ unmerged on the base model"
    return f"{text}\nA cast of merged/ to bfloat16 keeps {kept:.0%} of the update: {advice}"


@step(version="1", warm="posttrain", estimate=_estimate, describe=_describe)
def export(
    ctx: Context,
    model: Artifact,
    run: Artifact | None = None,
    checkpoint: str | None = None,
    tokenizer: Artifact | None = None,
    chat_template: str | None = None,
    adapter_only: bool = added(False),
) -> dict:
    """Write `run`, trained from `model`, as `merged/`, and also as `adapter/` if it is LoRA.

    After several stages of LoRA, `all_adapters/` has them all as one adapter for the first stage's model.
    """
    from posttrain.hf import folders, peft

    base = folders.model_folder(model.path)
    trained = trained_weights(run, checkpoint) if run else folders.trained_folder(None, checkpoint)
    if adapter_only and not (trained and peft.read_lora_config(trained)):
        raise UsageError(
            "adapter_only needs a run that trained LoRA. Leave it out to export all the weights."
        )
    result = _write_weights(ctx.out, base, _origin(model, base), trained, adapter_only)

    source = folders.tokenizer_folder(tokenizer.path) if tokenizer else base
    versions = tuple((file.name, file.stat().st_ctime_ns) for file in sorted(source.glob("*")))
    template, stops = _template_and_stops(source, versions, chat_template)
    for name in result["folders"]:
        folders.write_chat_files(ctx.out / name, base, source, template, stops)
    return result


@functools.lru_cache(maxsize=4)  # A tokenizer is slow to load, and a sweep's members share one.
def _template_and_stops(
    source: Path, versions: tuple, chat_template: str | None
) -> tuple[str | None, list[int]]:
    from posttrain.data.chat import ChatTemplate, load_tokenizer

    loaded = load_tokenizer(source)
    chat = ChatTemplate(loaded, chat_template) if chat_template or loaded.chat_template else None
    return (chat.template, chat.stop_tokens()) if chat else (None, [])


def _write_weights(
    out: Path, base: Path, origin: tuple[str, str | None], trained: Path | None, adapter_only: bool
) -> dict:
    from posttrain.hf import folders, peft, stages
    from posttrain.planning.execution_plan import saved_precision

    adapter = trained if trained and peft.read_lora_config(trained) else None
    merged, earlier = out / "merged", stages.merged_adapters(base)
    if trained and not adapter:  # Another export's weights bring their own.
        earlier = stages.merged_adapters(trained) or earlier
    adapters = []  # The last holds every stage.
    if adapter:
        folders.write_adapter(out / "adapter", adapter, *origin)
        adapters.append("adapter")
    if earlier or adapter:
        first = stages.origin_of(earlier) if earlier else origin
        included = merged / stages.ALL_ADAPTERS
        stages.write_all_adapters(
            included, list(filter(None, (earlier, adapter))), first if adapter else None
        )
        if earlier and stages.origin_of(included):
            shutil.copytree(included, out / stages.ALL_ADAPTERS)
            adapters.append(stages.ALL_ADAPTERS)
    if adapter_only:
        shutil.rmtree(merged)
        return {"folders": adapters, "serve": adapters[-1]}

    kept = stages.write_and_measure(merged, base, trained)
    if trained and not (adapter or earlier) and saved_precision(trained) == "bfloat16":
        kept = 1.0  # It was trained on cast weights.
    has_every_stage = len(adapters) == (2 if earlier else 1)
    serve = adapters[-1] if kept < _ENOUGH_KEPT and has_every_stage else "merged"
    return {"folders": ["merged", *adapters], "kept_in_bfloat16": kept, "serve": serve}


def _origin(model: Artifact, folder: Path) -> tuple[str, str | None]:
    """Return the name and revision by which PEFT finds the base model."""
    result = None if isinstance(model, Source) else model.result
    if isinstance(result, dict) and {"repo", "commit"} <= result.keys():
        return result["repo"], result["commit"]
    return str(folder), None
