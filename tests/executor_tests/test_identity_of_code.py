"""The rows of the identity table that concern code, in both directions."""

import ast
import importlib
import random
import re
import shutil
import sys
import textwrap

import pytest

from executor.identity.graph import Graph
from tests.project import ROOT

# Each REACHED and UNREACHED marks a number. Changing one must, or must not, change the hash.
PROJECT = {
    "lab.py": '''
        """A docstring."""
        import importlib
        import logging
        import os
        import random
        import string
        import sys
        from dataclasses import dataclass
        from pathlib import Path
        from typing import ClassVar

        import helpers
        import pkg.inner
        from executor import setting, step
        from helpers import Scaler, aliased as other_name
        from pkg import exported
        from starred import *

        CONSTANT = REACHED
        DERIVED = [CONSTANT, helpers.BASE * REACHED]
        HERE = Path(__file__).parent
        shadowed = UNREACHED
        TABLE = {}
        TABLE["key"] = REACHED
        OTHER_TABLE = {}
        OTHER_TABLE["key"] = UNREACHED
        random.seed(REACHED)
        log = logging.getLogger("lab")
        log.info(UNREACHED)
        os.path.join("figures", "UNREACHED")

        @dataclass(frozen=True)
        class Config:
            given: int = UNREACHED
            default: int = REACHED
            threads: int = setting(UNREACHED, identity=False)
            lambda_: ClassVar[int] = REACHED
            template = string.Template("REACHED")

            @helpers.wrapping
            def wrapped(self, k=helpers.METHOD_DEFAULT):
                return REACHED

            @property
            def derived(self):
                return self.given * REACHED

        def unused():
            return UNREACHED

        def passed(x):
            return x + REACHED

        def recursive(n):
            return recursive(n - 1) if n else REACHED

        @helpers.decorate
        def decorated():
            return REACHED

        @step
        def train(ctx, config: Config, function, size: int = UNREACHED):
            """Another docstring."""
            import late
            from pkg.lazy import only_this

            shadowed = REACHED
            plugin = importlib.import_module(f"plugins.{config.given}")
            return [
                shadowed, DERIVED, TABLE, HERE, random.random(), recursive(1), decorated(), helpers.used(),
                other_name(), Scaler(), pkg.inner.deep(), exported(), from_star(), late.REGISTRY["first"],
                only_this(), plugin, helpers.dispatch("x"), f"{size:>{REACHED}}",
                log.info(os.sep), late.Losses.known,
            ]

        def build():
            return train(Config(given=1), passed, size=1)

        if __name__ == "__main__":
            print(UNREACHED, file=sys.stderr)
    ''',
    "helpers.py": """
        import dynamic, functools
        METHOD_DEFAULT = REACHED
        def wrapping(function): return functools.wraps(function)(lambda *args: function(*args))
        BASE = REACHED
        UNUSED = UNREACHED
        def used(scale=REACHED): return _private() * scale
        def _private(): return REACHED
        def aliased(): return REACHED
        def never(): return UNREACHED
        def dispatch(name): return getattr(dynamic, name)
        def decorate(function): return lambda: function() + REACHED
        class Base:
            def inherited(self): return REACHED
        class Scaler(Base):
            factor = REACHED
    """,
    "dynamic.py": "def x(): return REACHED\ndef y(): return REACHED",
    "starred.py": "def from_star(): return REACHED\ndef not_from_star(): return UNREACHED",
    "late.py": """
        raise ImportError("hashing must not import this")
        REGISTRY = {}
        def register(function): REGISTRY[function.__name__] = function
        @register
        def first(): return REACHED
        class Losses:
            known = {}
            @classmethod
            def add(cls, function): cls.known[function.__name__] = function
        @Losses.add
        def second(): return REACHED
        def fill(table): table["third"] = REACHED
        fill(REGISTRY)
        def unregistered(): return UNREACHED
    """,
    "pkg/__init__.py": "from .exported import exported",
    "pkg/exported.py": "from . import inner\ndef exported(): return inner.sibling() + REACHED",
    "pkg/inner.py": "def deep(): return REACHED\ndef sibling(): return REACHED\ndef idle(): return UNREACHED",
    "pkg/lazy.py": "def only_this(): return REACHED\ndef not_this(): return UNREACHED",
    "plugins/one.py": "def run(): return REACHED",
    "stranger.py": "def unrelated(): return UNREACHED",
}
MARK = re.compile(r"\b(UN)?REACHED\b")
SPOTS = [
    (name, match.start(), not match[1]) for name, text in PROJECT.items() for match in MARK.finditer(text)
]


def filled(changes=None):
    def fill(name):
        return MARK.sub(lambda match: str((changes or {}).get((name, match.start()), 1)), PROJECT[name])

    return {name: textwrap.dedent(fill(name)) for name in PROJECT}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def hash_of(tmp_path_factory):
    """Hashes `lab.build()` of a project, each time in a new place."""

    def hash_of(files):
        folder, before, state = tmp_path_factory.mktemp("lab"), set(sys.modules), random.getstate()
        write(folder, files)
        sys.path.insert(0, str(folder))
        try:
            return Graph().add([importlib.import_module("lab").build()])[0]
        finally:
            sys.path.remove(str(folder))
            random.setstate(state)
            for name in set(sys.modules) - before:
                if str(folder) in str(getattr(sys.modules[name], "__file__", "")):
                    del sys.modules[name]

    return hash_of


def test_an_edit_changes_the_hash_exactly_when_the_step_reaches_it(hash_of):
    base, rng = hash_of(filled()), random.Random(0)
    for name, offset, reached in SPOTS:
        changed = hash_of(filled({(name, offset): rng.randrange(2, 1000)})) != base
        assert changed == reached, f"{name}: {PROJECT[name][max(0, offset - 40) : offset + 10]}"


@pytest.mark.parametrize("seed", range(8))
def test_comments_docstrings_formatting_and_unreached_code_never_count(hash_of, seed):
    rng = random.Random(seed)

    def restyle(text):
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Module) and rng.random() < 0.5:
                node.body.insert(0, ast.Expr(ast.Constant(f"Docstring {rng.random()}")))
        lines = [line + rng.choice(["", "  # a comment", "\n"]) for line in ast.unparse(tree).splitlines()]
        return rng.choice(["\n", "\r\n"]).join(lines) + "\n"

    unreached = {(name, offset): rng.randrange(1000) for name, offset, reached in SPOTS if not reached}
    assert hash_of({name: restyle(text) for name, text in filled(unreached).items()}) == hash_of(filled())


def test_a_version_stands_in_for_the_code_but_not_for_functions_passed(hash_of):
    def versioned(version="1", body=1, passed=1):
        lab = f"""
            from executor import step
            def helper(): return {body}
            def passed(): return {passed}
            @step(version={version!r})
            def train(ctx, f): return helper() + {body}
            def build(): return train(passed)
        """
        return hash_of({"lab.py": textwrap.dedent(lab)})

    assert versioned() == versioned(body=2)
    assert len({versioned(), versioned(version="2"), versioned(passed=2)}) == 3


def test_a_version_for_some_calls_leaves_the_hashes_of_the_others(hash_of):
    def versioned(size, declared):
        lab = f"""
            from executor import step
            @step({declared})
            def train(ctx, size): return size
            def build(): return train({size})
        """
        return hash_of({"lab.py": textwrap.dedent(lab)})

    fixed = "version='1', version_for=lambda arguments: '2' if arguments['size'] < 0 else None"
    assert versioned(1, fixed) == versioned(1, "version='1'")
    assert versioned(-1, fixed) == versioned(-1, "version='2'")


def test_swapping_two_helpers_of_one_name_changes_the_hash(hash_of):
    def project(first, second):
        return {
            "a.py": "def f(): return 1",
            "b.py": "def f(): return 2",
            "lab.py": f"from executor import step\nfrom {first} import f\nfrom {second} import f as g\n"
            "@step\ndef build(ctx): return f() - g()",
        }

    assert hash_of(project("a", "b")) != hash_of(project("b", "a"))


def test_moving_a_helper_to_another_module_keeps_the_hash(hash_of):
    helper, rest = (
        "K = 2\ndef f(): return K\n",
        "from executor import step\n@step\ndef build(ctx): return f()",
    )
    assert hash_of({"lab.py": helper + rest}) == hash_of(
        {"lab.py": "from a import f\n" + rest, "a.py": helper}
    )


def test_where_reach_cannot_be_resolved_the_whole_module_counts(hash_of):
    lab = "from executor import step\ndef f(): return {}\n@step\ndef build(ctx): return globals()['f']()"
    assert hash_of({"lab.py": lab.format(1)}) != hash_of({"lab.py": lab.format(2)})


def test_installed_libraries_are_not_hashed_but_an_editable_install_is(project):
    project.script("import library\n@step\ndef use(ctx): return library.f()\nmain(use())")

    def hash_with(folder, value):
        project.write(f"../{folder}/library.py", f"def f(): return {value}")
        return project.run("--dry-run", PYTHONPATH=f"{project.folder.parent / folder}:{ROOT}").steps["use"][
            "hash"
        ]

    assert hash_with("site-packages", 1) == hash_with("site-packages", 22)
    assert hash_with("my-packages", 1) != hash_with("my-packages", 22)


def test_the_hash_is_the_same_in_any_process_place_and_module(project):
    files = filled()
    files["lab.py"] += "    from executor import main\n    main(build())\n"
    write(project.folder / "one", files)
    shutil.copytree(project.folder / "one", project.folder / "two/deeper")
    project.write("two/deeper/importer.py", "import lab, executor\nexecutor.main(lab.build())")
    hashes = {
        project.run("--dry-run", script=script, PYTHONHASHSEED=seed).steps["train"]["hash"]
        for script, seed in [("one/lab.py", "1"), ("two/deeper/importer.py", "2")]
    }
    # Pinned, so that neither a new Python nor a change here reruns users' finished steps by accident.
    assert hashes == {"b7b78a8eb5fa8c50a12a842099c0793208bd803a113e495c4bc99bc4137ca100"}
