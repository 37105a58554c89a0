"""Ways in which experiment code comes by a value. The patterns are model-written.

In each, `VALUE` stands for a number that edits change, and `_N` for a suffix that keeps patterns apart.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Pattern:
    expression: str  # What the step returns.
    top: str = ""  # The top level of the script, or of a module that it imports.
    files: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    is_shared: bool = False  # It changes the process, so an edit may rerun other patterns' steps too.


TEXT, ENV = {"p_N.txt": "VALUE"}, {"MODEL_N": "VALUE"}
LIB = {"lib_N.py": "def f(): return VALUE\n"}
REGISTRY = "TABLE = {}\ndef register(f):\n    TABLE[f.__name__] = f\n    return f\n"

PATTERNS = {
    # Code and values.
    "constant": Pattern("LR_N", "LR_N = VALUE"),
    "helper": Pattern("lib_N.f()", "import lib_N", LIB),
    "closure": Pattern("f_N()", "def make_N(k): return lambda: k\nf_N = make_N(VALUE)"),
    "partial": Pattern("f_N(2)", "f_N = functools.partial(pow, int(open('p_N.txt').read()))", TEXT),
    "json config": Pattern("C_N['lr']", "C_N = json.load(open('c_N.json'))", {"c_N.json": '{"lr": VALUE}'}),
    "argparse": Pattern(
        "A_N.lr",
        "p_N = argparse.ArgumentParser()\np_N.add_argument('--lr', default=VALUE)\nA_N = p_N.parse_args([])",
    ),
    "class attribute": Pattern("C_N().lr", "class C_N:\n    lr = os.environ['MODEL_N']", env=ENV),
    "default": Pattern("f_N()", "def f_N(text=open('p_N.txt').read()): return text", TEXT),
    "enum": Pattern("E_N.A.value", "class E_N(enum.Enum):\n    A = os.getenv('MODEL_N')", env=ENV),
    "docstring": Pattern("f_N.__doc__", "def f_N():\n    'Answer in VALUE words.'"),
    "set-up function": Pattern("S_N", "def init_N():\n    global S_N\n    S_N = VALUE\ninit_N()"),
    "decorator": Pattern(
        "T_N['f_N']()", "T_N = {}\ndef add_N(f): T_N[f.__name__] = f\n@add_N\ndef f_N(): return VALUE"
    ),
    "patched setting": Pattern("conf_N.LR", "import conf_N\nconf_N.LR = VALUE", {"conf_N.py": "LR = 0\n"}),
    "registry": Pattern(
        "reg_N.TABLE['f']()",
        "import reg_N, plug_N",
        {"reg_N.py": REGISTRY, "plug_N.py": "import reg_N\n@reg_N.register\ndef f(): return VALUE\n"},
    ),
    "subclass": Pattern(
        "[c.weight for c in B_N.__subclasses__()]", "class B_N: ...\nclass C_N(B_N): weight = VALUE"
    ),
    "executed config": Pattern(
        "C_N['LR']", "C_N = {'LR': runpy.run_path('c_N.py')['LR']}", {"c_N.py": "LR = VALUE\n"}
    ),
    # State that one step must not leave for the next.
    "mutated cache": Pattern(
        "load_N().append(0) or load_N()",
        "@functools.cache\ndef load_N(): return [open('p_N.txt').read()]",
        TEXT,
    ),
    "mutated global": Pattern("L_N.append(VALUE) or L_N", "L_N = []"),
    # The top level's effects.
    "set variable": Pattern("os.environ['SET_N']", "os.environ['SET_N'] = 'VALUE'", is_shared=True),
    "dialect": Pattern(
        "csv.get_dialect('d_N').lineterminator",
        "csv.register_dialect('d_N', lineterminator='VALUE')",
        is_shared=True,
    ),
    # Undeclared reads.
    "file": Pattern("Path('p_N.txt').read_text()", files=TEXT),
    "secret word": Pattern("open('d_N/secret.txt').read()", files={"d_N/secret.txt": "VALUE"}),
    "line": Pattern("linecache.getline('p_N.txt', 1)", files=TEXT),
    "size": Pattern("os.path.getsize('p_N.txt'), open('p_N.txt').read()", files=TEXT),
    "listing": Pattern("os.listdir('d_N')", files={"d_N/VALUE": ""}),
    "glob": Pattern("glob.glob('d_N/*.csv')", files={"d_N/VALUE.csv": ""}),
    "thread": Pattern("ThreadPoolExecutor().submit(Path('p_N.txt').read_text).result()", files=TEXT),
    "variable": Pattern("os.getenv('MODEL_N')", env=ENV),
    "expanded variable": Pattern("os.path.expandvars('$MODEL_N')", env=ENV),
    "code by name": Pattern("pydoc.locate('lib_N.f')()", "import pydoc", LIB),
    "code by path": Pattern("runpy.run_path('lib_N.py')['f']()", files=LIB),
    "program": Pattern("subprocess.check_output(['cat', 'p_N.txt'], text=True)", files=TEXT),
    "shell variable": Pattern("subprocess.getoutput('echo ${MODEL_N:-0}')", env=ENV),
    "shell script": Pattern("subprocess.getoutput('sh s_N.sh')", files=TEXT | {"s_N.sh": "cat p_N.txt\n"}),
    "python program": Pattern(
        "subprocess.check_output([sys.executable, 't_N.py'], text=True)",
        files=TEXT | {"t_N.py": "print(open('p_N' + '.txt').read())\n"},
    ),
}
