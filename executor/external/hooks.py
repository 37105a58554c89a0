"""The worker's side of `stepwell_hooks`: getting them into a program, and asking for checkpoints."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import stepwell_hooks
from executor.errors import UsageError
from executor.external.code import Code
from executor.worker.context import AttemptContext
from stepwell_hooks.snapshots import MANIFEST


class Hooks:
    def __init__(self, ctx: AttemptContext, folder: Path) -> None:
        self._ctx, self.folder, self._published = ctx, folder, ""
        last = ctx.last_checkpoint  # Later, it would be one that this attempt saved.
        self._must_resume = last is not None and not ctx.rank and (last.path / MANIFEST).exists()

    def prepare(self, code: Code, words: Sequence[Sequence[object]]) -> dict[str, str]:
        """Make the folder that is shared with the hooks. Returns the variables that lead them to it."""
        self.folder.mkdir()
        texts = [part for word in words for part in word if isinstance(part, str)]
        is_named = any("{metrics}" in text or "STEPWELL_METRICS" in text for text in texts)
        if is_named or any(b"STEPWELL_METRICS" in file.content for file in code.dependencies.files.values()):
            (self.folder / stepwell_hooks.SELF_REPORTING_FILE).touch()
        self.publish(read=0, due=False)
        return {stepwell_hooks.FOLDER_VARIABLE: str(self.folder)}

    @staticmethod
    def copy_to(scratch: Path) -> Path:
        """Return a new folder for PYTHONPATH, named so that the observer of reads takes it for a library."""
        folder, package = scratch / "site-packages", Path(stepwell_hooks.__file__).parent
        shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(Path(__file__).with_name("sitecustomize.py"), folder)
        return folder

    @property
    def can_checkpoint(self) -> bool:
        return not (self.folder / stepwell_hooks.NO_CHECKPOINTS_FILE).exists()

    def check_resumed(self) -> None:
        """Nothing is recorded until the trainer resumes, so without that the result is the checkpoint's."""
        if self._must_resume and not (self.folder / stepwell_hooks.RESUMED_FILE).exists():
            raise UsageError(
                "The program ended without reaching the call of train or fit that its checkpoint is from. "
                "It must make the same calls each time, so make each one that it may skip a step of its own. "
                "To start from the beginning, use --force."
            )

    def publish(self, read: int, due: bool, stopping: bool = False) -> None:
        """Say how much of the metrics file has been acted on, and what the trainer should do after that."""
        text = json.dumps({"read": read, "due": due, "stopping": stopping, "watched": self._ctx.watched})
        if text != self._published:
            (draft := self.folder / "draft").write_text(text)
            draft.replace(self.folder / stepwell_hooks.CONTROL_FILE)
            self._published = text
