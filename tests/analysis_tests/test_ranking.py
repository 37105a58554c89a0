import math
import struct

import pytest

from analysis import AnalysisError, Rule, rank

RULE = Rule.of(maximize="acc", then_minimize="loss")


def order(runs, rule=RULE):
    return [group.key for group in rank(runs, rule)]


def float32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def test_groups_are_ranked_by_their_mean_and_not_their_best_run():
    best, second = rank([("a", {"acc": 0.9}), ("a", {"acc": 0.5}), ("b", {"acc": 0.8, "note": "x"})], RULE)
    assert (best.key, best.runs, best.metrics) == ("b", 1, {"acc": 0.8})
    assert (second.key, second.runs, second.metrics) == ("a", 2, {"acc": 0.7})


@pytest.mark.parametrize("tie_break, winner", [("then_minimize", "b"), ("then_maximize", "a")])
def test_means_equal_to_rounding_go_to_the_tie_break(tie_break, winner):
    runs = [("a", {"acc": float32(n / 30), "loss": 0.5}) for n in (24, 26)]
    runs += [("b", {"acc": float32(25 / 30), "loss": 0.4})]
    assert len({group.metrics["acc"] for group in rank(runs, RULE)}) == 2
    assert order(runs, Rule.of(maximize="acc", **{tie_break: "loss"}))[0] == winner


def test_one_pair_in_ten_thousand_is_not_rounding():
    assert order([("a", {"acc": 0.9990, "loss": 0.1}), ("b", {"acc": 0.9991, "loss": 9})]) == ["b", "a"]


@pytest.mark.parametrize("direction", ["maximize", "minimize"])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_non_finite_and_missing_values_rank_last(direction, bad):
    runs = [("none", {}), ("bad", {"x": bad}), ("bad", {"x": -bad}), ("bad", {"x": 1}), ("good", {"x": 5})]
    assert order(runs, Rule.of(**{direction: "x"})) == ["good", "bad", "none"]


def test_a_non_finite_tie_break_loses_the_tie():
    assert order([("a", {"acc": 1, "loss": math.nan}), ("b", {"acc": 1, "loss": 7})]) == ["b", "a"]


def test_groups_that_the_rule_cannot_part_keep_their_order():
    assert order([("a", {"acc": 0.5}), ("b", {"acc": 0.5 + 1e-12}), ("c", {"acc": 0.5})]) == ["a", "b", "c"]


@pytest.mark.parametrize("arguments", [{}, {"maximize": "a", "minimize": "b"}, {"then_minimize": "a"}])
def test_a_rule_has_exactly_one_goal(arguments):
    with pytest.raises(AnalysisError, match="maximize or minimize"):
        Rule.of(**arguments)


def test_a_mistyped_metric_suggests_the_nearest():
    with pytest.raises(AnalysisError, match="Did you mean 'eval/val/loss'"):
        Rule.of(minimize="eval/val/los").check(["train/loss", "eval/val/loss"])
