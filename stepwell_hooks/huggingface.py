"""Metrics, checkpoints and resume for transformers' `Trainer`, and so for every trainer built on it."""

from __future__ import annotations

import contextlib
import functools
import glob
import inspect
import json
import os
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers.trainer
import transformers.trainer_utils
from transformers.trainer_callback import TrainerCallback

from stepwell_hooks import channel, snapshots
from stepwell_hooks.channel import Stage
from stepwell_hooks.snapshots import Snapshot

_TIMINGS = ("_runtime", "_per_second", "_preparation_time")  # They differ between runs that are the same.
_SUMMARY = ("train_loss", "total_flos")
# The trainer's sums since its last log and since its start, and TRL's. Its own checkpoints lack them.
_RUNNING_SUMS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "_total_train_tokens",
)


class StepwellCallback(TrainerCallback):
    """Reports a trainer's metrics to Stepwell, saves when Stepwell asks, and has `train()` resume.

    A `command` adds it by itself. Pass it in `callbacks` where the start-up hook cannot, as under
    `python -I`. Outside a `command` it does nothing.
    """

    def __init__(self) -> None:
        self._trainer: Any = None
        self._stage: Stage | None = None
        self._trainer_saved = self._is_as_saved = False
        self._can_save = True
        if channel.is_connected():
            patch(transformers.trainer)

    @contextlib.contextmanager
    def training(self, trainer: Any, can_save: bool) -> Iterator[Snapshot | None]:
        """Surround a call of `train`. Yields the snapshot to resume from."""
        self._trainer = weakref.proxy(trainer)  # So that `del trainer` frees the GPU.
        self._stage = _stage_of(trainer)
        self._can_save, self._trainer_saved = can_save, False
        last, args = self._stage.resumes_from, trainer.args
        if trainer.is_world_process_zero() and not snapshots.is_private(args.output_dir):
            channel.hint(
                f"The trainer writes to {args.output_dir}, which is not in the step's output, so other runs "
                "may overwrite it. Pass --output_dir={out}."
            )
        if last and trainer.is_local_process_zero():
            last.put_back()
        try:
            with _set(args, **({"eval_on_start": False} if last else {})):
                yield last
        finally:
            self._stage.abandon()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stage:
            if self._stage.resumes_from:
                self._restore(self._stage.resumes_from)
            self._stage.start(state.global_step, state.max_steps, state.is_world_process_zero)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stage:
            self._stage.advance(state.global_step)

    on_prediction_step = on_step_end

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        self._is_as_saved = False
        if not (channel.is_connected() and state.is_world_process_zero):
            return
        values = channel.numbers(logs or {})
        if self._stage and "train_runtime" in values:
            self._stage.report_result({name: values[name] for name in _SUMMARY if name in values})
        else:
            metrics = {_wandb_name(name): it for name, it in values.items() if not name.endswith(_TIMINGS)}
            channel.log(metrics, state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer_saved = not args.save_only_model
        self._is_as_saved = self._trainer_saved and snapshots.is_private(args.output_dir)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Checkpoint here, where a resume continues. After a step's end, an epoch's may still evaluate."""
        if not (self._stage and self._can_save and self._stage.is_new_step()):
            return
        is_wanted = self._stage.wants_checkpoint(self._trainer_saved)
        if args.world_size > 1:
            votes = torch.tensor(int(is_wanted), device=args.device)
            is_wanted = bool(self._trainer.accelerator.reduce(votes, "sum"))
        if is_wanted:
            self._save(self._stage)
        self._trainer_saved = self._is_as_saved = False

    on_epoch_begin = on_step_begin

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stage:
            self._stage.finish(state.is_local_process_zero)
            self._trainer.accelerator.wait_for_everyone()

    def _save(self, stage: Stage) -> None:
        """Take a snapshot, without changing which checkpoints the trainer has or keeps."""
        trainer, args, state = self._trainer, self._trainer.args, self._trainer.state
        name = f"checkpoint-{state.global_step}"
        snapshot = Snapshot(channel.private(f"stage-{stage.index}") / name)
        same = os.path.join(args.output_dir, name) if self._is_as_saved else ""
        if not same:
            private = {"output_dir": str(snapshot.folder.parent), "save_total_limit": None}
            with _set(args, **private, save_only_model=False, push_to_hub=False):
                trainer._save_checkpoint(trainer.model_wrapped, None)
        elif state.is_local_process_zero:  # The vote on saving came after every rank's files.
            snapshots.duplicate(same, snapshot.folder)
        trainer.accelerator.wait_for_everyone()
        snapshot.save_rank(args.process_index, self._unsaved_state())
        trainer.accelerator.wait_for_everyone()
        if state.is_world_process_zero:
            existing = glob.glob(os.path.join(glob.escape(args.output_dir), "checkpoint-*"))
            snapshot.complete(stage.labels, existing, [state.best_model_checkpoint], same)
            stage.report_checkpoint(snapshot.folder)

    def _unsaved_state(self) -> dict[str, Any]:
        trainer = self._trainer
        loss, metrics = getattr(trainer, "_tr_loss", None), getattr(trainer, "_metrics", {})
        return {
            "sums": {name: getattr(trainer, name) for name in _RUNNING_SUMS if hasattr(trainer, name)},
            "loss": None if loss is None else loss.item(),
            "metrics": dict(metrics.get("train", {})) if isinstance(metrics, dict) else {},
            "best": trainer.state.best_model_checkpoint,
        }

    def _restore(self, last: Snapshot) -> None:
        trainer = self._trainer
        saved = last.load_rank(trainer.args.process_index)
        if saved["loss"] is not None and hasattr(trainer, "_tr_loss"):  # It is a local before version 5.
            trainer._tr_loss.fill_(saved["loss"])
            for name, value in saved["sums"].items():
                setattr(trainer, name, value)
        if saved["metrics"]:
            trainer._metrics["train"].update(saved["metrics"])
        trainer.state.best_model_checkpoint = last.moved(last.load_rank(0)["best"])
        for (
            callback
        ) in trainer.callback_handler.callbacks:  # Such as the patience that early stopping has left.
            exported = getattr(trainer.state, "stateful_callbacks", {}).get(type(callback).__name__)
            if isinstance(exported, dict):
                vars(callback).update(exported.get("attributes", {}))


class _BestKeeper(TrainerCallback):
    """Keeps the best checkpoint of a program that reports its own, each of which moves into the store."""

    def __init__(self) -> None:
        self.best: Path | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        last = Path(os.environ["STEPWELL_RESUME"])
        if state.global_step and last.name and (file := last / "trainer_state.json").exists():
            best = Path(json.loads(file.read_text())["best_model_checkpoint"] or "").name
            source = last if best == f"checkpoint-{state.global_step}" else last / snapshots.OWN / "best"
            if source.exists():
                self._keep(source, best, state)
                state.best_model_checkpoint = str(self.best)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saved = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if Path(state.best_model_checkpoint or "").name == saved.name:
            self._keep(saved, saved.name, state)
        elif self.best and state.is_world_process_zero:
            snapshots.duplicate(self.best, saved / snapshots.OWN / "best")

    def _keep(self, source: Path, name: str, state: Any) -> None:
        self.best = channel.private("best") / name
        if state.is_world_process_zero:
            shutil.rmtree(self.best.parent, ignore_errors=True)
            snapshots.duplicate(source, self.best)


def patch(module: Any) -> None:
    """Have every `Trainer` use the callback, and `train()` resume."""
    cls = module.Trainer
    if "_stepwell_patched" in vars(cls):
        return
    original_init, original_train, original_load = cls.__init__, cls.train, cls._load_best_model

    @functools.wraps(original_init)
    def init(self: Any, *arguments: Any, **options: Any) -> None:
        original_init(self, *arguments, **options)
        if not (channel.is_self_reporting() or _find(self, StepwellCallback)):
            self.add_callback(StepwellCallback())

    @functools.wraps(original_train)
    def train(*arguments: Any, **options: Any) -> Any:
        call = inspect.signature(original_train).bind(*arguments, **options)
        self, given = arguments[0], call.arguments.get("resume_from_checkpoint")
        if not (callback := _find(self, StepwellCallback)):
            _leave_to_the_program(self)
            return original_train(*arguments, **options)
        # A search of the trainer's own would draw other trials the next time.
        with callback.training(self, can_save=call.arguments.get("trial") is None) as last:
            if last or given in ("", os.environ["STEPWELL_RESUME"]):
                call.arguments["resume_from_checkpoint"] = str(last.folder) if last else None
            return original_train(*call.args, **call.kwargs)

    @functools.wraps(original_load)
    def load_best_model(self: Any) -> None:
        if (keeper := _find(self, _BestKeeper)) and keeper.best:
            kept, named = str(keeper.best), self.state.best_model_checkpoint
            self.state.best_model_checkpoint = kept
            original_load(self)
            self.state.best_model_checkpoint = named if os.path.isdir(named) else kept
        else:
            original_load(self)

    cls.__init__, cls.train, cls._load_best_model, cls._stepwell_patched = init, train, load_best_model, True


def _stage_of(trainer: Any) -> Stage:
    args, data = trainer.args, trainer.train_dataset
    rows = len(data) if transformers.trainer_utils.has_length(data) else None
    schedule = args.learning_rate, args.max_steps, args.num_train_epochs, args.seed
    return Stage(type(trainer).__name__, args.output_dir, rows, schedule)


def _leave_to_the_program(trainer: Any) -> None:
    if channel.is_self_reporting() and trainer.is_world_process_zero():
        channel.warn("this program names $STEPWELL_METRICS, so it is left to report and resume by itself.")
    moves = os.path.realpath(trainer.args.output_dir).startswith(
        os.path.realpath(os.environ["STEPWELL_CHECKPOINTS"])
    )
    if moves and trainer.args.load_best_model_at_end and not _find(trainer, _BestKeeper):
        trainer.callback_handler.callbacks.insert(0, _BestKeeper())  # Before the one that reports.


def _find(trainer: Any, kind: type) -> Any:
    return next((each for each in trainer.callback_handler.callbacks if isinstance(each, kind)), None)


def _wandb_name(name: str) -> str:
    """Name a metric as the trainer does for W&B and TensorBoard: `train/loss`, `eval/loss`."""
    return name.replace("_", "/", 1) if name.startswith(("eval_", "test_")) else f"train/{name}"


@contextlib.contextmanager
def _set(args: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(args, name, None) for name in values}
    vars(args).update(values)
    try:
        yield
    finally:
        vars(args).update(before)
