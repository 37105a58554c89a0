"""Reading and expanding, in this process. Nothing runs here."""

import sys
from pathlib import Path

import pytest

from executor import UsageError
from stepwell.sweep.driver import SweepDriver
from stepwell.sweep.names import slug
from stepwell.sweep.readers.experiment import project_imports
from stepwell.sweep.readers.matrix_file import read_matrix
from stepwell_common.yaml_file import read_yaml


@pytest.fixture
def expand(lab, monkeypatch):
    def expand(text, *only, **overrides):
        if text is not None:
            lab.write(text)
        sys.modules.pop("experiment", None)
        with project_imports():
            return SweepDriver(
                read_matrix(read_yaml(Path("sweep.yaml"), UsageError), overrides), only
            ).members

    monkeypatch.chdir(lab.project.folder)
    yield expand
    sys.modules.pop("experiment", None)


def values(members, *keys):
    return [tuple(member.config[key] for key in keys) for member in members.all]


def names(members):
    return [member.name for member in members.all]


def test_matrix_zip_exclude_and_include_make_the_members(expand):
    members = expand("""
        name: run_{lr}_{seed}_{steps}
        base: {label: "007"}
        matrix: {lr: [1e-6, 2.5e-6]}
        zip: {seed: [0, 2], steps: [5, 7]}
        exclude: [{lr: 0.000001, seed: 2}]
        include: [{lr: 2e-5}]
    """)
    assert names(members) == ["run_1e6_0_5", "run_2p5e6_0_5", "run_2p5e6_2_7", "run_2e5_0_12"]
    assert {member.config["label"] for member in members.all} == {"007"}
    assert [node.name for node in members.graph.nodes.values()][:2] == ["prepare", "run_1e6_0_5/train"]


@pytest.mark.parametrize("zipped", ["[seed, steps]", "[[seed, steps]]"])
def test_zip_can_name_axes_of_the_matrix(expand, zipped):
    members = expand(f"matrix: {{seed: [0, 2], lr: [1, 2], steps: [5, 7]}}\nzip: {zipped}")
    assert values(members, "lr", "seed", "steps") == [(1, 0, 5), (1, 2, 7), (2, 0, 5), (2, 2, 7)]


def test_spellings_of_one_value_are_one_member(expand):
    members = expand("matrix: {lr: [1e-5, 1.0e-05, 0.00001, 1, 1.0]}")
    assert values(members, "lr") == [(1e-5,), (1.0,)]
    assert members.duplicates == {"lr1e5": 2, "lr1": 1}


def test_the_same_work_is_not_counted_as_a_second_seed(expand):
    members = expand("matrix: {unused: [0, 1]}\nselect: {maximize: score, mean_over: unused}")
    assert members.same_as == {"unused1": "unused0"}
    assert [len(group.members) for group in members.groups] == [1]


def test_a_null_drops_the_keys_below_it_and_nesting_repeats_no_cell(expand):
    text = "base: {adapter.alpha: 9}\nmatrix: {adapter: {rank: [1, 2]}}\ninclude: {adapter: null}"
    assert values(expand(text), "adapter") == [
        ({"rank": 1, "alpha": 9},),
        ({"rank": 2, "alpha": 9},),
        (None,),
    ]
    assert values(expand(text, **{"adapter.rank": "5"}), "adapter") == [({"rank": 5, "alpha": 9},), (None,)]


def test_an_excluded_cell_need_not_be_a_valid_config(expand):
    members = expand("matrix: {size: [9, 1], steps: [5, 10]}\nexclude: {size: 9, steps: 5}")
    assert values(members, "size", "steps") == [(9, 10), (1, 5), (1, 10)]
    assert {"size1/prepare", "size9_steps10/prepare"} < {node.name for node in members.graph.nodes.values()}


def test_an_exclude_reads_text_as_text(expand):
    assert values(expand("matrix: {label: [1.1, 1.10]}\nexclude: {label: 1.10}"), "label") == [("1.1",)]


def test_names_never_collide(expand):
    numbers = [1e-5, 1e5, -1e-5, 1e-20, 1e20, 0.15, 1.5, 15, 0]
    assert list(map(slug, numbers)) == ["1e5", "100000", "m1e5", "1e20", "1eplus20", "0p15", "1p5", "15", "0"]
    assert names(expand("name: lr{lr}\nmatrix: {lr: 1, seed: [0, 2]}")) == ["lr1_seed0", "lr1_seed2"]
    assert names(expand("matrix: {label: [d/en/x, d/de/x]}")) == ["label-x_en", "label-x_de"]
    found = names(expand("matrix: {label: [a/x, b/x, X, 'a b', a-b, ../.., '']}"))
    assert len({name.lower() for name in found}) == 7
    assert not any("/" in name or " " in name for name in found)


@pytest.mark.parametrize(
    ("only", "picked"),
    [
        (["lr1e5_seed0"], ["lr1e5_seed0"]),
        (["lr1e5_seed0", "lr=2e-5"], ["lr1e5_seed0", "lr2e5_seed0", "lr2e5_seed2"]),
        (["*seed2"], ["lr1e5_seed2", "lr2e5_seed2"]),
        (["lr=0.00002,seed=0"], ["lr2e5_seed0"]),
        (["lr=1e-5", "seed=0", "seed=2"], ["lr1e5_seed0", "lr1e5_seed2"]),
    ],
)
def test_only_picks_members_by_name_or_value(expand, only, picked):
    assert names(expand("matrix: {lr: [1e-5, 2e-5], seed: [0, 2]}", *only)) == picked


def test_only_refuses_to_pick_nothing(expand):
    with pytest.raises(UsageError, match=r"picks no member\. Did you mean 'seed'"):
        expand("matrix: {seed: [0, 2]}", "sed=0")


def test_a_file_as_people_save_it_reads_like_a_clean_one(expand):
    clean = expand("base: {seed: 3}\nmatrix: {lr: [1, 2], steps: [4]}")
    saved = "x-all: &shared\n  seed: 3\nbase: *shared\n"
    saved += "matrix:\n  <<: {steps: 4}\n  lr:\n  - 1.0\n  - '2'\nexclude:\n"
    Path("sweep.yaml").write_text(f"experiment: .\\experiment.py\n{saved}", "utf-8-sig", newline="\r\n")
    assert expand(None).all == clean.all


def test_keys_are_spelled_as_freely_as_in_a_report_file(expand):
    expand("matrix: {lr: [1, 2]}\nSelect: {maximize: a, then-minimize: b, mean-over: lr}\nhalving: null")
    with project_imports():
        sweep = read_matrix(read_yaml(Path("sweep.yaml"), UsageError), {})
    assert (str(sweep.selection.rule), sweep.selection.mean_over) == ("highest a, then lowest b", ("lr",))
    assert sweep.halving is None


def test_a_range_honours_every_spelling_that_it_accepts(expand):
    text = "search: {method: random, trials: 3, ranges: {lr: {min: 1e-6, max: 1, log: true}}}"
    assert expand(text.replace("log", "Log")).all == expand(text).all


TEN = "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]"


@pytest.mark.parametrize(
    ("text", "line", "says"),
    [
        ("matrx: {}", 2, "Did you mean 'matrix'"),
        ("matrix:\n  seed: 1\n  lrr: [1]", 4, "Did you mean 'lr'"),
        ("base:\n  adapter:\n    alpha: 1\n    rnk: 1", 5, "Did you mean 'rank'"),
        ("matrix:\n  lr: [1]\n  lr: [2]", 4, "already set on line 3"),
        ("matrix: {lr: [1]}\nzip: {lr: [2]}", 3, "already an axis on line 2"),
        ("matrix:\n  lr:\n  - 1\n  - fast", 5, "expected a number"),
        ("matrix: {seed: 1}\ninclude:\n- {seed: 1.5}", 4, "expected a whole number"),
        ("base: {seed: 1}\nmatrix:\n  size: [1, 99]", 4, "steps must be at least size"),
        ("matrix: {lr: [1]}\nzip: [lr, seed]", 3, "no axis 'seed'"),
        ("matrix:\n  lr: []", 3, "lr is empty"),
        ("matrix:\n  lr:", 3, "lr is empty"),
        ("matrix: [lr]", 2, "must be lines of the form"),
        ("zip:\n  lr: [1, 2]\n  seed: [1]", 4, "lr has 2 values and seed has 1"),
        ("matrix: {lr: [1, 2]}\nexclude:\n- {lr: 3}", 4, "matches no member.* takes 1, 2"),
        ("matrix: {lr: [1, 2]}\nexclude: {lr: [1, 2]}", 3, "every member is excluded"),
        ("name: a{sed}", 2, "Did you mean 'seed'"),
        ("name: {lr}", 2, "Put quotes"),
        ("select: {maximize: a, minimize: b}", 2, "not both"),
        ("select: {maximize: a, then_minimize: b, then-minimize: c}", 2, "already set"),
        ("select: {maximise: a}", 2, "Did you mean 'maximize'"),
        ("select:\n  maximize: a\n  mean_over: seeds", 4, "Did you mean 'seed'"),
        ("select:\n  maximize: a\n  winner_only: exprt", 4, "Did you mean 'export'"),
        ("halving: true", 2, "Add `select"),
        ("select: {maximize: a}\nhalving: {keep: 3}", 3, "like 1/3"),
        ("select: {maximize: a}\nhalving: {at: [0.5, 10]}", 3, "either shares"),
        ("search: {method: bayes, trials: 2, ranges: {lr: [1, 2]}}", 2, "Add `select"),
        ("search: {method: random, trials: 2, ranges: {lr: {min: 0, max: 1, log: true}}}", 2, "above 0"),
        ("matrix:\n" + "".join(f"  k{n}: {TEN}\n" for n in range(40)), 2, "limited to 100,000 members"),
    ],
)
def test_a_wrong_file_is_refused_with_its_line_and_the_fix(expand, text, line, says):
    with pytest.raises(UsageError, match=f"^sweep.yaml, line {line}: .*{says}"):
        expand(text)


@pytest.mark.parametrize(
    ("experiment", "says"),
    [
        ("gone.py:build", "does not exist"),
        ("experiment.py:bild", "Did you mean 'build'"),
        ("bad.py", "line 1.*Zero"),
    ],
)
def test_a_missing_or_broken_experiment_is_refused(expand, lab, experiment, says):
    lab.project.write("bad.py", "1 / 0")
    Path("sweep.yaml").write_text(f"# A comment.\nexperiment: {experiment}")
    with pytest.raises(UsageError, match=f"(?s)^sweep.yaml, line 2: .*{says}"):
        expand(None)
    sys.modules.pop("bad", None)


def test_a_wrong_override_is_blamed_on_the_command_line(expand):
    with pytest.raises(UsageError, match=r"^on the command line: seed: expected a whole number"):
        expand("matrix: {seed: [0]}", seed="x")
