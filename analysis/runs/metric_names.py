"""Classifies metrics by name: which tab they go in, how to draw them, and which to rank by.

No metric is listed here, only patterns, and a name that fits none gets a tab after its prefix.
"""

import re
from collections.abc import Collection
from functools import lru_cache

from analysis.ranking import Goal, Rule

CORE, LM_SUMMARY, TRAINING, EVALUATION = "Core", "LM summary", "Training", "Evaluation"
SIZES, OTHER, TIMING, SYSTEM = "Sample sizes", "Other", "Timing", "System"
MAX_PREFIX_TABS = 8


@lru_cache(maxsize=2**14)
def _has(name: str, words: str) -> bool:
    return re.search(rf"(?:^|[^a-z])(?:{words})(?:$|[^a-z])", name.lower()) is not None


def _leaf(name: str) -> str:
    """Get the part that says what is measured: the last, unless that is the split, as in Loss/train."""
    return re.sub(r"/(train|training|val|valid|validation|test|dev)$", "", name.lower()).rpartition("/")[2]


def is_evaluation(name: str) -> bool:
    return _has(name, "eval|evaluation|val|valid|validation|test|dev") and not is_timing_or_system(name)


def is_sample_size(name: str) -> bool:
    return name.endswith(("_stderr", "/pairs"))


def is_loss(name: str) -> bool:
    return _has(_leaf(name), "loss|perplexity|ppl") and not is_sample_size(name)


def is_accuracy(name: str) -> bool:
    return _has(_leaf(name), "acc|accuracy|accuracies") and not is_sample_size(name)


def is_average_of_sets(name: str) -> bool:
    return _has(name, "macro|micro")


def is_system(name: str) -> bool:
    return name.lower().startswith(("system/", "system.", "memory/", "gpu/"))


def is_timing_or_system(name: str) -> bool:
    """Whether a metric measures the machine, and so differs between two runs of the same work."""
    return is_system(name) or _has(name, "time|timers?|timing|throughput|runtime|duration|seconds?|mfu")


def assign_tabs(names: Collection[str]) -> dict[str, list[str]]:
    """Put each metric in exactly one tab. Tabs and metrics are in reading order."""
    suites = {name.removesuffix("/bpb") for name in names if name.endswith("/bpb")}
    suites |= {name.rpartition("/")[0] for name in names if name.startswith("lm_eval/")}
    placed = {name: _tab(name, suites) for name in sorted(names, key=_reading_order)}
    prefixes = sorted({title for title, order in placed.values() if order == 5})
    found: dict[tuple[int, str], list[str]] = {}
    for name, (title, order) in placed.items():
        if order == 5 and title not in prefixes[:MAX_PREFIX_TABS]:
            title, order = OTHER, 6
        if title == CORE and any(_has(other, "dpo") for other in names):
            title = "Core DPO"
        found.setdefault((order, title), []).append(name)
    ordered: dict[str, list[str]] = {}
    for (_, title), members in sorted(found.items()):
        ordered.setdefault(title, []).extend(members)
    return ordered


def _tab(name: str, suites: set[str]) -> tuple[str, int]:
    parts = name.split("/")
    if is_system(name):
        return SYSTEM, 9
    if is_timing_or_system(name):
        return TIMING, 8
    if is_sample_size(name):
        return SIZES, 10
    if name.rpartition("/")[0] in suites and not _has(name, "dpo"):
        kind = "bpb" if _has(parts[-1], "bpb") else "loss"
        if len(parts) > 3 and not is_average_of_sets(name):
            return f"{parts[1]} {kind}", 2
        has_slices = any(suite.startswith("/".join(parts[:2]) + "/") for suite in suites)
        if len(parts) == 3 and len(suites) > 2 and not has_slices and not is_average_of_sets(name):
            return f"LM {kind}", 2
        return LM_SUMMARY, 1
    plain = len(parts) == 1 or parts[0] == "train" or is_evaluation(parts[0])
    if _has(name, "dpo|rewards?|teacher_kl") or (plain and (is_loss(name) or is_accuracy(name))):
        return CORE, 0
    if parts[0] in ("train", "optim"):
        return TRAINING, 3
    if is_evaluation(parts[0]):
        return EVALUATION, 4
    return (parts[0], 5) if len(parts) > 1 and parts[0] else (OTHER, 6)


def _reading_order(name: str) -> tuple[bool, str, bool, bool, str]:
    return not is_evaluation(name), name.rpartition("/")[0], not is_accuracy(name), not is_loss(name), name


def guess_rule(names: Collection[str]) -> Rule | None:
    """Guess what to rank by: a validation reward, KL, accuracy or loss, else any loss. Test is last."""
    usable = sorted(
        (name for name in names if not name.startswith("before/") and not name.endswith(("__MIN", "__MAX"))),
        key=lambda name: (
            _has(name, "test"),
            name.startswith("lm_eval/"),
            "/val/" not in name,
            len(name),
            name,
        ),
    )
    evaluations = [name for name in usable if is_evaluation(name)]
    if on_policy := next((name for name in evaluations if _leaf(name) in ("reward", "teacher_kl")), None):
        return Rule(Goal(on_policy, maximize=_leaf(on_policy) == "reward"))  # Their loss shows no progress.
    loss = next(filter(is_loss, evaluations + usable), None)
    accuracy = next(filter(is_accuracy, evaluations if loss else evaluations + usable), None)
    if accuracy:
        return Rule(Goal(accuracy, maximize=True), Goal(loss, maximize=False) if loss else None)
    return Rule(Goal(loss, maximize=False)) if loss else None
