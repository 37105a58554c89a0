"""Metrics, checkpoints and resume for Lightning's `Trainer`.

Lightning's own resume restores no random state, and starts the epoch's data again. Here the epoch begins
as it did before, the batches that were trained on are skipped, and then every counter is set as it was.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import random
import shutil
import sys
from typing import Any

import torch

from stepwell_hooks import channel
from stepwell_hooks.channel import Stage
from stepwell_hooks.snapshots import Snapshot

_IS_STANDALONE = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
_PACKAGE = "pytorch_lightning" if _IS_STANDALONE else "lightning.pytorch"
Callback: Any = importlib.import_module(f"{_PACKAGE}.callbacks.callback").Callback

_FILE = "lightning.ckpt"
_MARK = "stepwell"  # A key that only our checkpoints have.


class StepwellCallback(Callback):
    """Reports a trainer's metrics to Stepwell, saves when Stepwell asks, and has `fit()` resume.

    A `command` adds it by itself. Pass it in `callbacks` where the start-up hook cannot, as under
    `python -I`. Outside a `command` it does nothing.
    """

    def __init__(self) -> None:
        self.stage: Stage | None = None
        self._trainer_saved = self._is_saving = False
        self._epoch_random: dict[str, Any] = {}
        self._loops: dict[str, Any] | None = None  # The counters to restore, until the batch is reached.
        self._saved: dict[str, Any] = {}
        if channel.is_connected():
            patch(importlib.import_module(f"{_PACKAGE}.trainer.trainer"))

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if channel.is_connected():
            # No hook sees what goes to the loggers, or comes between a validation and the next fetch.
            trainer._logger_connector.log_metrics = functools.partial(self._log_metrics, trainer)
            trainer.fit_loop.epoch_loop.advance = functools.partial(self._advance, trainer)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if not (_MARK in checkpoint and self.stage and self.stage.resumes_from):
            return
        last = Snapshot(self.stage.resumes_from.folder, shutil.copy2)
        if trainer.is_global_zero:
            last.put_back()
        self._saved, self._loops = last.load_rank(trainer.global_rank), checkpoint.pop("loops")["fit_loop"]
        checkpoint["callbacks"].update(self._saved["monitors"])
        for key, state in checkpoint["callbacks"].items():
            if "dirpath" in state:  # Or `ModelCheckpoint` would forget its best models.
                checkpoint["callbacks"][key] = last.moved(state)
        _set_counters(trainer.fit_loop, self._loops)
        for epochs in (trainer.fit_loop.epoch_progress.total, trainer.fit_loop.epoch_progress.current):
            epochs.ready, epochs.started = epochs.ready - 1, epochs.started - 1  # This one starts again.

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self.stage:
            total = trainer.estimated_stepping_batches
            total = int(total) if 0 < total < float("inf") else 0
            self.stage.start(trainer.global_step, total, trainer.is_global_zero)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._loops:
            _set_random_state(trainer, self._saved["epoch_random"])
        if self.stage:
            self._epoch_random = _random_state(trainer)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self.stage:
            self.stage.advance(trainer.global_step)
        for name, (value, count) in self._saved.pop("sums", {}).items():
            if (metric := trainer._results.get(name)) is not None:  # Only now has it been logged again.
                metric.value = metric.value + value.to(metric.value.device)
                if count is not None:
                    metric.cumulated_batch_size = metric.cumulated_batch_size + count

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self.stage:
            self.stage.advance(self.stage.step)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._trainer_saved = True
        if self._is_saving:
            checkpoint[_MARK] = True

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self.stage:
            self.stage.finish(trainer.local_rank == 0)
            trainer.strategy.barrier()

    def _log_metrics(self, trainer: Any, metrics: dict[str, Any], step: int | None = None) -> None:
        connector = trainer._logger_connector
        if metrics and trainer.is_global_zero and self in trainer.callbacks:
            values = channel.numbers({name: value for name, value in metrics.items() if name != "step"})
            channel.log(values, trainer.global_step)
        type(connector).log_metrics(connector, metrics, step)

    def _advance(self, trainer: Any, fetcher: Any) -> None:
        """Train on the next batch, after restoring or saving a checkpoint if one is called for."""
        loop = trainer.fit_loop.epoch_loop
        if self.stage and self in trainer.callbacks:  # A tuner's trial runs have no callbacks.
            if self._loops:
                self._skip_to_checkpoint(trainer, fetcher, self._loops)
            elif not fetcher.done and _is_between_updates(trainer) and self.stage.is_new_step():
                if trainer.strategy.broadcast(self.stage.wants_checkpoint(self._trainer_saved)):
                    self._save(trainer, self.stage)
                self._trainer_saved = False
        type(loop).advance(loop, fetcher)

    def _save(self, trainer: Any, stage: Stage) -> None:
        snapshot = Snapshot(channel.private(f"stage-{stage.index}") / f"step-{stage.step}", shutil.copy2)
        state = {
            "random": _random_state(trainer),
            "epoch_random": self._epoch_random,
            "latest": {name: value.cpu() for name, value in trainer.callback_metrics.items()},
            "sums": _running_sums(trainer),
            "monitors": _monitor_states(trainer),
        }
        snapshot.save_rank(trainer.global_rank, state)
        self._is_saving = True
        trainer.save_checkpoint(snapshot.folder / _FILE, weights_only=False)
        self._is_saving = False
        _wait_for_background_save(trainer)
        if trainer.is_global_zero:
            existing: list[str] = []
            needed: list[str] = []
            for each in (each for each in trainer.checkpoint_callbacks if hasattr(each, "best_k_models")):
                existing += [*each.best_k_models, each.best_model_path, each.last_model_path]
                needed += [each.best_model_path] if each.monitor else []
                needed += each.best_k_models if each.monitor and each.save_top_k > 0 else []
            snapshot.complete(stage.labels, existing, needed)
            stage.report_checkpoint(snapshot.folder)

    def _skip_to_checkpoint(self, trainer: Any, fetcher: Any, loops: dict[str, Any]) -> None:
        assert self.stage
        for _ in range(loops["epoch_loop.batch_progress"]["current"]["completed"]):
            next(fetcher)
            self.stage.advance(self.stage.step)
        _set_counters(trainer.fit_loop, loops)
        _set_random_state(trainer, self._saved["random"])
        trainer.callback_metrics.update(self._saved["latest"])
        self._loops = None


def patch(module: Any) -> None:
    """Have every `Trainer` use the callback and write in the step's output, and have `fit()` resume."""
    cls = module.Trainer
    if "_stepwell_patched" in vars(cls):
        return
    original_init, original_fit = cls.__init__, cls.fit

    @functools.wraps(original_init)
    def init(self: Any, *arguments: Any, **options: Any) -> None:
        options["default_root_dir"] = options.get("default_root_dir") or os.environ["STEPWELL_OUT"]
        original_init(self, *arguments, **options)
        if not (channel.is_self_reporting() or _find(self)):
            self.callbacks.append(StepwellCallback())

    @functools.wraps(original_fit)
    def fit(*arguments: Any, **options: Any) -> Any:
        trainer, signature = arguments[0], inspect.signature(original_fit)
        if not (callback := _find(trainer)):
            return original_fit(*arguments, **options)
        is_tuning = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
        call = signature.bind(*arguments, **options)
        stage = callback.stage = None if is_tuning else _stage_of(trainer, call.arguments["model"])
        if stage and stage.resumes_from:
            call.arguments["ckpt_path"] = stage.resumes_from.folder / _FILE
            if "weights_only" in signature.parameters:  # Hyperparameters may be any objects.
                call.arguments["weights_only"] = False
        elif call.arguments.get("ckpt_path") in ("", os.environ["STEPWELL_RESUME"]):
            call.arguments["ckpt_path"] = None
        try:
            return original_fit(*call.args, **call.kwargs)
        finally:
            if stage:
                stage.abandon()

    cls.__init__, cls.fit, cls._stepwell_patched = init, fit, True


def _stage_of(trainer: Any, model: Any) -> Stage:
    settings = {
        name: it for name, it in getattr(model, "hparams", {}).items() if isinstance(it, (int, float, str))
    }
    folders = [trainer.default_root_dir, *(getattr(each, "dirpath", "") for each in trainer.callbacks)]
    return Stage(type(model).__name__, settings, folders, trainer.max_epochs, trainer.max_steps)


def _find(trainer: Any) -> StepwellCallback | None:
    return next((each for each in trainer.callbacks if isinstance(each, StepwellCallback)), None)


def _is_between_updates(trainer: Any) -> bool:
    """Whether no gradient is partly accumulated."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.completed % trainer.accumulate_grad_batches == 0


def _wait_for_background_save(trainer: Any) -> None:
    """`AsyncCheckpointIO` returns before it has written. Its one thread does its work in order."""
    if executor := getattr(trainer.strategy.checkpoint_io, "_executor", None):
        executor.submit(int).result()


def _set_counters(loop: Any, state: dict[str, Any], prefix: str = "") -> None:
    """Do what `load_state_dict` does, without making the loops act as if they were restarting."""
    loop._load_from_state_dict(state, prefix)
    for name, inner in vars(loop).items():
        if hasattr(type(inner), "_load_from_state_dict") and hasattr(inner, "restarting"):
            _set_counters(inner, state, f"{prefix}{name}.")


def _running_sums(trainer: Any) -> dict[str, tuple[Any, Any]]:
    """Return the sum and count so far of each number that is logged with `on_epoch`."""
    return {
        name: (it.value.detach().cpu(), int(it.cumulated_batch_size) if it.meta.is_mean_reduction else None)
        for name, it in trainer._results.items()
        if it.is_tensor and it.meta.on_epoch and not it.has_reset
        if it.meta.is_mean_reduction or it.meta.is_sum_reduction
    }


def _monitor_states(trainer: Any) -> dict[str, Any]:
    """Return this rank's best scores. Ranks vote on a new best model, and Lightning saves only rank 0's."""
    states = {each.state_key: each.state_dict() for each in trainer.callbacks if hasattr(each, "monitor")}
    return importlib.import_module(f"{_PACKAGE}.utilities").move_data_to_device(states, "cpu")


def _generators(trainer: Any) -> list[Any]:
    loaders = trainer.fit_loop._combined_loader.flattened
    owners = [*loaders, *(getattr(loader, "sampler", None) for loader in loaders)]
    own = (getattr(owner, "generator", None) for owner in owners)
    return [torch.default_generator, *(each for each in own if isinstance(each, torch.Generator))]


def _random_state(trainer: Any) -> dict[str, Any]:
    numpy, device = sys.modules.get("numpy"), trainer.strategy.root_device
    return {
        "python": random.getstate(),
        "numpy": numpy.random.get_state() if numpy else None,
        "torch": [each.get_state() for each in _generators(trainer)],
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def _set_random_state(trainer: Any, state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    if state["numpy"] is not None:
        sys.modules["numpy"].random.set_state(state["numpy"])
    for generator, saved in zip(_generators(trainer), state["torch"]):
        generator.set_state(saved)
    if state["cuda"] is not None and trainer.strategy.root_device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], trainer.strategy.root_device)
