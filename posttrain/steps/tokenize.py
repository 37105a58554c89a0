"""The steps that turn users' files into token caches. They need no accelerator."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from executor import Artifact, Context, Estimate, Step, step
from posttrain.data.datasets import TrainingData, datasets_and_weights
from posttrain.data.files import data_files
from posttrain.data.versions import data_version
from posttrain.settings import Holdout, Reading

if TYPE_CHECKING:
    from posttrain.planning.dataset_estimates import DataEstimate

TOKENIZER_SECONDS, TOKENIZER_BYTES = 4, 5 * 10**8  # to load one
_TOKENIZE_RATE = 2e6  # bytes of text per second
_HOLDOUT, _READING = Holdout(), Reading()


def expected_sets(data: Artifact) -> "dict[str, DataEstimate]":
    """Return the sizes and lengths of a token cache's sets, guessed from the raw rows if it is not built."""
    from posttrain.planning import dataset_estimates as estimates

    tokenizers = tokenize, tokenize_suites, tokenize_evals, tokenize_prompts, tokenize_eval_prompts
    if not isinstance(data, Step) or data.finished or data.function not in tokenizers:
        return estimates.from_token_cache(data.url)  # For an unfinished step this raises: the quote waits.
    given = data.arguments
    reading = given.get("reading") or Reading(given["max_length"], columns={"text": given["column"]})
    answers = 0 if data.function is tokenize_suites else 1 + given.get("pairs", False)
    sets = {name: estimates.from_raw_data(raw, reading, answers) for name, raw in _held_out(given).items()}
    if "train" in given:
        datasets, weights = datasets_and_weights(given["train"])
        parts = [estimates.from_raw_data(raw, reading, answers) for raw in datasets]
        sets["train"] = estimates.combined(parts, weights)
    return estimates.split(sets["train"], given["holdout"]) if list(sets) == ["train"] else sets


def _held_out(arguments: Mapping[str, Any]) -> dict[str, Artifact]:
    return arguments.get("validation") or arguments.get("suites") or arguments.get("sets") or {}


def _datasets(arguments: Mapping[str, Any]) -> list[Artifact]:
    training = datasets_and_weights(arguments["train"])[0] if "train" in arguments else []
    return [*training, *_held_out(arguments).values()]


def _version(arguments: Mapping[str, Any]) -> str | None:
    reading = arguments["reading"]
    return data_version(_datasets(arguments), reading.columns, arguments["tokenizer"], reading.chat_template)


def _estimate(**arguments: object) -> Estimate:
    from posttrain.planning.dataset_estimates import size_of

    size = sum(map(size_of, _datasets(arguments)))
    return Estimate(size / _TOKENIZE_RATE, TOKENIZER_SECONDS, 0.3, TOKENIZER_BYTES, output_bytes=size)


def estimate_stats() -> Estimate:
    return Estimate(0.1, memory=TOKENIZER_BYTES)


def _warnings(result: dict) -> list[str]:
    dropped = {"train": result.get("dropped"), **result["val_dropped"]}
    return [
        *(f"{name}: not used: {', '.join(names)}" for name, names in result.get("unused", {}).items()),
        *(f"{name}: dropped {_counts(reasons)}" for name, reasons in dropped.items() if reasons),
    ]


def _counts(reasons: dict[str, int]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in reasons.items())


# What was not used changes no token, so it must not keep early cutoff from sparing the training.
_reads_chats = step(
    version="1",
    warm="posttrain",
    version_for=_version,
    estimate=_estimate,
    notes=["unused"],
    warnings=_warnings,
)


@_reads_chats
def tokenize(
    ctx: Context,
    tokenizer: Artifact,
    train: TrainingData,
    validation: dict[str, Artifact] | None = None,
    holdout: Holdout = _HOLDOUT,
    reading: Reading = _READING,
    pairs: bool = True,
    smoke: bool = False,
) -> dict:
    """Tokenize preference pairs or SFT examples. Without `validation`, `val` is split off `train`.

    `train` is one dataset, a list of them to concatenate, or a list of (dataset, weight) to mix.
    """
    from posttrain.data.cache_writer import write_training_cache
    from posttrain.data.chat import load_tokenizer
    from posttrain.data.tokenization import RowEncoder

    encoder = RowEncoder(load_tokenizer(tokenizer.path), reading, pairs, smoke)
    datasets, weights = datasets_and_weights(train)
    files = list(map(data_files, datasets))
    return write_training_cache(ctx.out, encoder, files, _files(validation or {}), holdout, weights)


@step(version="1", warm="posttrain", estimate=_estimate, warnings=_warnings)
def tokenize_suites(
    ctx: Context,
    tokenizer: Artifact,
    suites: dict[str, Artifact],
    max_length: int = Reading.max_length,
    column: str = "text",
    smoke: bool = False,
) -> dict:
    """Tokenize named suites of plain text, for language-model evaluation."""
    from posttrain.data.cache_writer import write_eval_cache
    from posttrain.data.chat import load_tokenizer
    from posttrain.data.tokenization import RowEncoder

    reading = Reading(max_length, columns={"text": column})
    encoder = RowEncoder(load_tokenizer(tokenizer.path), reading, smoke=smoke)
    return write_eval_cache(ctx.out, encoder, {}, _files(suites), _HOLDOUT)


@_reads_chats
def tokenize_evals(
    ctx: Context,
    tokenizer: Artifact,
    sets: dict[str, Artifact],
    training: Artifact | None = None,
    holdout: Holdout = _HOLDOUT,
    reading: Reading = _READING,
    pairs: bool = True,
    smoke: bool = False,
) -> dict:
    """Tokenize evaluation sets of chats or plain text, leaving out the prompts of the cache `training`."""
    from posttrain.data.cache_writer import write_eval_cache
    from posttrain.data.chat import load_tokenizer
    from posttrain.data.tokenization import RowEncoder

    encoder = RowEncoder(load_tokenizer(tokenizer.path), reading, pairs, smoke)
    files = _files(sets)
    suites = {name: urls for name, urls in files.items() if encoder.is_text(urls)}
    chats = {name: urls for name, urls in files.items() if name not in suites}
    return write_eval_cache(ctx.out, encoder, chats, suites, holdout, training.path if training else None)


@step(version="1", warm="posttrain", estimate=_estimate, warnings=_warnings)
def tokenize_prompts(
    ctx: Context,
    tokenizer: Artifact,
    train: TrainingData,
    validation: dict[str, Artifact] | None = None,
    holdout: Holdout = _HOLDOUT,
    reading: Reading = _READING,
    by_row: bool = False,
    smoke: bool = False,
) -> dict:
    """Tokenize prompts as `tokenize` does examples, and keep their rows' columns for rewards.

    With `by_row`, rows that share a prompt are different tasks, and one may be held out from the others.
    """
    from posttrain.data.cache_writer import write_training_cache
    from posttrain.data.chat import load_tokenizer
    from posttrain.data.prompt_cache import prompt_encoder

    datasets, weights = datasets_and_weights(train)
    with prompt_encoder(ctx.out, load_tokenizer(tokenizer.path), reading, by_row, smoke) as encoder:
        files = list(map(data_files, datasets))
        return write_training_cache(ctx.out, encoder, files, _files(validation or {}), holdout, weights)


@step(version="1", warm="posttrain", estimate=_estimate, warnings=_warnings)
def tokenize_eval_prompts(
    ctx: Context,
    tokenizer: Artifact,
    sets: dict[str, Artifact],
    training: Artifact,
    holdout: Holdout = _HOLDOUT,
    reading: Reading = _READING,
    by_row: bool = False,
    smoke: bool = False,
) -> dict:
    """Tokenize evaluation sets of prompts, leaving out those of the cache `training`."""
    from posttrain.data.cache_writer import write_eval_cache
    from posttrain.data.chat import load_tokenizer
    from posttrain.data.prompt_cache import prompt_encoder

    with prompt_encoder(ctx.out, load_tokenizer(tokenizer.path), reading, by_row, smoke) as encoder:
        return write_eval_cache(ctx.out, encoder, _files(sets), {}, holdout, training.path)


def _describe_stats(result: dict) -> str:
    def line(name: str, stats: dict) -> str:
        unit = "pairs" if "pairs" in stats else "examples"
        lengths = ", ".join(f"{label} {stats['length'][label]}" for label in ("p50", "p90", "p99", "max"))
        dropped = _counts(stats["dropped"])
        return f"{name}: {stats[unit]} {unit}; tokens {lengths}; dropped {dropped or 'none'}"

    return "\n".join(line(name, stats) for name, stats in result["sets"].items())


@step(version="1", warm="posttrain", estimate=estimate_stats, describe=_describe_stats)
def cache_stats(ctx: Context, data: Artifact) -> dict:
    """Report the size, length percentiles and dropped rows of each set that `tokenize` made."""
    from posttrain.data import token_cache

    dropped = {token_cache.TRAIN: data.result["dropped"], **data.result["val_dropped"]}
    sets = token_cache.open_datasets(data.path)
    return {"sets": {name: token_cache.describe(sets[name]) | {"dropped": dropped[name]} for name in sets}}


def _files(named: dict[str, Artifact]) -> dict[str, list[str]]:
    return {name: data_files(data) for name, data in named.items()}
