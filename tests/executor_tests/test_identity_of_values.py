"""The rows of the identity table that concern arguments, upstream steps and sources, in both directions."""

import dataclasses
import enum
import functools
import math
import os
import random
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from executor import Resources, Source, UsageError, command, setting, step
from executor.declare import source_files
from executor.identity.graph import Graph
from posttrain import Reading

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)

scalars = (
    st.none() | st.booleans() | st.integers(-3, 3) | st.sampled_from([0.0, 1.0, 0.5, "", "1", "a", b"1"])
)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.frozensets(st.sampled_from("abc"))
        | st.dictionaries(st.sampled_from(["a", "1", 1, "tuple", "step"]), inner, max_size=3)
    ),
    max_leaves=6,
)


class Color(enum.Enum):
    RED = 1
    BLUE = 2


@dataclass(frozen=True)
class Config:
    lr: float = 1e-5
    betas: tuple[float, ...] = (0.9, 1.0)
    threads: int = setting(1, identity=False)
    dropout: float = setting(0.1, omit_at=0.0)


@step
def anything(ctx, value=7):
    return None


@step
def typed(ctx, rate: float = 1.0, rates: dict[str, list[float]] | None = None, config: Config | None = None):
    return None


@functools.cache
def code_hasher():
    """One for all graphs, since no code changes here, and each would analyse every loaded module again."""
    return Graph().code


def hashes_of(declared):
    graph = Graph()
    graph.code = code_hasher()
    return graph.add(declared)


def hash_of(declared):
    return hashes_of([declared])[0]


def same(a, b):
    """Equality that tells 1 from 1.0 and True."""
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return list(a) == list(b) and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a == b


@seeded
@given(st.lists(values, min_size=2, max_size=8))
def test_arguments_hash_alike_exactly_when_they_are_the_same(group):
    hashes = hashes_of(anything(value) for value in group)
    for a, hash_a in zip(group, hashes, strict=True):
        for b, hash_b in zip(group, hashes, strict=True):
            assert (hash_a == hash_b) == same(a, b)


@seeded
@given(
    st.dictionaries(st.text(max_size=3) | st.integers(), values, max_size=5),
    st.randoms(use_true_random=False),
)
def test_dict_order_is_seen_and_hashed_except_in_built_in_configs(mapping, rng):
    shuffled = dict(rng.sample(list(mapping.items()), len(mapping)))
    assert list(anything(shuffled).arguments["value"]) == list(shuffled)
    assert (hash_of(anything(mapping)) == hash_of(anything(shuffled))) == (list(mapping) == list(shuffled))
    first, second = (command(["true"], config={"nested": each}) for each in (mapping, shuffled))
    assert hash_of(first) == hash_of(second)
    pairs = [("prompt", "q"), ("chosen", "a")]
    assert len({hash_of(anything(Reading(columns=dict(each)))) for each in (pairs, pairs[::-1])}) == 1


@seeded
@given(st.integers(-1000, 1000))
def test_annotations_normalise_numbers_at_any_depth(n):
    def call(number, sequence):
        return typed(number, {"a": sequence([number])}, Config(lr=number, betas=sequence([number])))

    assert hash_of(call(n, list)) == hash_of(call(float(n), tuple)) != hash_of(call(n + 0.5, list))
    assert type(call(n, list).arguments["config"].lr) is float


@seeded
@given(st.text("abc/ ", min_size=1).filter(str.strip), st.integers(1, 64), st.integers(0, 5))
def test_ways_of_running_are_not_hashed(name, cpus, retries):
    resources = Resources(cpus=cpus, accelerator="v5p-8", regions=["us-east5"])
    plain = typed(config=Config())
    other = typed(config=Config(threads=cpus)).options(name=name, resources=resources, retries=retries)
    assert hash_of(anything(other.options(timeout=5, env={"A": name}))) == hash_of(anything(plain))


@seeded
@given(values, values)
def test_a_change_upstream_reaches_every_step_below(a, b):
    def chain(value):
        return anything({"deep": [anything(anything(value))]})

    assert (hash_of(chain(a)) == hash_of(chain(b))) == same(a, b)


def test_defaults_are_hashed_as_if_given():
    assert hash_of(anything()) == hash_of(anything(value=7)) == hash_of(anything(7)) != hash_of(anything(8))


def test_arguments_are_copied_at_the_call():
    growing = [1]
    declared = anything(growing)
    growing.append(2)
    assert hash_of(declared) == hash_of(anything([1]))


def test_a_dataclass_is_known_by_its_name_and_a_later_field_can_be_left_out():
    fields = [("lr", float, 1e-5), ("betas", tuple, (0.9, 1.0))]
    before, renamed = (dataclasses.make_dataclass(name, fields) for name in ("Config", "Other"))
    assert hash_of(anything(Config(dropout=0))) == hash_of(anything(before()))
    assert len({hash_of(anything(value)) for value in (Config(), before(), renamed())}) == 3


def test_callables_differ_by_code_and_by_what_they_carry():
    def times(factor):
        return lambda x: factor * x

    distinct = [
        *(times(2), times(3), math.sin, math.cos, Color, Color.RED, Color.BLUE, "a".join, "b".join),
        *(functools.partial(round, ndigits=1), functools.partial(round, ndigits=2)),
        *(lambda x: x + 1, lambda x: x + 2, lambda x: lambda: x, lambda x: lambda: -x),
        *(lambda x, k=k: x + k for k in (1, 2)),
    ]
    assert len(set(Graph().add(map(anything, distinct)))) == len(distinct)
    assert hash_of(anything(times(2))) == hash_of(anything(distinct[0]))


@pytest.mark.parametrize("value", [object(), Path("data.txt"), iter([]), random.Random(0).random])
def test_what_cannot_be_hashed_is_refused_by_name(value):
    with pytest.raises(UsageError, match=r"argument value\['inner'\]\[0\]"):
        hash_of(anything({"inner": [value]}))


def test_a_value_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(UsageError, match="contains itself"):
        anything(loop)


def test_a_chain_of_ten_thousand_steps_needs_no_recursion():
    last = functools.reduce(lambda before, _: anything(before), range(10_000), None)
    graph = Graph()
    assert len(graph.upstream(graph.add([last]))) == 10_000


@pytest.mark.parametrize("seed", range(10))
def test_a_source_is_its_content_and_relative_paths_and_nothing_else(tmp_path, seed):
    rng = random.Random(seed)
    names = rng.sample(["a.txt", "b.txt", "c[1].txt", "sub/d.txt", "sub/deep/e.txt"], 3)
    here, there = tmp_path / "here", tmp_path / "some/where else"
    for name in names:
        (here / name).parent.mkdir(parents=True, exist_ok=True)
        (here / name).write_bytes(rng.randbytes(20))
    shutil.copytree(here, there)
    chosen = rng.choice(names)

    def hashes(root, file=chosen):
        return [hash_of(anything(Source(root / part))) for part in ("", "**/*.txt", file)]

    os.utime(there / chosen, (1, 1))
    assert hashes(there) == hashes(here)
    (there / chosen).rename(there / "renamed.txt")
    assert [a == b for a, b in zip(hashes(there, "renamed.txt"), hashes(here), strict=True)] == [
        False,
        False,
        True,
    ]
    (there / "renamed.txt").rename(there / chosen)
    (there / chosen).write_bytes(rng.randbytes(20))
    os.utime(there / chosen, (1, 1))
    assert not set(hashes(there)) & set(hashes(here))


def test_a_big_source_is_read_once_and_again_when_it_changes(tmp_path, monkeypatch):
    reads, read = [], source_files._read_digest
    monkeypatch.setattr(source_files, "_read_digest", lambda url: reads.append(url) or read(url))
    big = tmp_path / "big"

    def pin_in_a_new_process(byte=None):
        if byte:
            big.write_bytes(byte * 2**21)
            os.utime(big, (1, 1))
            time.sleep(0.1)
        source_files._cached_digest.cache_clear()
        return Source(big).pin()

    assert pin_in_a_new_process(b"a") == pin_in_a_new_process()
    assert len(reads) == 1
    assert pin_in_a_new_process() != pin_in_a_new_process(b"b")


def test_a_subclass_is_known_by_its_pin_alone():
    class Tagged(Source):
        def pin(self):
            return self.location.partition("@")[2]

    hashes = [hash_of(anything(Tagged(name))) for name in ("a@1", "b@1", "a@2")]
    assert hashes[0] == hashes[1] != hashes[2]

    class Revised(Source):
        def __init__(self, name, revision):
            super().__init__(name)
            self.revision = revision

        def pin(self):
            return self.revision

    assert len(set(Graph().add(anything(Revised("model", revision)) for revision in "12"))) == 2
