"""What the tracer records of a step, and what the check then says. Each step runs in this process."""

import os
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

import executor.worker  # noqa: F401  (the tracer takes this process for a worker)
from executor import Source, step
from executor.config.settings import Settings, load_settings
from executor.declare.steps import Options
from executor.reads.check import changed, missed
from executor.reads.tracer import Call, Tracer

PRELUDE = "import glob, os, shutil, subprocess, sys, tempfile\nfrom pathlib import Path\n"
FILES = {"p.txt": "old", "q.txt": "other", "data/a.csv": "x\n1\n", "lib.py": "def f(): return 1\n"}


@pytest.fixture
def here(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.syspath_prepend(tmp_path / "project")
    monkeypatch.setenv("MODEL", "llama")
    monkeypatch.delenv("UNSET", raising=False)
    yield tmp_path / "project"
    sys.modules.pop("lib", None)


def trace(body, env=None, untracked=(), sources=(), version=None, forwarded=(), **names):
    """Run `body` as a step of exp.py, and return its reads. `names` are its globals."""
    source = f"{PRELUDE}def s(ctx):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
    script = os.path.abspath("exp.py")
    Path(script).write_text(source)
    exec(compile(source, script, "exec"), names)
    function = step(version=version)(names["s"])
    call = Call(
        function,
        {"code": {"s": "0" * 64}},
        sources,
        Options(env=env or {}),
        {script: source.encode()},
        dict(forwarded),
    )
    settings = Settings(store=os.path.abspath("outputs"), untracked=list(untracked))
    with Tracer(call, settings, os.path.abspath("../log")) as tracer:
        function.execute(None, {})
    return tracer.reads()


def keys(reads):
    return {key for key in reads if not key.startswith(("options:", "wrote:"))}


def by_someone_else(script):
    """Return a function that runs a shell script where the observer cannot see it."""
    import ctypes

    system = ctypes.CDLL(None).system
    return lambda: system(script.encode())


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("pass", ""),
        ("Path('p.txt').resolve().read_text()", "file:p.txt"),
        ("os.chdir('data'); open('a.csv').close(); os.chdir('..')", "file:data/a.csv"),
        ("try: open('absent')\nexcept OSError: pass", "file:absent"),
        ("os.path.exists('absent'), Path('p.txt').is_file()", "exists:absent exists:p.txt"),
        ("os.path.exists('hf_' + 'aB3' * 12)", ""),
        ("[os.path.exists(f'data/{n}') for n in range(300)]", "list:data"),
        ("os.path.getsize('p.txt')", "size:p.txt"),
        ("os.listdir('data')", "list:data"),
        ("d = os.open('data', 0); os.listdir(d), os.stat('a.csv', dir_fd=d)", "list:data size:data/a.csv"),
        ("os.open('a.csv', os.O_RDONLY, dir_fd=os.open('data', 0))", "file:a.csv file:data/a.csv"),
        ("glob.glob('*.txt'), list(Path('data').rglob('*.csv'))", "glob:*.txt glob:data/**/*.csv"),
        ("os.makedirs('data', exist_ok=True); open('data/a.csv').close()", "file:data/a.csv"),
        ("shutil.copy('p.txt', 'copy'); open('copy').close()", "file:p.txt"),
        ("with tempfile.TemporaryDirectory() as d: Path(d, 'x').touch(); os.listdir(d)", ""),
        ("if not os.path.exists('memo'): Path('memo').touch()\nopen('memo').close()", ""),
        ("open('p.txt', 'a').close()", ""),
        ("import sqlite3; sqlite3.connect('data/a.csv').close()", "file:data/a.csv"),
        ("import json, traceback, wave; traceback.format_stack(); open('/proc/self/stat').close()", ""),
        ("os.environ['MODEL'], os.getenv('UNSET'), os.getenv('HF_TOKEN')", "env:MODEL env:UNSET"),
        ("os.getenv('HOME'), os.getenv('LOCAL_RANK'), os.path.expandvars('$MODEL')", "env:MODEL"),
        ("os.environ['MODEL'] = 'mine'; os.environ['MODEL']", ""),
        ("dict(os.environ), os.environ.copy(), {**os.environ}, list(os.environ.items())", ""),
        (
            "os.environ.copy()['MODEL'], [k for k in os.environ if k.startswith('APP_')]",
            "env:MODEL env:APP_*",
        ),
        ("import linecache; linecache.getline('p.txt', 1); linecache.clearcache()", "file:p.txt"),
        ("subprocess.run('echo ${MODEL:-a} $HOME', shell=True)", "env:MODEL"),
        ("import pydoc; pydoc.locate('lib.f')()", "code:lib.py"),
        ("import runpy; runpy.run_path('lib.py')", "code:lib.py"),
        (
            "subprocess.run('sort p.txt > sorted; ls data', shell=True); open('sorted').close()",
            "file:p.txt tree:data",
        ),
        ("subprocess.run(['cp', 'p.txt', 'q.txt'])", "file:p.txt"),
        (
            """code = 'import lib, os; open("p" + ".txt"); os.environ["MODEL"]'\n"""
            "subprocess.run([sys.executable, '-c', code], env=os.environ | {'PYTHONPATH': '.'})",
            "code:lib.py file:p.txt env:MODEL",
        ),
        ("if not (pid := os.fork()): open('p.txt'); os._exit(0)\nos.waitpid(pid, 0)", "file:p.txt"),
        (
            "import concurrent.futures as c\n"
            "with c.ThreadPoolExecutor() as pool: pool.submit(Path('p.txt').read_text)",
            "file:p.txt",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
def test_what_is_recorded(here, body, expected):
    reads = trace(body)
    os.environ["MODEL"] = "llama"
    assert keys(reads) == set(expected.split())
    assert changed(reads, {}) is None


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("csv.read_csv(os.path.join('data', 'a.csv'))", "file:data/a.csv"),
        ("p = Path('data/a.csv'); csv.read_csv(read_options=None, input_file=p)", "file:data/a.csv"),
        ("for _ in range(500): len('x')\nlist(map(csv.read_csv, ['data/a.csv']))", "file:data/a.csv"),
        ("d = 'data'; dataset.dataset(format='csv', source=[f'{d}/a.csv']).to_table()", "file:data/a.csv"),
        ("dataset.dataset('data', format='csv').to_table()", "tree:data"),
        ("csv.write_csv(csv.read_csv('data/a.csv'), 'q.txt')", "file:data/a.csv"),
        ("dataset.field('data'), csv.read_csv('data/a.csv').group_by('data')", "file:data/a.csv"),
        ("print('p.txt', 'a'.join(['data', 'q.txt']), 'data'.split('/'))", ""),
    ],
)
def test_a_path_that_is_handed_to_a_native_reader_counts(here, body, expected):
    from pyarrow import csv, dataset

    reads = trace(body, csv=csv, dataset=dataset)
    assert keys(reads) == set(expected.split())
    assert changed(reads, {}) is None


def test_a_rust_reader_is_not_taken_for_a_builtin(here):
    import numpy
    from safetensors import safe_open
    from safetensors.numpy import save_file

    save_file({"w": numpy.ones(1)}, "w.safetensors")
    assert keys(trace("safe_open('w.safetensors', 'numpy')", safe_open=safe_open)) == {"file:w.safetensors"}


@pytest.mark.parametrize(
    ("body", "edit", "why"),
    [
        ("open('p.txt').close()", "echo new > p.txt", "the content of p.txt changed"),
        ("open('p.txt').close()", "rm p.txt", "p.txt is gone"),
        ("open('p.txt').close()", "touch p.txt; echo new > q.txt", None),
        ("os.path.exists('flag')", "touch flag", "flag now exists"),
        ("os.listdir('data')", "touch data/b", "the names in the folder data changed"),
        ("os.listdir()", "mkdir -p s __pycache__; touch s/stepwell-store.json r.html r_selection.json", None),
        ("glob.glob('*.txt')", "touch notes.md", None),
        ("glob.glob('*.txt')", "touch r.txt", "the files that match *.txt changed"),
        ("import lib", "echo '# A comment.' >> lib.py", None),
        ("import lib", "echo 'x = 1' >> lib.py", "the code in lib.py changed"),
        ("Path('latest').resolve().read_text()", "ln -sf q.txt latest", "the link latest changed"),
        ("open('.env').close()", "printf 'LR=1\\nHF_TOKEN=b\\n' > .env", None),
        ("open('.env').close()", "printf 'LR=2\\nHF_TOKEN=a\\n' > .env", "the content of .env changed"),
        ("open('id.pem').close()", "echo new > id.pem", None),
    ],
)
def test_the_check_names_what_changed(here, body, edit, why):
    os.symlink("p.txt", "latest")
    Path(".env").write_text("LR=1\nHF_TOKEN=a\n")
    Path("id.pem").write_text("key")
    reads = trace(body)
    assert os.system(edit) == 0
    assert changed(reads, {}) == why


@pytest.mark.parametrize(
    ("name", "before", "after", "counts"),
    [
        ("secret.txt", "apple", "pear", True),
        ("answers.key", "A B", "A C", True),
        ("secrets.json", '{"word": "apple"}', '{"word": "pear"}', True),
        ("secret.txt", "q7Zr2mXw", "p3Ls9dKe", False),
        ("hf_token", "hf_" + "aB3" * 12, "hf_" + "cD4" * 12, False),
        ("secrets.json", '{"db": {"password": "one two"}}', '{"db": {"password": "three"}}', False),
        ("secrets.yaml", "wandb: " + "a1" * 20, "wandb: " + "b2" * 20, False),
    ],
)
def test_only_the_secrets_in_a_file_are_left_out_whatever_its_name(here, name, before, after, counts):
    Path(name).write_text(before)
    reads = trace(f"open({name!r}).close()")
    Path(name).write_text(after)
    assert bool(changed(reads, {})) == counts


def test_a_rank_or_a_temperature_counts_unless_it_places_the_job(here, monkeypatch):
    for name in ("RANK", "TEMP", "WORLD_SIZE", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)
    reads = trace("os.getenv('RANK', 8), os.getenv('TEMP', 1)")
    assert changed(reads, {"RANK": "16"}) == "the variable RANK changed"
    assert changed(reads, {"TEMP": "0.7"}) == "the variable TEMP changed"
    assert changed(reads, {"RANK": "1", "WORLD_SIZE": "2", "TEMP": "/scratch"}) is None


def test_a_variable_that_only_a_node_had_counts_once_the_launcher_sets_it(here, monkeypatch):
    reads = trace("os.environ['MODEL']", forwarded={"MODEL": False})
    monkeypatch.setenv("MODEL", "qwen")
    assert changed(reads, {}, remote=True) == "the variable MODEL changed"
    monkeypatch.delenv("MODEL")
    assert changed(reads, {}, remote=True) is None


def test_a_file_that_is_edited_during_the_step_never_matches(here):
    from pyarrow import csv

    edit = by_someone_else("echo 2 >> data/a.csv")
    for read in ("open('data/a.csv').close()", "csv.read_csv('data/a.csv')"):
        assert (
            changed(trace(f"{read}\nedit()", edit=edit, csv=csv, version="1"), {})
            == "data/a.csv changed while the step ran"
        )


def test_a_file_that_the_step_reads_and_rewrites_counts_by_its_final_state(here):
    reads = trace("Path('p.txt').write_text(Path('p.txt').read_text() + '!')")
    assert changed(reads, {}) is None
    Path("p.txt").write_text("old")
    assert changed(reads, {}) == "the content of p.txt changed"


def test_a_step_can_wait_for_a_file(here):
    reads = trace("while not os.path.exists('go'): create()", create=by_someone_else("touch go"), version="1")
    assert (keys(reads), changed(reads, {})) == ({"exists:go"}, None)


def test_no_value_is_stored_and_declared_variables_count(here):
    reads = trace("os.environ['MODEL']")
    assert "llama" not in str(reads)
    assert changed(reads, {"MODEL": "llama"}) is None
    assert changed(reads, {"XLA_FLAGS": "x"}) == "the variable XLA_FLAGS changed"  # A library may read it.
    os.environ["MODEL"] = "qwen"
    assert changed(reads, {}) == "the variable MODEL changed"
    assert changed(reads, {}, remote=True) is None
    reads = trace("pass", env={"MODEL": "qwen"})
    assert changed(reads, {"MODEL": "qwen", "OMP_NUM_THREADS": "1", "HF_TOKEN": "x"}) is None
    assert changed(reads, {"MODEL": "llama"}, remote=True) == "the variable MODEL changed"


def test_reads_mean_the_same_in_a_moved_project(here, tmp_path, monkeypatch):
    (outside := tmp_path / "outside.txt").write_text("x")
    reads = trace(f"open({str(here / 'p.txt')!r}).close(); open({str(outside)!r}).close()")
    monkeypatch.chdir(shutil.move(here, tmp_path / "moved"))
    assert changed(reads, {}) is None
    outside.unlink()
    assert (changed(reads, {}), changed(reads, {}, remote=True)) == (f"{outside} is gone", None)


def test_a_step_on_a_cluster_misses_no_secret_and_no_hidden_name_in_a_listing(here):
    reads = trace("os.path.exists('.env'), os.path.exists('id.pem'), os.listdir()")
    Path(".env").write_text("# Mine\n\nHF_TOKEN=x\n")
    assert os.system("touch .gitignore id.pem") == 0
    assert (changed(reads, {}), changed(reads, {}, remote=True)) == (".env now exists", None)
    Path(".env").write_text("LR=0.5\n")
    assert changed(reads, {}, remote=True) == ".env now exists"


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("os.path.exists('big/a.bin')", "big/a.bin"),
        ("glob.glob('**/*.bin', recursive=True)", "**/*.bin"),
        ("list(Path('big').glob('*'))", "big/*"),
        ("os.listdir()", "."),
        ("glob.glob('**/*.txt', recursive=True), open('p.txt').close()", None),
    ],
)
def test_what_an_upload_left_out_is_missed(here, code, name):
    reads, sent = trace(f"import glob; {code}"), {str(path) for path in [here, *here.rglob("*")]}
    assert os.system("mkdir big; touch big/a.bin") == 0
    assert missed(reads, sent) == name
    assert bool(changed(reads, {}, remote=True)) == bool(name)
    assert (
        missed(reads, sent, untracked=["big"]) is missed(reads, {*sent, *map(str, here.rglob("*"))}) is None
    )


def test_a_source_counts_only_by_its_suffix(here):
    def pinned(name):
        return [Source(name).pinned_to(Source(name).pin())]

    reads = trace("open('p.txt').close()", sources=pinned("p.txt"))
    assert [key.partition(":")[0] for key in keys(reads)] == ["suffix"]
    assert changed(reads, {}, sources=pinned(shutil.copy("p.txt", "r.v2.txt"))) is None
    assert changed(reads, {}, sources=pinned(shutil.copy("p.txt", "p.csv"))) == "the suffix of p.csv changed"


def test_untracked_paths_and_variables_do_not_count(here, monkeypatch):
    monkeypatch.setenv("STEPWELL_UNTRACKED", "[STOP, MOD*, data]")
    body = "os.path.exists('STOP'), os.getenv('MODEL'), open('data/a.csv').close(), open('p.txt').close()"
    assert keys(trace(body, untracked=load_settings().untracked)) == {"file:p.txt"}


def test_code_is_not_a_read_of_a_step_with_a_version(here):
    assert keys(trace("import lib; lib.f()", version="1")) == set()


def test_a_folder_of_many_files_is_one_read(here):
    for number in range(300):
        Path(f"data/{number}").write_text("x")
    reads = trace("for n in range(300): open(f'data/{n}').close()")
    assert (keys(reads), changed(reads, {})) == ({"tree:data"}, None)
    Path("data/7").write_text("y")
    assert changed(reads, {}) == "the files in data changed"
