"""The `generate` step."""

import json
from collections.abc import Mapping
from typing import Any

from executor import Artifact, Context, Estimate, Hardware, setting, step
from posttrain.data.files import data_files
from posttrain.data.versions import data_version
from posttrain.settings import Compute, Sampling
from posttrain.steps.inputs import trained_weights
from posttrain.steps.models import expected_architecture, model_version

_COMPUTE, _SAMPLING = Compute(), Sampling()


def _version(arguments: Mapping[str, Any]) -> str | None:
    files = [] if isinstance(arguments["prompts"], list) else [arguments["prompts"]]
    tokenizer = arguments["tokenizer"] or arguments["model"]
    versions = data_version(files, {}, tokenizer, arguments["chat_template"]), model_version(arguments)
    return versions[0] if versions[1] is None else f"{versions[0] or 1}+{versions[1]}"


def estimate_generate(
    hardware: Hardware, model: Artifact, prompts: Artifact | list[str], sampling: Sampling, compute: Compute
) -> Estimate:
    from posttrain.planning import dataset_estimates, runtime_estimates

    lengths, count = dataset_estimates.prompt_lengths(prompts)
    return runtime_estimates.generating(
        expected_architecture(model), lengths, count, sampling, compute, hardware
    )


def _describe(result: dict) -> str:
    return f"{result['samples']} pairs of answers are in samples.json"


@step(version="1", warm="posttrain", version_for=_version, estimate=estimate_generate, describe=_describe)
def generate(
    ctx: Context,
    model: Artifact,
    run: Artifact,
    prompts: Artifact | list[str],
    checkpoint: str | None = None,
    sampling: Sampling = _SAMPLING,
    tokenizer: Artifact | None = None,
    chat_template: str | None = None,
    compute: Compute = _COMPUTE,
    chat_template_kwargs: dict[str, Any] | None = setting(None, omit_at=None),
) -> dict:
    """Write `samples.json`, with the answers of `model` and of `run` to each prompt."""
    from posttrain.data.chat import ChatTemplate, load_tokenizer
    from posttrain.data.prompts import as_text, given_prompts, read_prompts
    from posttrain.hf import folders
    from posttrain.sampling.comparison import answers_before_and_after

    base, trained = folders.model_folder(model.path), trained_weights(run, checkpoint)
    loaded = load_tokenizer(tokenizer.path if tokenizer else base)
    chat = ChatTemplate(loaded, chat_template, chat_template_kwargs)
    chats = given_prompts(prompts) if isinstance(prompts, list) else read_prompts(data_files(prompts))
    stops = folders.stop_tokens(base, chat.stop_tokens())
    encoded = list(map(chat.encode_prompt, chats))
    answers = answers_before_and_after(ctx, base, trained, encoded, stops, loaded.decode, sampling, compute)
    samples = [
        {"prompt": as_text(prompt), "base": before, "tuned": after}
        for prompt, before, after in zip(chats, *answers, strict=True)
    ]
    if ctx.rank == 0:
        (ctx.out / "samples.json").write_text(json.dumps(samples, indent=2, ensure_ascii=False), "utf-8")
    return {"samples": len(samples)}
