"""Copies the scalars that a program gives to the `SummaryWriter` of PyTorch or of tensorboardX."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from stepwell_hooks import channel

_PLACEHOLDER = "hp_metric"  # Lightning logs it as -1, only to make hyperparameters show.


def patch(module: Any) -> None:
    writer = module.SummaryWriter
    original_one, original_many = writer.add_scalar, writer.add_scalars

    @functools.wraps(original_one)
    def add_scalar(
        self: Any, tag: str, scalar_value: Any, global_step: Any = None, *rest: Any, **more: Any
    ) -> None:
        original_one(self, tag, scalar_value, global_step, *rest, **more)
        if tag != _PLACEHOLDER:
            _log({tag: scalar_value}, global_step)

    @functools.wraps(original_many)
    def add_scalars(
        self: Any, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, *rest: Any, **more: Any
    ) -> None:
        original_many(self, main_tag, tag_scalar_dict, global_step, *rest, **more)
        _log({f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()}, global_step)

    writer.add_scalar, writer.add_scalars = add_scalar, add_scalars


def _log(values: dict[str, Any], step: Any) -> None:
    is_leader = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"
    if is_leader and not (channel.is_self_reporting() or _logs_to_wandb()):
        channel.log(channel.numbers(values), 0 if step is None else int(step))


def _logs_to_wandb() -> bool:
    """Whether `wandb.log` gets the same metrics, which would then count twice, and at other steps."""
    wandb: Any = sys.modules.get("wandb")
    is_running = getattr(wandb, "run", None) is not None
    return is_running and not (channel.Stage.current or wandb.patched["tensorboard"])
