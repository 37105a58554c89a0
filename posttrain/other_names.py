"""What TRL, axolotl and LLaMA-Factory call Stepwell's settings, for "did you mean"."""

from collections.abc import Mapping
from typing import ClassVar, Self

from executor import UsageError

_THEIRS = {
    "model": "model_name_or_path base_model",
    "reference": "ref_model",
    "train_data": "train_dataset dataset datasets dataset_name",
    "val_data": "eval_dataset test_datasets",
    "holdout.fraction": "val_set_size val_size",
    "max_length": "max_seq_length max_prompt_length sequence_len cutoff_len",
    "adapter": "peft_config use_peft finetuning_type",
    "adapter.rank": "lora_r lora_rank",
    "adapter.alpha": "lora_alpha",
    "adapter.dropout": "lora_dropout",
    "adapter.target_modules": "lora_target_modules lora_target",
    "loss": "loss_type pref_loss rl",
    "beta": "pref_beta rl_beta dpo_beta orpo_alpha",
    "loss_weights": "rpo_alpha cpo_alpha pref_ftx",
    "label_smoothing": "dpo_label_smoothing",
    "rewards": "reward_funcs",
    "group_size": "num_generations",
    "eval_samples": "num_generations_eval",
    "max_tokens": "max_completion_length max_new_tokens",
    "iterations": "num_iterations",
    "mask_truncated": "mask_truncated_completions",
    "environment": "environment_factory",
    "teacher": "teacher_model teacher_model_name_or_path",
    "metrics": "compute_metrics",
    "lr": "learning_rate",
    "decay": "lr_scheduler_type lr_scheduler",
    "warmup": "warmup_ratio",
    "min_lr_ratio": "min_lr min_lr_rate cosine_min_lr_ratio lr_scheduler_kwargs",
    "optimizer": "optim",
    "batch_size": "per_device_train_batch_size gradient_accumulation_steps micro_batch_size",
    "epochs": "num_train_epochs num_epochs",
    "steps": "max_steps",
    "precision": "bf16 fp16 dtype torch_dtype",
    "eval_every": "eval_steps eval_strategy",
    "keep_every": "save_steps save_strategy",
    "keep_best": "metric_for_best_model load_best_model_at_end",
    "continue_from": "resume_from_checkpoint",
    "publish_to": "hub_model_id push_to_hub export_hub_model_id",
    "publish_private": "hub_private_repo",
}
RUN_CONFIG = {name: ours for ours, theirs in _THEIRS.items() for name in theirs.split()}


class KnowsOtherNames:
    """A dataclass that answers another tool's name for a field with its own. Overrides read the table too."""

    other_names: ClassVar[Mapping[str, str]]

    def __new__(cls, *_: object, **given: object) -> Self:
        fields = getattr(cls, "__dataclass_fields__", {})
        for name in given:
            if name not in fields and (ours := cls.other_names.get(name, "")).partition(".")[0] in fields:
                raise UsageError(f"{cls.__name__} has no field {name!r}. Did you mean {ours!r}?")
        return super().__new__(cls)
