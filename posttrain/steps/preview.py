"""Tokenizes the start of a `tokenize` step's training data, for `stepwell preview`. It runs no step."""

import contextlib
import io
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from executor import Artifact, Source, Step, UsageError
from posttrain.data.cache_writer import dataset_names
from posttrain.data.chat import Tokenizer, load_tokenizer
from posttrain.data.datasets import datasets_and_weights
from posttrain.data.files import data_files
from posttrain.data.prompt_cache import PromptEncoder
from posttrain.data.row_stats import RowStats
from posttrain.data.tokenization import RowEncoder, Tokenized
from posttrain.hub import HubModel
from posttrain.steps.export import export
from posttrain.steps.models import describe_model, download, fetch_from_hub
from posttrain.steps.tokenize import tokenize, tokenize_prompts

EXAMPLES_READ = 500


def preview(step: Step, examples: int) -> list[dict[str, Any]] | None:
    """Describe each training dataset of a `tokenize` step, and give its first examples."""
    if step.function not in (tokenize, tokenize_prompts):
        return None
    given = step.arguments
    try:
        tokenizer, reading = _tokenizer(given["tokenizer"]), given["reading"]
        if step.function is tokenize:
            encoder = RowEncoder(tokenizer, reading, given["pairs"])
        else:
            encoder = PromptEncoder(tokenizer, reading, lines=io.BytesIO(), by_row=given["by_row"])
        datasets, _ = datasets_and_weights(given["train"])
        named = zip(dataset_names(len(datasets)), datasets, strict=True)
        return [_dataset(encoder, RowStats(name), data, examples, len(datasets) == 1) for name, data in named]
    except UsageError as error:
        return [{"error": str(error)}]


def _dataset(
    encoder: RowEncoder, stats: RowStats, data: Artifact, count: int, required: bool
) -> dict[str, Any]:
    if isinstance(data, Step) and not data.finished:
        return {"error": f"The data comes from the step {data.name}, which has not run yet."}
    found: dict[str, Any] = {"data": data.location if isinstance(data, Source) else getattr(data, "name", "")}
    tokenized, limit = [], max(count, EXAMPLES_READ)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            for example in islice(encoder.encode_chats(data_files(data), stats, required), limit):
                tokenized.append(example)
    except UsageError as error:
        found["error"] = str(error)
    else:
        found["summary"] = stats.summary() + ("\n  The rest was not read." if stats.kept == limit else "")
    return found | {
        "examples": [_sides(encoder.tokenizer, example) for example in tokenized[:count]],
        "dropped": dict(stats.dropped),
        "unused": sorted(stats.unused),
    }


def _sides(tokenizer: Tokenizer, example: Tokenized) -> dict[str, list[dict[str, Any]]]:
    """Split each side of an example into runs of tokens that are trained, and runs that are not."""
    prompt, *answers = example.parts
    names = ("chosen", "rejected") if len(answers) == 2 else ("example",)
    sides = {}
    for name, answer in zip(names, answers, strict=True):
        stored = [*(~token for token in prompt), *answer]
        runs = [(trained, [max(t, ~t) for t in run]) for trained, run in groupby(stored, lambda t: t >= 0)]
        sides[name] = [
            {
                "trained": trained,
                "tokens": run,
                "text": tokenizer.decode(run, clean_up_tokenization_spaces=False),
            }
            for trained, run in runs
        ]
    return sides


def _tokenizer(model: Any) -> Tokenizer:
    """Load the tokenizer that a model has or will have, without fetching or making its weights."""
    if (
        isinstance(model, Step)
        and model.function in (download, describe_model)
        and not (model.finished and Path(model.url).is_dir())
    ):
        source = model.arguments["model"]
        return load_tokenizer(fetch_from_hub(source)) if isinstance(source, HubModel) else _tokenizer(source)
    if isinstance(model, Step) and model.function is export:
        tokenizer = _tokenizer(model.arguments["tokenizer"] or model.arguments["model"])
        tokenizer.chat_template = model.arguments["chat_template"] or tokenizer.chat_template
        return tokenizer
    if isinstance(model, Step) and not model.finished:
        raise UsageError(f"The tokenizer comes from the step {model.name}, which has not run yet.")
    return load_tokenizer(model.path)
