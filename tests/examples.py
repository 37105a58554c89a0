"""Following the manual's examples as a reader would, in the project that `stepwell init` makes.

An example is run unless it needs a big model, hardware or a service. Then it is planned with `--dry-run`, on
a tiny model under the real one's name, or else given to the real parser. What no rule covers is a failure.
"""

import argparse
import glob
import os
import re
import runpy
import shlex
import sys
import textwrap
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import yaml

from analysis.compare.gates import read_gates
from executor import UsageError
from executor.config.overrides import override
from executor.config.settings import Settings
from stepwell import cli
from stepwell.sweep.readers.matrix_file import read_matrix
from stepwell_common.yaml_file import read_yaml
from tests.project import ROOT, Project

# What an example that is a fragment takes for granted, by its first words. It goes in at `...`.
SURROUNDINGS = {
    "ctx.log(": """
        from executor import main, step
        @step
        def train(ctx, total=2, loss=0.5, save=print):
            for n in range(1, total + 1):
                ...
        main(train())
    """,
    "from executor import Source\nfrom posttrain": """
        from experiment import config, dpo, main
        pipeline = dpo(config)
        ...
        main([scored, early])
    """,
}
NEEDS_A_MODEL = re.compile(r"posttrain|torchrun|TRL|trl_|experiments/|sweeps/")
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def blocks(page):
    """The language and text of each fenced block."""
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, textwrap.dedent(text)) for language, text in found]


def commands(script):
    """The words of each command in a shell example."""
    for line in script.replace("\\\n", "").splitlines():
        line = re.sub(r'^\(cd \S+ && (.*)"\$OLDPWD"/(.*)\)', r"\1\2", line)  # Here, not beside a cluster.
        for command in line.split(" && "):
            words = shlex.split(command, comments=True)
            words = words[words[:1] == ["scripts/run"] : len(words) - (words[-1:] == ["&"])]
            if words:
                yield words


class Reader:
    """Follows one page, in order, in the working directory."""

    def __init__(self):
        self.project = Project(Path.cwd())

    def follow(self, language, text):
        match language:
            case "python":
                self._python(text)
            case "sh":
                for words in commands(text):
                    self._shell(words)
            case "yaml":
                self._yaml(text)
            case "toml":
                override(Settings(), tomllib.loads(text))
            case "text" | "mermaid":
                pass  # What a command prints.
            case _:
                pytest.fail(f"Mark this block as python, sh, yaml, toml, or text for output:\n{text}")

    def _python(self, text):
        if "from trl import" in text:  # tests/trainer_tests follows the tutorial, with the real libraries.
            self.project.write("train.py", text)
            return
        for start, surrounding in SURROUNDINGS.items():
            if text.startswith(start):
                before, indent, after = re.split(r"( *)\.\.\.\n", textwrap.dedent(surrounding))
                text = before + textwrap.indent(text, indent) + after
        self.project.write("example.py", text)
        self._launch("example.py", plan_only=NEEDS_A_MODEL.search(text) or "from experiment" in text)

    def _yaml(self, text):
        match yaml.safe_load(text):
            case {"gates": _}:
                assert read_gates(self.project.write("gates.yaml", text))
            case {"sources": _}:
                self.project.write("question.yaml", text)
                self._stepwell("report", "question.yaml")
            case {"experiment": _}:
                self._launch(
                    "-m", "stepwell", "sweep", self.project.write("sweeps/example.yaml", text), plan_only=True
                )
            case _:  # Parts of a matrix file. A key that comes again is an alternative.
                for part in text.splitlines() if text.startswith("halving") else [text]:
                    rule = "" if "select:" in part else "select: {minimize: eval/val/loss}\n"
                    file = self.project.write("part.yaml", f"experiment: posttrain:dpo\n{rule}{part}")
                    with mock.patch.object(sys, "path", list(sys.path)):
                        read_matrix(read_yaml(file, UsageError), {})

    def _shell(self, words):
        match words:
            case ["stepwell", command, *_] if command in ("pull", "chat") or "--watch" in words:
                cli.parse(words[1:])
            case ["stepwell", "sweep" | "why" | "keep", *_]:
                self._launch("-m", *words, plan_only=NEEDS_A_MODEL.search(" ".join(words)))
            case ["stepwell", "gc", *_]:
                expanded = [path for word in words for path in glob.glob(word) or [word]]
                self._launch("-m", *expanded, plan_only=False)
            case ["stepwell", "init", folder]:
                self._stepwell("init", folder)
                pairs = Path(folder, "pairs.jsonl")  # Fewer are quicker. scripts/check_install.py uses all.
                pairs.write_text("".join(pairs.read_text().splitlines(keepends=True)[:8]))
            case ["stepwell", *arguments]:
                self._stepwell(*arguments)
            case ["scripts/trainer_env" as script, _]:
                assert os.access(ROOT / script, os.X_OK)
            case ["python", script, *arguments] | [script, *arguments] if script.startswith("scripts/"):
                _parse_as(ROOT / script, arguments)
            case ["python", script, *arguments]:
                source = script + Path(script).read_text()
                self._launch(script, *arguments, plan_only=NEEDS_A_MODEL.search(source))
            case ["cd", folder]:
                os.chdir(folder)
                self.project.folder = Path.cwd()
            # scripts/check_install.py installs in these ways for real, and .ci/run is what runs this.
            case ["pip", "install", *targets] | ["uv", "pip", "install", *targets]:
                for target in targets:
                    _check_requirement(target)
            case ["python3.12", "-m", "venv", _] | ["uv", "venv", *_] | ["source", _]:
                pass
            case ["pytest", *_] | [_, "pytest", *_] | [".ci/run"] | ["bash"]:
                pass
            case _:
                pytest.fail(f"No rule in tests/examples.py checks: {shlex.join(words)}")

    def _launch(self, *argv, plan_only):
        if plan_only:
            _plan(list(map(str, argv)))
        else:
            self.project.finish(self.project.start(*argv))

    def _stepwell(self, *argv):
        """In this process, which saves the start of another."""
        args = cli.parse(list(argv))
        assert args.run(args) == 0, argv


def _plan(argv):
    """`python ARGV --dry-run`, in this process, which has the libraries that a quote needs already."""
    here = os.getcwd()
    try:
        with mock.patch.object(sys, "path", [os.path.dirname(os.path.abspath(argv[0])), *sys.path]):
            if argv[0] == "-m":
                args = cli.parse([*argv[2:], "--dry-run"])
                assert args.run(args) == 0
            else:
                with (
                    mock.patch.object(sys, "argv", [*argv, "--dry-run"]),
                    # Under a test runner, `run` and `run_sweep` would take no flags, and really train.
                    mock.patch("executor.cli.script_flags._taken_by_others", return_value=set()),
                    pytest.raises(SystemExit) as ended,
                ):
                    runpy.run_path(os.path.abspath(argv[0]), run_name="__main__")
                assert ended.value.code == 0
    finally:
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(here):
                del sys.modules[name]


def _check_requirement(target):
    assert not re.fullmatch(r"stepwell\S*", target), "A package index has no Stepwell, or a stranger's"
    for extras in re.findall(r"^(?:\.|.*stepwell[^[]*)\[(.*?)\]", target):
        assert set(extras.split(",")) <= EXTRAS.keys()


class _Parsed(BaseException):
    pass


def _parse_as(script, arguments):
    """Run a benchmark or a check only until it has accepted its command line."""
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        parse(parser, arguments)
        raise _Parsed

    assert "parse_args()" in script.read_text()
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(sys, "path", [str(script.parent), *sys.path]),
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        pytest.raises(_Parsed),
    ):
        runpy.run_path(str(script), run_name="__main__")
