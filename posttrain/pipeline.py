"""The graphs: download → tokenize → stats and reference log-probs → train → evaluate, export and generate."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from executor import Artifact, Source, Step, UsageError, require
from posttrain.config import BUILT_IN, DpoConfig, RunConfig, SftConfig
from posttrain.hub import model_artifact
from posttrain.settings import LINEAR_LAYERS, Compute, Holdout, Lora, Reading, Training
from posttrain.steps.finishing import evaluate, export, generate
from posttrain.steps.tokenizing import cache_stats, tokenize, tokenize_evals, tokenize_suites
from posttrain.steps.training import reference_logprobs, train_dpo, train_sft
from posttrain.templates import template_text

SMOKE_STEPS = 5
_BUILT_IN_SUITE = Path(__file__).with_name("data") / "general_text.jsonl"


@dataclass(frozen=True)
class Pipeline:
    tokenize: Step
    stats: Step
    reference: Step | None
    train: Step
    eval: Step
    export: Step
    generate: Step | None


def dpo(config: DpoConfig) -> Pipeline:
    parts = _Parts(config, pairs=True)
    reference_model = model_artifact(config.reference or config.model)
    model_is_reference = config.reference in (None, config.model)
    references = [
        parts.placed(reference_logprobs(model=reference_model, data=data, compute=parts.compute))
        for data in (parts.data, parts.final_data)
        if data
    ]
    train = train_dpo(
        model=parts.model,
        data=parts.data,
        stats=parts.stats,
        reference=references[0],
        training=_training(config),
        beta=config.beta,
        compute=parts.compute,
        model_is_reference=model_is_reference,
        suites=parts.suites,
    )
    return parts.around(train, references, config.beta, model_is_reference)


def sft(config: SftConfig) -> Pipeline:
    """Its `.export` can be the `model` of `dpo`."""
    parts = _Parts(config, pairs=False)
    train = train_sft(
        model=parts.model,
        data=parts.data,
        stats=parts.stats,
        training=_training(config),
        compute=parts.compute,
        suites=parts.suites,
    )
    return parts.around(train, references=[])


class _Parts:
    """The steps before and after training, which do not depend on its loss."""

    def __init__(self, config: RunConfig, pairs: bool) -> None:
        require("train", "levanter", "transformers", "huggingface_hub")
        if config.train_data is None:
            raise UsageError("train_data is not set. Give a file, folder or glob of examples.")
        self.config, self.pairs = config, pairs
        self.model = self.tokenizer = model_artifact(config.model)
        if config.tokenizer is not None and config.tokenizer != config.model:
            self.tokenizer = model_artifact(config.tokenizer, weights=False)
        self.compute = Compute(config.precision, config.micro_batch, config.profile_steps)
        self.template = template_text(config.chat_template)
        reading = Reading(
            config.max_length, config.overlong, config.max_dropped, config.columns or {}, self.template
        )

        given = config.val_data
        validation = _sets(given if isinstance(given, dict | None) else {"val": given})
        # Where nothing is split off, the size of a split must not reach the hash.
        cleaning = replace(config.holdout, fraction=Holdout.fraction, max_pairs=Holdout.max_pairs)
        self.data = self.named(
            tokenize(
                tokenizer=self.tokenizer,
                train=_data(config.train_data),
                validation=validation or None,
                holdout=cleaning if validation else config.holdout,
                reading=reading,
                pairs=pairs,
                smoke=config.smoke,
            )
        )
        self.stats = self.named(cache_stats(data=self.data))
        self.suites = self.final_data = None
        if suites := _sets(config.lm_eval):
            column = reading.columns.get("text", "text")
            self.suites = tokenize_suites(self.tokenizer, suites, config.max_length, column, config.smoke)
        if final := _sets(config.final_evals):
            self.final_data = self.named(
                tokenize_evals(self.tokenizer, final, self.data, cleaning, reading, pairs, config.smoke)
            )

    def around(
        self, train: Step, references: list[Step], beta: float = 0.1, model_is_reference: bool = False
    ) -> Pipeline:
        config, train = self.config, self.placed(train)
        checkpoint = None if config.smoke and config.checkpoint != "best" else config.checkpoint
        evaluation = evaluate(
            model=self.model,
            data=[data for data in (self.data, self.suites, self.final_data) if data],
            reference=list(references),
            run=train,
            checkpoint=checkpoint,
            beta=beta,
            compute=self.compute,
            model_is_reference=model_is_reference,
        )
        # Otherwise training has scored every set, and evaluating needs no accelerator.
        if self.final_data or checkpoint not in (None, "best"):
            evaluation = self.placed(evaluation)
        exported = export(self.model, train, checkpoint, self.tokenizer, self.template)
        samples = None
        if config.prompts:
            prompts = config.prompts
            samples = generate(
                model=self.model,
                run=train,
                prompts=list(prompts) if isinstance(prompts, tuple | list) else _data(prompts),
                checkpoint=checkpoint,
                sampling=config.sampling,
                tokenizer=self.tokenizer,
                chat_template=self.template,
                compute=self.compute,
            )
            samples = self.named(self.placed(samples))
        reference = references[0] if references else None
        return Pipeline(
            self.data, self.stats, reference, train, self.named(evaluation), self.named(exported), samples
        )

    def placed(self, step: Step) -> Step:
        return step.options(resources=self.config.resources)

    def named(self, step: Step) -> Step:
        """Tells the steps of fine-tuning from those of a DPO run that follows it."""
        return step if self.pairs else step.options(name=f"{step.name}_sft")


def _data(data: str | os.PathLike | Artifact) -> Artifact:
    if data == BUILT_IN:
        return Source(_BUILT_IN_SUITE)
    return Source(data) if isinstance(data, str | os.PathLike) else data


def _sets(named: dict[str, str | Artifact] | None) -> dict[str, Artifact]:
    return {name: _data(data) for name, data in (named or {}).items()}


def _training(config: RunConfig) -> Training:
    """Fills in defaults and blanks what is overridden, so that two spellings of one run hash alike."""
    steps = SMOKE_STEPS if config.smoke else config.steps
    return Training(
        lr=config.lr,
        batch_size=config.batch_size,
        epochs=config.epochs if steps is None else None,
        steps=steps,
        seed=config.seed,
        data_seed=config.seed if config.data_seed is None else config.data_seed,
        adapter=config.adapter and _spelled_out(config.adapter),
        warmup=config.warmup,
        decay=config.decay,
        max_grad_norm=config.max_grad_norm,
        weight_decay=config.weight_decay,
        eval_every=SMOKE_STEPS if config.smoke else config.eval_every,
        keep_every=config.keep_every,
        keep_best=config.keep_best,
    )


def _spelled_out(adapter: Lora) -> Lora:
    targets = tuple(name for name in LINEAR_LAYERS if name in adapter.target_modules)
    return replace(adapter, alpha=float(adapter.alpha or adapter.rank), target_modules=targets)
