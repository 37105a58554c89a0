"""What a plan says of each step after an edit."""

import sys

import pytest

from executor.driver.display.graph import GraphStep, draw_steps
from executor.store.files import Disk

PIPELINE = """
LIMIT = 3
SHARDS = len("ab")

class Mode(enum.Enum):
    FAST = 1
    SLOW = 2

@dataclass(frozen=True)
class Lora:
    rank: int = 8

    def scale(self):
        return 1 / self.rank

@dataclass(frozen=True)
class Config:
    lr: float = 1e-5
    sizes: tuple[int, ...] = (1, 2)
    adapter: Lora | None = Lora()
    mode: Mode = Mode.FAST

def clean(text):
    return text[:LIMIT]

def hinge(x):
    return x

def square(x):
    return x * x

@step
def prepare(ctx, text):
    return clean(text), SHARDS

@step(version="1")
def train(ctx, data, config, loss, extra):
    pass

@step
def score(ctx, run):
    pass

steps = score(train(prepare(Source("corpus.txt")), Config(), hinge, {"a": 1, "f": math.sin}))
"""

GRID = """
def helper():
    return 1

@step
def train(ctx, lr, seed, beta):
    return helper()

@step
def score(ctx, run):
    pass

steps = [score(train(lr, seed, 0.1)) for lr in (1, 2, 3) for seed in range(4)]
"""


@pytest.fixture
def pipeline(desk):
    (desk.folder / "corpus.txt").write_text("a b")
    assert desk.write(PIPELINE).launch() == ["prepare", "train", "score"]
    return desk


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("Config(), ", "Config(lr=2e-5), ", "config.lr: 1e-05 → 2e-05"),
        ("Config(), ", "Config(adapter=Lora(16)), ", "config.adapter.rank: 8 → 16"),
        ("Config(), ", "Config(adapter=None), ", "config.adapter: Lora(rank=8) → None"),
        ("(1, 2)", "(1, 3)", "config.sizes[1]: 2 → 3"),
        ("(1, 2)", "(1, 2, 4)", "config.sizes: (1, 2) → (1, 2, 4)"),
        ("(1, 2)", "tuple(range(99))", "config.sizes: 2 → 99 items"),
        ("Config(), ", "Config(mode=Mode.SLOW), ", "config.mode: Mode.FAST → Mode.SLOW"),
        ("= 1e-5\n", "= 1e-5\n    dropout: float = 0.1\n", "config.dropout: added, as 0.1"),
        ("    lr: float = 1e-5\n", "", "config.lr: removed, was 1e-05"),
        ('"a": 1', '"a": True', 'extra["a"]: 1 → True'),
        ("math.sin", "math.cos", 'extra["f"]: sin → cos'),
        (", hinge, ", ", square, ", "loss: hinge → square"),
        ("hinge", "ramp", "renamed or replaced: hinge → ramp"),
        ("return x\n", "return -x\n", "hinge was edited"),
        ("1 / self", "2 / self", "scale was edited"),
        ('version="1"', 'version="2"', "version of train: '1' → '2'"),
        ("train", "fit", "renamed or replaced: train → fit"),
    ],
)
def test_a_step_names_what_differs_and_its_dependents_name_that_step(pipeline, old, new, why):
    name = "fit" if new == "fit" else "train"
    assert pipeline.edit(old, new).whys() == [None, why, f"upstream {name}: {why}"]


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("text[:LIMIT]", "text[LIMIT:]", "clean was edited"),
        ("LIMIT = 3", "LIMIT = 4", "LIMIT was edited"),
        ('len("ab")', 'len("abc")', "SHARDS was edited"),
        ("clean", "tidy", "renamed or replaced: clean → tidy; prepare was edited"),
        ("clean(text), SHARDS", "clean(text)", "prepare was edited; SHARDS is no longer used"),
    ],
)
def test_the_root_of_a_rerun_is_named_however_far_upstream(pipeline, old, new, why):
    assert pipeline.edit(old, new).whys() == [why, *[f"upstream prepare: {why}"] * 2]


def test_a_rename_is_seen_though_a_library_has_a_step_of_the_old_name(desk):
    desk.write("""
        import posttrain
        @step
        def export(ctx, model):
            pass
        steps = export("a")
    """).launch()
    assert desk.edit("export", "publish").whys() == ["renamed or replaced: export → publish"]


def test_a_librarys_step_that_gives_way_to_ones_own_was_not_renamed(desk):
    desk.write("""
        import posttrain
        steps = posttrain.cache_stats(data="a")
    """).launch()
    own = "@step\ndef count(ctx, data): pass\nsteps = count"
    assert desk.edit("steps = posttrain.cache_stats", own).whys() == ["new"]


def test_a_source_is_named_by_its_location(pipeline):
    (pipeline.folder / "corpus.txt").write_text("b c")
    assert pipeline.whys()[0] == "the content of corpus.txt changed"
    (pipeline.folder / "other.txt").write_text("c d")
    assert pipeline.edit("corpus", "other").whys()[0] == "text: corpus.txt → other.txt"


def test_a_cause_upstream_is_named_after_that_step_has_run(pipeline):
    pipeline.edit("LIMIT = 3", "LIMIT = 4").launch(only=["prepare"])
    assert pipeline.whys() == [None, *["upstream prepare: LIMIT was edited"] * 2]


def test_each_member_is_held_against_itself_and_a_further_one_is_new(desk):
    desk.write(GRID).launch()
    edited = ["helper was edited", "upstream train: helper was edited"]
    assert desk.edit("return 1", "return 2", "(1, 2, 3)", "(3, 2, 1, 4)").whys() == edited * 12 + ["new"] * 8
    assert (
        desk.write(GRID).edit("0.1", "0.2").whys()
        == ["beta: 0.1 → 0.2", "upstream train: beta: 0.1 → 0.2"] * 12
    )


def test_a_step_that_only_another_member_ever_ran_is_new(desk):
    desk.write(GRID).edit("range(4)", "[0]", "steps = [score(", "runs = [(")
    desk.text += "steps = [*runs, score(runs[0])]"
    desk.launch()
    desk.edit("*runs, score(runs[0])", "*runs, *map(score, runs)")
    assert desk.whys()[3:] == [None, "new", "new"]
    assert desk.edit("0.1", "0.2").whys()[3:] == ["upstream train: beta: 0.1 → 0.2", "new", "new"]
    desk.edit("0.2", "0.1", "return 1", "return 2").launch(keep=True, only=[])
    assert desk.whys()[3:] == [None, "new", "new"]


def test_the_version_with_fewest_changes_is_nearer_than_the_latest(pipeline):
    pipeline.edit("LIMIT = 3", "LIMIT = 4").launch()
    assert pipeline.edit("LIMIT = 4", "LIMIT = 3", "[:LIMIT]", "[LIMIT:]").whys()[0] == "clean was edited"


def test_another_function_with_the_same_arguments_is_no_earlier_version(desk):
    desk.write("@step\ndef a(ctx): pass\n@step\ndef b(ctx): pass\nsteps = a()").launch()
    assert desk.edit("steps = a()", "steps = b()").whys() == ["new"]


def test_steps_that_differ_only_in_a_lambda_are_not_mixed_up(desk):
    desk.write("""
        K = 1
        @step
        def apply(ctx, f):
            return K
        steps = [
            apply(lambda x: x + 1),
            apply(lambda x: x + 2),
        ]
    """).launch()
    assert desk.edit("K = 1", "K = 2").whys() == ["K was edited"] * 2
    assert desk.edit("x + 1", "x + 3", "x + 2", "x + 4").whys() == ["f: another <lambda>; K was edited"] * 2


def test_choosing_a_function_of_the_same_name_is_no_edit(desk, monkeypatch):
    monkeypatch.syspath_prepend(desk.folder)
    for model in ("small_model", "large_model"):
        text = (
            f"from executor import step\ndef cost(): return {model!r}\n@step\ndef fit(ctx): return {model!r}"
        )
        (desk.folder / f"{model}.py").write_text(text)
    desk.write("""
        import small_model, large_model
        @step
        def apply(ctx, f):
            pass
        steps = [small_model.fit(), apply(small_model.cost)]
    """).launch()
    assert desk.edit("small_model.", "large_model.").whys() == ["new", "f: another cost"]
    for model in ("small_model", "large_model"):
        del sys.modules[model]


def test_a_command_names_its_word_or_its_program(desk):
    for name in "ab":
        (desk.folder / f"{name}.py").write_text(f"print({name!r})")
    desk.write('steps = command(["python", "a.py", "--lr", 1e-5])').launch()
    assert desk.edit("1e-5", "2e-5").whys() == ["argv[3]: '1e-05' → '2e-05'"]
    assert desk.edit("2e-5", "1e-5", "a.py", "b.py").whys() == ["new"]
    (desk.folder / "a.py").write_text("print(1)")
    assert desk.edit("b.py", "a.py").whys() == ["the files of the program a were edited"]


SECRETS = """
@step
def fetch(ctx, url, hf_token, options, words, n):
    return 1

steps = fetch("s3://me:hunter22@host", "hunter23", {"api_key": "hunter24"}, ["--password", "hunter25"], 1)
"""


def test_a_secret_is_not_taken_for_a_change(desk):
    desk.write(SECRETS).launch()
    assert desk.edit("], 1)", "], 2)").whys() == ["n: 1 → 2"]
    assert desk.edit("], 2)", "], 1)", "return 1", "return 2").launch(keep=True) == []


@pytest.mark.parametrize("secret", ["hunter22", "hunter23", "hunter24", "hunter25"])
def test_a_secret_that_did_change_is_not_shown_and_is_not_kept_over(desk, secret):
    desk.write(SECRETS).launch()
    assert desk.edit(secret, "hunter99").whys() == ["a value that is kept secret differs"]
    assert desk.edit("return 1", "return 2").launch(keep=True) == ["fetch"]


@pytest.mark.parametrize("value", ["e", "1", "step"])
def test_a_record_that_masking_has_mangled_does_not_stop_a_launch(desk, monkeypatch, value):
    monkeypatch.setenv("PIN", value)
    desk.write(GRID).edit("0.1))", '0.1)).options(secrets=["PIN"])', "range(4)", "[0]").launch()
    assert len(desk.edit("0.1", "0.2").launch()) == 6


@pytest.fixture
def reads(monkeypatch):
    keys, read = [], Disk.read
    monkeypatch.setattr(Disk, "read", lambda files, key: keys.append(key) or read(files, key))
    return keys


def test_nothing_is_looked_up_in_an_empty_store_or_for_cached_steps(desk, reads):
    assert set(desk.write(GRID).whys()) == {"new"}
    assert set(reads) == {"stepwell-store.json"}
    desk.launch()
    reads.clear()
    assert set(desk.whys()) == {None}
    assert not [key for key in reads if key.startswith("launches") or key.endswith(".claim")]


def test_one_step_among_many_namesakes_is_found_in_a_bounded_number_of_reads(desk, reads, monkeypatch):
    monkeypatch.setattr("executor.explain.candidates._SPARE_READS", 10)
    desk.write(GRID).edit("range(4)", "range(40)").launch()
    reads.clear()
    desk.edit("return 1", "return 2", "(1, 2, 3)", "[3]", "range(40)", "[39]")
    assert desk.whys() == ["helper was edited", "upstream train: helper was edited"]
    assert sum(key.endswith(".claim") for key in reads) < 30


def test_every_link_of_a_long_chain_names_the_first(desk):
    desk.write("""
        @step
        def link(ctx, before):
            pass
        steps = 0
        for _ in range(400):
            steps = link(steps)
    """).launch()
    assert desk.edit("steps = 0", "steps = 1").whys() == [
        "before: 0 → 1",
        *["upstream link: before: 0 → 1"] * 399,
    ]


def test_a_drawing_folds_members_and_keeps_names_as_text():
    steps = [GraphStep("d", 'a"]; click x', "prepare", [], "cached", None)]
    for n in "12":
        steps.append(GraphStep(f"t{n}", f"m{n}/train", "train", ["d"], "planned", "new"))
        steps.append(GraphStep(f"s{n}", f"m{n}/score", "score", [f"t{n}", "d"], "planned", "new"))
    assert draw_steps(steps, "text").splitlines() == [
        'a"]; click x                             cached',
        "└─ train ×2                              2 to run  new",
        '   └─ score ×2 (also from a"]; click x)  2 to run  new',
    ]
    assert draw_steps(steps, "mermaid").splitlines()[1:4] == [
        '  n0["a#34;#93;#59; click x<br>cached"]',
        '  n1["train ×2<br>2 to run<br>new"]',
        "  n0 --> n1",
    ]


def test_a_step_is_compared_with_its_own_run_and_not_with_one_that_only_shares_its_name(project):
    project.script("""
        @step
        def train(ctx, rank, alpha, val): pass

        @step
        def export(ctx, run): pass

        def pipeline(rank, val, name=None):
            trained = train(rank, 2 * rank, val).options(name=name and f"{name}/train")
            return export(trained).options(name=name and f"{name}/export")

        if "BEFORE" in os.environ:
            main([pipeline(0, "a"), pipeline(8, "a", "lora"), train(4, 8, "a")])
        main([pipeline(8, "b"), pipeline(4, "c")])
    """)
    project.run(BEFORE="1")
    assert [step["why"] for step in project.run("--dry-run").json["steps"]] == [
        *("val: 'a' → 'b'", "upstream train: val: 'a' → 'b'"),
        *("val: 'a' → 'c'", "new"),
    ]
