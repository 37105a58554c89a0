"""Objects, paths, computed attributes and docstrings that a step reaches count by their content."""

import argparse
import importlib
import sys
import textwrap

import numpy as np
import pydantic
import pytest

from executor import UsageError, step
from executor.identity.graph import Graph

PRELUDE = """\
"A script."
import argparse, collections, dataclasses, enum, functools, inspect, io, os, random, string, threading, typing
from pathlib import Path
import attrs, jinja2, numpy as np, pydantic
import stranger
from executor import step
"""
STRANGER = """\
import threading
class Scorer:
    def __init__(self, weight): self._weight, self._lock = weight, threading.Lock()
class Slotted:
    __slots__ = ("weight",)
    def __init__(self, weight): self.weight = weight
"""
GIVEN = "os.environ['GIVEN']"


@pytest.fixture
def identity(tmp_path_factory, monkeypatch):
    """Hashes a step that returns `use`, each time in a new folder. IN is text from outside the source."""
    library = tmp_path_factory.mktemp("env") / "site-packages"
    library.mkdir()
    (library / "stranger.py").write_text(STRANGER)
    monkeypatch.syspath_prepend(library)

    def identity(top, use="X", argument="None", **env):
        folder = tmp_path_factory.mktemp("lab")
        text = f"{PRELUDE}{top}\n@step\ndef s(ctx, given): return {use}\ndef build(): return s({argument})"
        (folder / "lab.py").write_text(text.replace("IN", GIVEN))
        with monkeypatch.context() as patch:
            patch.syspath_prepend(folder)
            for name, value in ({"GIVEN": "1"} | env).items():
                patch.setenv(name, value)
            try:
                graph = Graph()
                return graph.nodes[graph.add([importlib.import_module("lab").build()])[0]].identity
            finally:
                sys.modules.pop("lab", None)

    yield identity
    sys.modules.pop("stranger", None)


@pytest.mark.parametrize(
    "top",
    [
        "class C(pydantic.BaseModel):\n    lr: float\nX = C(lr=IN)",
        "@attrs.frozen\nclass C:\n    lr: str\nX = C(IN)",
        "class C:\n    __slots__ = ('a',)\n    def __init__(self, a): self.a = a\nX = C(IN)",
        "class C(dict): pass\nX = C()\nX.lr = IN",
        "X = stranger.Scorer(IN)",
        "X = [stranger.Slotted(IN)]",
        "import pandas\nX = pandas.read_csv(io.StringIO('a,b\\nx,' + IN))",
        "import pyarrow\nX = pyarrow.table({'a': [IN]})",
        "import jax.numpy as jnp\nX = jnp.ones(2) * int(IN)",
        "import jax\nX = jax.random.key(int(IN))",
        "X = np.array([IN, None])",
        "X = np.random.default_rng(int(IN))",
        "X = collections.deque([IN])",
        "X = collections.defaultdict(functools.partial(int, IN))",
        "X = jinja2.Template('{{ a %s b }}' % '_+-'[int(IN)])",
        "X = string.Template(IN)",
        "import json\nX = json.JSONDecoder(strict=IN == '1')",
        "X = '/usr/model' + IN",
        "X = {'model': Path('/no-such-root') / IN}",
        "X = Path(__file__).parent / IN",
        "args = argparse.Namespace(model='/usr/' + IN)\nX = Path(args.model) / 'weights'",
        "class X:\n    LR = float(IN)",
        "class X:\n    class Inner:\n        LR, OTHER = IN, 2",
        "class X:\n    LR = 0\ndef configure(): X.LR = IN\n_ = configure()",
        "class X:\n    @staticmethod\n    def f(*, lr=IN): return lr",
        "@dataclasses.dataclass(slots=True)\nclass X:\n    lr: str = dataclasses.field(default=IN)",
        "class X(pydantic.BaseModel):\n    lr: str = pydantic.Field(IN)",
        "@attrs.define\nclass X:\n    lr: str = IN",
        "class X(typing.NamedTuple):\n    lr: str = IN",
        "class X(enum.Enum):\n    A = IN",
        "class C:\n    T = string.Template(IN)\nX = C()",
        "@functools.cache\ndef X(a, lr=IN): return lr",
        "def times(k): return lambda f: lambda: k * f()\n@times(int(IN))\ndef X(): return 1",
        "def scaled(f):\n    k = IN\n    return functools.wraps(f)(lambda: k)\n@scaled\ndef X(): ...",
        "import subprocess\nX = subprocess.run(['echo', IN], capture_output=True)",
        "HERE = Path(__file__).parent\n_ = (HERE / 'last').symlink_to(IN)\nX = (HERE / 'last').resolve()",
        "import httpx\nX = httpx.Client(base_url='http://localhost:' + IN)",
        "import httpx\nT = string.Template(IN)\nX = httpx.Client(base_url=T.template)",
        "import httpx\nclass C(httpx.Client):\n    def __init__(self): self.model = IN\nX = C()",
    ],
)
def test_a_value_counts_by_its_content_wherever_the_project_is(identity, top):
    assert identity(top) == identity(top) != identity(top, GIVEN="2")


@pytest.mark.parametrize(
    "top",
    [
        "import logging\nX = logging.getLogger('a'), threading.Lock(), object()",
        "import rich.console\nX = rich.console.Console()",
        "import httpx, requests\nX = httpx.Client(), requests.Session()",
        "from concurrent.futures import ThreadPoolExecutor\nX = ThreadPoolExecutor()",
        "HERE = Path(__file__).resolve().parents[1]\nX = HERE / 'data', f'{HERE}/a', Path('/usr/llama')",
        "X = os.path.join(os.path.dirname(__file__), 'data'), random.Random(0), string.Template('$a')",
        "@dataclasses.dataclass\nclass C:\n    model: str\n"
        "    seen: list = dataclasses.field(default_factory=list)\nX = C('/usr/llama')",
        "import tempfile\nX = Path(tempfile.mkdtemp(dir=Path(__file__).parent)) / 'scratch'",
        "def times(k=2): return lambda f: lambda: k * f()\n@times()\n@times(1 + 2)\ndef X(): return 1",
        "p = argparse.ArgumentParser(description=__doc__)\np.add_argument('-n')\nX = p.parse_args([])",
        "K = 2\nclass X:\n    A = K * 2\n    B = [A]\n    lock = threading.Lock()\n"
        "    def f(self, t=np.float32): ...",
    ],
)
def test_handles_and_what_the_source_determines_add_nothing_to_the_hash(identity, top):
    """So their hashes are those of the first release."""
    assert not [label for label in identity(top)["code"] if label.startswith(("content of", "docstring of"))]
    assert identity(top) == identity(top)


@pytest.mark.parametrize(
    ("top", "use"),
    [
        ("class C:\n    @functools.cached_property\n    def n(self): return 1\nX = C()", "X.n"),
        (
            "class C(pydantic.BaseModel):\n    @functools.cached_property\n    def n(self): ...\nX = C()",
            "X.n",
        ),
        ("class C:\n    def __getstate__(self): return {}\nX = C()", "vars(X).update(cache=1)"),
        ("import pandas\nX = pandas.DataFrame({'a': [1]})\nX['b'] = 2", "X._consolidate_inplace(), X.loc[0]"),
        ("X = jinja2.Environment(loader=jinja2.DictLoader({'a': IN}))", "X.get_template('a').module"),
        ("X = jinja2.Template(IN)", "X.module"),
    ],
)
def test_filling_a_cache_does_not_move_the_hash(identity, top, use):
    top += f"\nif os.environ.get('USED'): _ = {use}"
    assert identity(top) == identity(top, USED="1")


@pytest.mark.parametrize("decorator", ["", "@dataclasses.dataclass\n"])
def test_what_a_cached_property_read_at_the_top_level_counts(identity, decorator):
    getter = "    @functools.cached_property\n    def n(self): return os.getenv('N')"
    top = f"import dataclasses\n{decorator}class C:\n{getter}\nX = C()\n_ = X.n"
    assert identity(top, N="1") == identity(top, N="1") != identity(top, N="2")


@pytest.mark.parametrize(
    ("name", "values", "counts"),
    [
        ("EOS_TOKEN", ("<|endoftext|>", "<|im_end|>"), True),
        ("HF_TOKEN", ("hf_" + "a" * 34, "hf_" + "b" * 34), False),
        ("DB_PASSWORD", ("a", "b"), False),
        ("CUDA_VISIBLE_DEVICES", ("0", "1,2"), False),
        ("HF_HOME", ("/usr/a", "/usr/b"), False),
    ],
)
def test_secrets_and_placement_never_count(identity, name, values, counts):
    top = f"A = os.environ['{name}']\nX = [f'Bearer {{A}}', os.getenv('{name}', '').split(',')]"
    first, second = (identity(top, **{name: value}) for value in values)
    assert (first != second) == counts


def test_what_hides_its_content_is_refused_with_the_fix(identity):
    with pytest.raises(UsageError, match=r"the global 'X'\[0\]: a generator .* inside the step"):
        identity("X = [(n for n in range(3))]")


DOCUMENTED = """
class Judge:
    "Be brief."
    def rate(self): "Rate it."
def search(query: int): "Search."
"""


@pytest.mark.parametrize(
    ("use", "argument", "read"),
    [
        ("Judge, search", "None", []),
        ("Judge.__doc__, search", "None", ["brief"]),
        ("inspect.getdoc(Judge.rate)", "None", ["Rate"]),
        ("[f.__doc__ for f in [search]]", "None", ["Search"]),
        ("given.__doc__", "search", ["Search"]),
        ("type(given).__doc__", "Judge()", ["brief", "Rate"]),
        ("typing.get_type_hints(search), Judge", "None", ["int"]),
        ("list(inspect.signature(search).parameters)", "None", []),
        ("given.apply_chat_template([], tools=[search])", "None", ["Search", "int"]),
    ],
)
def test_docstrings_and_annotations_count_where_they_are_read(identity, use, argument, read):
    base, words = identity(DOCUMENTED, use, argument), ["brief", "Rate", "Search", "int"]
    assert [w for w in words if identity(DOCUMENTED.replace(w, "str"), use, argument) != base] == read


@step
def takes(ctx, value): ...


class Settings(pydantic.BaseModel):
    lr: float = 0.1


def test_objects_are_copied_at_the_call():
    array, args, model = np.zeros(2), argparse.Namespace(lr=0), Settings(lr=0)
    steps = []
    for n in (1, 2, 1):
        array[0] = args.lr = model.lr = n
        steps += map(takes, (array, args, model))
    assert len(set(Graph().add(steps))) == 6


def test_objects_work_as_arguments_and_why_explains_them(project):
    project.script("""
        import argparse, numpy as np, pydantic
        class Config(pydantic.BaseModel):
            lr: float
            data: object
        @step
        def make(ctx): return 5
        @step
        def work(ctx, weights, config, args): return [weights.sum(), config.lr, config.data.result, args.n]
        n = int(os.environ["N"])
        main(work(np.ones(n), Config(lr=n / 10, data=make()), argparse.Namespace(n=n, out=Path("out"))))
    """)
    assert project.run(N="1").steps["work"]["result"] == [1, 0.1, 5, 1]
    why = project.run("--dry-run", N="2").steps["work"]["why"]
    assert "weights: float64[1] array" in why and "config.lr: 0.1 → 0.2" in why and "args.n: 1 → 2" in why


def test_workers_get_the_values_that_were_hashed(project):
    project.write(
        "lib.py",
        """
        import os, string
        UNSET = object()
        MODEL, TEMPLATE = "/usr/" + os.environ["M"], string.Template(os.environ["M"])
        class Judge:
            NAME = os.environ["M"]
        def name(given=UNSET, m=os.environ["M"]): return given is UNSET and m
        """,
    )
    project.script("""
        import lib
        @step
        def work(ctx): return [lib.MODEL, lib.TEMPLATE.template, lib.Judge.NAME, lib.name()]
        def launch():
            os.environ["M"] = "other"
            main(work())
        launch()
    """)
    assert project.run(M="a").steps["work"]["result"] == ["/usr/a", "a", "a", "a"]
    assert "the value of Judge.NAME changed" in project.run("--dry-run", M="b").steps["work"]["why"]


def test_tokenizers_and_tables_hash_alike_in_every_process(project):
    project.script(
        textwrap.dedent("""
        import pandas, tokenizers, transformers
        vocabulary = {word: n for n, word in enumerate(["?", *os.environ["WORDS"]])}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
        TOKENIZER = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="?")
        TABLE = pandas.DataFrame({"a": [{"x", "y", "z"}], "b": pandas.Categorical(["c"])})
        @step
        def work(ctx): return TOKENIZER, TABLE
        def hashed(): return Graph().add([work()])[0]
        from executor.identity.graph import Graph
        def report():
            print(hashed())
            TOKENIZER(["a"], padding=True, truncation=True, max_length=3)
            print(hashed())
            TOKENIZER.add_tokens(["new"])
            print(hashed())
        report()
    """)
    )
    env = [{"PYTHONHASHSEED": seed, "WORDS": "abcdef"} for seed in "12"]
    first, second = (
        project.finish(each).out.split() for each in [project.start("experiment.py", **e) for e in env]
    )
    assert first == second and first[0] == first[1] != first[2]
