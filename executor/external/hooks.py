"""The worker's side of `stepwell_hooks`: getting them into a program, and asking for checkpoints."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import stepwell_hooks
from executor.external.code import Code
from executor.worker.context import AttemptContext


class Hooks:
    def __init__(self, ctx: AttemptContext, folder: Path) -> None:
        self._ctx, self.folder, self._published = ctx, folder, ""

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

    def publish(self, read: int, due: bool, stopping: bool = False) -> None:
        """Say how much of the metrics file has been acted on, and what the trainer should do after that."""
        text = json.dumps({"read": read, "due": due, "stopping": stopping, "watched": self._ctx.watched})
        if text != self._published:
            (draft := self.folder / "draft").write_text(text)
            draft.replace(self.folder / stepwell_hooks.CONTROL_FILE)
            self._published = text
