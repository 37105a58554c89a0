"""The recipes: download → tokenize → stats and reference log-probs → train → evaluate, export, generate."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from executor import Artifact, Source, Step, UsageError, require
from posttrain.config import DistillConfig, DpoConfig, GrpoConfig, OnPolicyConfig, RunConfig, SftConfig
from posttrain.data.datasets import data_artifact, datasets_and_weights, named_data, training_data
from posttrain.data.templates import template_text
from posttrain.data.versions import has_only_single_turns
from posttrain.endpoint.config import Endpoint
from posttrain.hf.families import Family
from posttrain.hub import HubModel
from posttrain.settings import (
    PROJECTIONS,
    Compute,
    Holdout,
    Lora,
    Loss,
    PolicyLoss,
    Reading,
    Rewards,
    Sampling,
    Training,
    added,
)
from posttrain.steps.evaluate import evaluate
from posttrain.steps.export import export
from posttrain.steps.generate import generate
from posttrain.steps.models import describe_model, download
from posttrain.steps.on_policy import evaluate_rollouts, train_distill, train_grpo
from posttrain.steps.publish import publish
from posttrain.steps.tokenize import (
    cache_stats,
    tokenize,
    tokenize_eval_prompts,
    tokenize_evals,
    tokenize_prompts,
    tokenize_suites,
)
from posttrain.steps.train import reference_logprobs, train_dpo, train_sft

SMOKE_STEPS = 5
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\S+)?")


@dataclass(frozen=True)
class Pipeline:
    tokenize: Step
    stats: Step
    reference: Step | None
    train: Step
    eval: Step
    export: Step
    generate: Step | None
    publish: Step | None = added(None)


def dpo(config: DpoConfig) -> Pipeline:
    """Build the graph of a direct preference optimization (DPO) run."""
    shared = _SharedSteps(config, "dpo")
    model_is_reference = config.has_reference and config.reference in (None, config.model)
    loss = None if config.loss_settings() == Loss() else config.loss_settings()
    references = []
    if config.has_reference:
        model = _model_artifact(config.reference or config.model)
        caches = filter(None, (shared.data, shared.final_data))
        references = [
            shared.with_resources(reference_logprobs(model, data, shared.compute)) for data in caches
        ]
    train = train_dpo(
        model=shared.model,
        data=shared.data,
        stats=shared.stats,
        reference=references[0] if references else None,
        training=_training_settings(config),
        beta=config.beta,
        compute=shared.compute,
        model_is_reference=model_is_reference,
        suites=shared.suites,
        loss=loss,
        metrics=config.metrics,
        **shared.continuation(),
    )
    train = shared.with_resources(train)
    evaluation = shared.evaluation(train, references, config.beta, model_is_reference, loss)
    return shared.pipeline(train, evaluation, references[0] if references else None)


def sft(config: SftConfig) -> Pipeline:
    """Build the graph of a supervised fine-tuning (SFT) run. Its `.export` can be the `model` of `dpo`."""
    shared = _SharedSteps(config, "sft", one_pass=config.one_pass)
    training, more = _training_settings(config), {"metrics": config.metrics, **shared.continuation()}
    train = train_sft(
        shared.model, shared.data, shared.stats, training, shared.compute, shared.suites, **more
    )
    train = shared.with_resources(train)
    return shared.pipeline(train, shared.evaluation(train, references=[]))


def grpo(config: GrpoConfig) -> Pipeline:
    """Build the graph of a run of group relative policy optimization (GRPO)."""
    rewards = config.reward_settings()
    if not (rewards.terms or config.environment):
        raise UsageError("rewards is not set. Give a list of functions, or an environment that scores.")
    shared = _OnPolicySteps(config, "grpo")
    train = train_grpo(
        training=_training_settings(config),
        rewards=rewards,
        loss=config.loss_settings(),
        **shared.arguments(),
    )
    return shared.on_policy_pipeline(train, rewards)


def distill(config: DistillConfig) -> Pipeline:
    """Build the graph of a run of on-policy distillation."""
    if config.teacher is None:
        raise UsageError("teacher is not set. Give a model, or an Endpoint.")
    shared = _OnPolicySteps(config, "distill")
    teacher = config.teacher if isinstance(config.teacher, Endpoint) else _model_artifact(config.teacher)
    tokenizer = None
    if config.teacher_tokenizer not in (None, config.teacher):
        tokenizer = _model_artifact(config.teacher_tokenizer, weights=False)
    train = train_distill(
        training=_training_settings(config),
        teacher=teacher,
        teacher_tokenizer=tokenizer,
        loss=PolicyLoss(mask_truncated=config.mask_truncated),
        **shared.arguments(),
    )
    return shared.on_policy_pipeline(train, teacher, tokenizer)


def custom_model(model: str | os.PathLike | Artifact, family: Family) -> Step:
    """Provide a model of your own `family`: a function from its config.json to its `Architecture`."""
    source = _model_artifact(model)
    if isinstance(source, Step) and source.function is download:  # which would refuse it
        source = source.arguments["model"]
    return describe_model(source, family)


class _SharedSteps:
    """Builds the steps before and after training, which do not depend on the loss."""

    def __init__(self, config: RunConfig, method: str, one_pass: bool = False) -> None:
        require("train", "levanter", "transformers", "huggingface_hub")
        train = training_data(config.train_data)
        self.config, self.method = config, method
        self.checkpoint = None if config.smoke and config.checkpoint != "best" else config.checkpoint
        self.model = self.tokenizer = _model_artifact(config.model)
        if config.tokenizer is not None and config.tokenizer != config.model:
            self.tokenizer = _model_artifact(config.tokenizer, weights=False)
        self.compute = Compute(config.precision, config.micro_batch, config.profile_steps)
        self.template = template_text(config.chat_template)
        self.kwargs, columns = config.chat_template_kwargs or None, config.columns or {}

        given = config.val_data
        validation = named_data("val_data", given if isinstance(given, dict | None) else {"val": given})
        final = named_data("final_evals", config.final_evals)
        # Where no chat has several answers, `one_pass` must not reach the hash.
        chats = [*datasets_and_weights(train)[0], *validation.values(), *final.values()]
        one_pass = one_pass and not has_only_single_turns(chats, columns)
        reading = Reading(
            config.max_length,
            config.overlong,
            config.max_dropped,
            columns,
            self.template,
            self.kwargs,
            one_pass,
        )
        # Where nothing is split off, the size of a split must not reach the hash.
        filters = replace(config.holdout, fraction=Holdout.fraction, max_pairs=Holdout.max_pairs)
        encode, encode_final = self.tokenizing_steps()
        data = encode(
            tokenizer=self.tokenizer,
            train=train,
            validation=validation or None,
            holdout=filters if validation else config.holdout,
            reading=reading,
            smoke=config.smoke,
        )
        self.data = self.with_name(data)
        self.stats = self.with_name(cache_stats(data=self.data))
        self.suites = self.final_data = None
        if suites := named_data("lm_eval", config.lm_eval):
            column = reading.columns.get("text", "text")
            self.suites = tokenize_suites(self.tokenizer, suites, config.max_length, column, config.smoke)
        if final:
            data = encode_final(self.tokenizer, final, self.data, filters, reading, smoke=config.smoke)
            self.final_data = self.with_name(data)

    def tokenizing_steps(self) -> tuple[Callable[..., Step], Callable[..., Step]]:
        """Return the step for the training and validation sets, and that for `final_evals`."""
        pairs = self.method == "dpo"
        return partial(tokenize, pairs=pairs), partial(tokenize_evals, pairs=pairs)

    def continuation(self) -> dict[str, Any]:
        earlier = self.config.continue_from
        if isinstance(earlier, Pipeline):
            earlier = earlier.train
        return {
            "continue_from": Source(earlier) if isinstance(earlier, str | os.PathLike) else earlier,
            "continue_checkpoint": self.config.continue_checkpoint,
        }

    def evaluation(
        self,
        train: Step,
        references: list[Step],
        beta: float = 0.1,
        model_is_reference: bool = False,
        loss: Loss | None = None,
    ) -> Step:
        config, checkpoint = self.config, self.checkpoint
        evaluation = evaluate(
            model=self.model,
            data=[data for data in (self.data, self.suites, self.final_data) if data],
            reference=list(references),
            run=train,
            checkpoint=checkpoint,
            beta=beta,
            compute=self.compute,
            model_is_reference=model_is_reference,
            loss=loss,
            metrics=config.metrics,
        )
        # In any other case training has scored every set, so evaluation needs no accelerator.
        if self.final_data or config.continue_from or checkpoint not in (None, "best"):
            return self.with_resources(evaluation)
        return evaluation

    def pipeline(self, train: Step, evaluation: Step, reference: Step | None = None) -> Pipeline:
        config, checkpoint = self.config, self.checkpoint
        exported = export(self.model, train, checkpoint, self.tokenizer, self.template, config.adapter_only)
        samples = None
        if config.prompts:
            prompts = config.prompts
            samples = generate(
                model=self.model,
                run=train,
                prompts=list(prompts)
                if isinstance(prompts, tuple | list)
                else data_artifact("prompts", prompts),
                checkpoint=checkpoint,
                sampling=config.sampling,
                tokenizer=self.tokenizer,
                chat_template=self.template,
                chat_template_kwargs=self.kwargs,
                compute=self.compute,
            )
            samples = self.with_name(self.with_resources(samples))
        evaluation, exported = self.with_name(evaluation), self.with_name(exported)
        published = None
        if config.publish_to is not None:
            upload = publish(
                exported, config.publish_to, private=config.publish_private, evaluation=evaluation
            )
            published = self.with_name(upload)
        return Pipeline(self.data, self.stats, reference, train, evaluation, exported, samples, published)

    def with_resources(self, step: Step) -> Step:
        # XLA reads its flags once, so this must reach the worker before it starts.
        env = None if self.config.deterministic else {"POSTTRAIN_NONDETERMINISTIC": "1"}
        return step.options(resources=self.config.resources, env=env)

    def with_name(self, step: Step) -> Step:
        """Add the method to a step's name, to tell it from that of a DPO run in the same graph."""
        return step if self.method == "dpo" else step.options(name=f"{step.name}_{self.method}")


class _OnPolicySteps(_SharedSteps):
    """The same for GRPO and distillation, whose data is prompts."""

    config: OnPolicyConfig

    def tokenizing_steps(self) -> tuple[Callable[..., Step], Callable[..., Step]]:
        by_row = (
            self.config.environment is not None
        )  # Its tasks may differ only in what the model is not told.
        return partial(tokenize_prompts, by_row=by_row), partial(tokenize_eval_prompts, by_row=by_row)

    def arguments(self) -> dict[str, Any]:
        """Return what both training and evaluation take."""
        if self.config.sampling != Sampling() and not self.config.prompts:
            raise UsageError(
                "`sampling` shapes only the answers to `prompts`, which is not set. Training samples with "
                "the config's own max_tokens, stop and, in GRPO, temperature, and has no top_p or top_k."
            )
        return {
            "model": self.model,
            "tokenizer": self.tokenizer,
            "data": self.data,
            "suites": self.suites,
            "rollouts": self.config.rollout_settings(),
            "compute": self.compute,
            **self.continuation(),
        }

    def on_policy_pipeline(
        self, train: Step, feedback: Rewards | Artifact | Endpoint, teacher_tokenizer: Artifact | None = None
    ) -> Pipeline:
        secrets = feedback.secrets if isinstance(feedback, Endpoint) else []
        train = self.with_resources(train).options(secrets=secrets)
        evaluation = evaluate_rollouts(
            run=train,
            checkpoint=self.checkpoint,
            final_data=self.final_data,
            feedback=feedback,
            teacher_tokenizer=teacher_tokenizer,
            **self.arguments(),
        ).options(name="evaluate")
        if self.final_data or self.checkpoint not in (None, "best"):  # Otherwise it only reads a file.
            evaluation = self.with_resources(evaluation).options(secrets=secrets)
        return self.pipeline(train, evaluation)


def _model_artifact(model: str | os.PathLike | Artifact, weights: bool = True) -> Artifact:
    """Turn a Hub name into its download step. As in transformers, a folder of that name comes first."""
    if not isinstance(model, str | os.PathLike):
        return model
    if isinstance(model, str) and _HUB_NAME.fullmatch(model) and not os.path.exists(model):
        return download(model=HubModel(model), weights=weights)
    return Source(os.fspath(model))


def _training_settings(config: RunConfig) -> Training:
    """Normalize the training settings, so that two spellings of one run hash alike."""
    steps = SMOKE_STEPS if config.smoke else config.steps
    return Training(
        lr=config.lr,
        batch_size=config.batch_size,
        epochs=config.epochs if steps is None else None,
        steps=steps,
        seed=config.seed,
        data_seed=config.seed if config.data_seed is None else config.data_seed,
        adapter=config.adapter and _normalized(config.adapter),
        warmup=config.warmup if config.warmup_steps is None else 0.0,
        decay=config.decay,
        max_grad_norm=config.max_grad_norm,
        weight_decay=config.weight_decay,
        eval_every=SMOKE_STEPS if config.smoke else config.eval_every,
        keep_every=config.keep_every,
        keep_best=config.keep_best,
        warmup_steps=config.warmup_steps or None,
        min_lr_ratio=config.min_lr_ratio,
        decay_fraction=config.decay_fraction if config.decay == "wsd" else Training.decay_fraction,
        adam_beta1=config.adam_beta1,
        adam_beta2=config.adam_beta2,
        adam_epsilon=config.adam_epsilon,
        optimizer=config.optimizer,
    )


def _normalized(adapter: Lora) -> Lora:
    targets = tuple(name for name in PROJECTIONS if name in adapter.target_modules)
    return replace(adapter, alpha=float(adapter.alpha or adapter.rank), target_modules=targets)
