"""Parsing a command line into a step, whose hash covers its files' content but not their locations."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from executor.declare.sources import Source
from executor.declare.steps import Step
from executor.errors import UsageError
from executor.external import released, runner
from executor.external.code import Code
from executor.external.dependencies import KNOWN_SUFFIXES, MAX_BYTES, SCRIPT_SUFFIXES
from executor.identity.snapshot import in_project
from executor.store.artifacts import Artifact

type Fragment = str | int | float | os.PathLike[str] | Artifact
type Word = Fragment | tuple[Fragment, ...]

_SYSTEM_FOLDERS = ("/bin/", "/sbin/", "/usr/bin/", "/usr/local/bin/")
_OPTION = re.compile(r"[-+]*[\w.-]+=|@")
_FORMATTED_ARTIFACT = re.compile(r"<Step [^>]+>|\bSource\(location=")


def command(
    argv: Sequence[Word],
    *,
    code: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    env: Mapping[str, Word] | None = None,
    config: Mapping[str, Any] | None = None,
) -> Step:
    """A step that runs `argv`, never through a shell.

    An artifact among the words is a dependency, and becomes its local path. A tuple is joined into one
    word, as in `("--data=", tokenized)`. `{out}`, `{checkpoints}`, `{resume}`, `{metrics}` and `{config}`
    become paths. `code` names further files and folders to hash. `env` is hashed, unlike that of
    `.options`. `config` is handed over as a JSON file, and as `wandb.config`.
    """
    if isinstance(argv, str | bytes) or not argv:
        raise UsageError("command takes a list of words, as in ['python', 'train.py', '--lr', 1e-5].")
    parser = _Parser()
    words = [parser.word(word, before) for before, word in zip([None, *argv], argv, strict=False)]
    variables = {name: parser.word(word, f"--{name.lower()}") for name, word in sorted((env or {}).items())}
    texts = [word for word in argv if isinstance(word, str)]

    def values_of(*flags: str) -> tuple[str, ...]:
        return tuple(word for flag, word in pairwise(texts) if flag in flags)

    declared = [code] if isinstance(code, str | os.PathLike) else code
    modules = tuple(name for name in values_of("-m", "--module") if re.fullmatch(r"\w+(\.\w+)*", name))
    scripts = [Path(file).stem for file in parser.files if file.endswith(SCRIPT_SUFFIXES)]
    name = [*scripts, *modules, *(Path(file).stem for file in parser.files), "command"][0]
    program = Code(
        location=name,
        folder=os.getcwd(),
        named=tuple(parser.files),
        modules=modules,
        inline=values_of("-c", "-lc", "-ec"),
        launchers=tuple(word for word in texts[:3] if re.fullmatch(r"\w[\w-]*", word)),
        declared=tuple(map(os.path.abspath, declared)),
        config_folders=tuple(parser.config_folders),
        python_path=str((env or {}).get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))),
    )
    step = runner.command(words, program, variables, None if config is None else dict(config))
    return step.options(name=name)


class _Parser:
    def __init__(self) -> None:
        self.files: list[str] = []
        self.config_folders: list[str] = []

    def word(self, word: Word, before: Word | None) -> list[runner.Segment]:
        if isinstance(word, tuple):
            return [part for piece in word for part in self.word(piece, "") if part != ""]
        if isinstance(word, Artifact):
            return [word]
        if not isinstance(word, str | int | float | os.PathLike):
            fix = "Use text, a number, a path or an artifact."
            raise UsageError(f"{word!r} cannot be a word of a command. {fix}")
        text = os.fspath(word) if isinstance(word, os.PathLike) else str(word)
        if text == sys.executable:
            return ["{python}"]
        if _FORMATTED_ARTIFACT.search(text):
            raise UsageError(
                f"{text!r} holds the name of an artifact, which has no path until it is needed. "
                'Pass it as a word of its own, or in a tuple: ("--data=", artifact).'
            )
        option = match[0] if (match := _OPTION.match(text)) else ""
        takes_a_value = isinstance(before, str) and before.startswith("-") and "=" not in before
        path, flag = text.removeprefix(option), option or (str(before) if takes_a_value else "")
        is_file = os.path.isfile(path)
        is_program = before is None and "/" in path and _is_project_program(path)
        is_config = path.lower().endswith(KNOWN_SUFFIXES) or released.is_config(flag)
        if not (is_program or path.endswith(SCRIPT_SUFFIXES)) and released.is_output(flag):
            return [text]
        if is_file and not (is_program or is_config) and released.is_data(flag, path):
            return [option, Source(path)]
        if not (is_file and (is_program or is_config)):
            if os.path.isdir(path) and released.is_config(flag):
                self.config_folders.append(os.path.abspath(path))
            return [text]
        if os.path.getsize(path) > MAX_BYTES // 4:
            return [option, Source(path)]
        self.files.append(os.path.abspath(path))
        return [option, len(self.files) - 1]


def _is_project_program(path: str) -> bool:
    absolute = os.path.abspath(path)
    is_installed = absolute.startswith((*_SYSTEM_FOLDERS, f"{sys.prefix}/", f"{sys.base_prefix}/bin/"))
    return in_project(absolute) and not is_installed and not Path(path).name.startswith("python")
