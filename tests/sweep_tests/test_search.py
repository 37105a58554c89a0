import statistics

from tests.sweep_tests.conftest import members, states

BAYES = """
base: {steps: 2, seed: 1}
select: {maximize: score}
search:
  method: bayes
  trials: 24
  ranges: {lr: {min: 0, max: 100}}
"""


def tried(finished):
    return [member["config"]["lr"] for member in finished.json["members"]]


def test_random_search_is_seeded_and_keeps_to_its_ranges(lab):
    text = """
        matrix: {seed: [0, 2]}
        search:
          method: random
          trials: 30
          ranges:
            lr: {min: 1e-6, max: 1e-2, log: true}
            steps: {min: 2, max: 4}
            label: [a, "007"]
    """
    first = lab.members(text)
    configs = [member["config"] for member in first.values()]
    assert len(configs) == 60
    assert 1e-5 < statistics.median(config["lr"] for config in configs) < 1e-3
    assert {config["steps"] for config in configs} == {2, 3, 4}
    assert {config["label"] for config in configs} == {"a", "007"}
    assert list(lab.members(text, "--trials", "40").values())[:60] == list(first.values())
    assert lab.members(text.replace("trials: 30", "trials: 30\n          seed: 1")).keys().isdisjoint(first)


def test_bayesian_search_closes_in_and_resumes_to_the_same_trials(lab):
    lab.write(BAYES)
    lab.sweep("--trials", "10", "--workers", "1")
    lab.project.executed()
    resumed = lab.sweep()
    assert len(lab.executed("export")) == 14
    assert tried(resumed) == tried(lab.sweep("--store", "other", "--workers", "2"))
    misses = [abs(lr - 5.2) for lr in tried(resumed)]
    assert statistics.median(misses[-8:]) < statistics.median(misses[:8]) / 2

    assert set(states(lab.sweep("--dry-run")).values()) == {"cached"}
    last = list(members(resumed))[-1]
    assert states(lab.sweep("--only", last, "--force", "export")) == {last: "done"}


def test_a_search_with_halving_repeats_itself_and_a_small_space_ends(lab):
    lab.write(BAYES.replace("{min: 0, max: 100}", "[1, 2, 3, 4, 5, 6]").replace("steps: 2", "steps: 8"))
    first = lab.sweep("--halving")
    assert sorted(tried(first)) == [1, 2, 3, 4, 5, 6]
    assert first.json["winner"] == {"lr": 5}
    assert "pruned" in states(first).values()
    lab.project.executed()
    assert tried(lab.sweep("--halving")) == tried(first)
    assert lab.project.executed() == []


def test_a_search_ends_at_its_target(lab):
    lab.write(BAYES + "  target: -1000")
    assert len(tried(lab.sweep())) == 4
