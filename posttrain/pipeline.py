"""The DPO graph: download → tokenize → stats and reference log-probs → train → evaluate and export."""

import os
from dataclasses import dataclass, replace

from executor import Artifact, Source, Step, UsageError, require
from posttrain.config import Compute, DpoConfig, Holdout, Training
from posttrain.hub import model_artifact
from posttrain.steps import cache_stats, evaluate, export, reference_logprobs, tokenize, train_dpo

SMOKE_STEPS = 5


@dataclass(frozen=True)
class DpoPipeline:
    tokenize: Step
    stats: Step
    reference: Step
    train: Step
    eval: Step
    export: Step


def dpo(config: DpoConfig) -> DpoPipeline:
    require("train", "levanter", "transformers", "huggingface_hub")
    if config.train_data is None:
        raise UsageError("train_data is not set. Give a JSON or JSON Lines file of preference pairs.")
    model = model_artifact(config.model)
    reference_model = model_artifact(config.reference or config.model)
    tokenizer = model
    if config.tokenizer is not None and config.tokenizer != config.model:
        tokenizer = model_artifact(config.tokenizer, weights=False)
    compute = Compute(config.precision, config.micro_batch)

    validation = _validation(config)
    holdout = config.holdout
    if validation:  # nothing is split off, so the size of a split must not reach the hash
        holdout = replace(holdout, fraction=Holdout.fraction, max_pairs=Holdout.max_pairs)
    data = tokenize(
        tokenizer=tokenizer,
        train=_data_artifact(config.train_data),
        validation=validation or None,
        holdout=holdout,
        max_length=config.max_length,
        chat_template=config.chat_template,
        smoke=config.smoke,
    )
    stats = cache_stats(data=data)
    reference = reference_logprobs(model=reference_model, data=data, compute=compute)
    reference = reference.options(resources=config.resources)
    train = train_dpo(
        model=model,
        data=data,
        stats=stats,
        reference=reference,
        training=_training(config),
        beta=config.beta,
        compute=compute,
        model_is_reference=config.reference in (None, config.model),
    ).options(resources=config.resources)
    # Training has scored every validation set, so evaluating needs no accelerator.
    evaluation = evaluate(
        model=model, data=data, reference=reference, run=train, beta=config.beta, compute=compute
    )
    exported = export(model=model, run=train, tokenizer=tokenizer, chat_template=config.chat_template)
    return DpoPipeline(data, stats, reference, train, evaluation, exported)


def _data_artifact(data: str | os.PathLike | Artifact) -> Artifact:
    return Source(os.fspath(data)) if isinstance(data, str | os.PathLike) else data


def _validation(config: DpoConfig) -> dict[str, Artifact]:
    if config.val_data is None:
        return {}
    named = config.val_data if isinstance(config.val_data, dict) else {"val": config.val_data}
    return {name: _data_artifact(data) for name, data in named.items()}


def _training(config: DpoConfig) -> Training:
    """Fills in defaults and blanks what is overridden, so that two spellings of one run hash alike."""
    steps = SMOKE_STEPS if config.smoke else config.steps
    adapter = config.adapter and replace(
        config.adapter, alpha=float(config.adapter.alpha or config.adapter.rank)
    )
    return Training(
        lr=config.lr,
        batch_size=config.batch_size,
        epochs=config.epochs if steps is None else None,
        steps=steps,
        seed=config.seed,
        data_seed=config.seed if config.data_seed is None else config.data_seed,
        adapter=adapter,
        warmup=config.warmup,
        decay=config.decay,
        max_grad_norm=config.max_grad_norm,
        weight_decay=config.weight_decay,
        eval_every=SMOKE_STEPS if config.smoke else config.eval_every,
    )
