"""Measures the verdict on simulated sweeps: how often equal groups get a winner, and what a real lead needs.

Every run of a sweep is scored on the same fresh validation set. Its margin on a pair is the sum of its
group's skill, its seed's luck, the pair's difficulty, how the pair suits the group, and the run's own jitter.
As in DPO, the pair is right if the margin is positive, and its loss is -log sigmoid(margin).
"""

import argparse
from dataclasses import dataclass, replace

import numpy as np

from analysis.ranking import Rule
from analysis.runs.run import Run
from analysis.study.groups import make_study
from analysis.study.question import Question
from analysis.study.significance import make_verdict

ACCURACY, LOSS = "eval/val/dpo_accuracy", "eval/val/loss"
RULES = {"accuracy": Rule.of(maximize=ACCURACY, then_minimize=LOSS), "loss": Rule.of(minimize=LOSS)}


@dataclass(frozen=True)
class Sweep:
    groups: int = 2
    seeds: int = 3
    examples: int = 100
    lead: float = 0  # The first group's extra skill.
    # Standard deviations of the margin's parts. The difficulty's is 1.
    luck: float = 0.01
    suiting: float = 0.2
    jitter: float = 0.1


def simulate(sweep: Sweep, rng: np.random.Generator, paired: bool) -> list[Run]:
    groups, seeds, size = sweep.groups, sweep.seeds, sweep.examples
    margins = (
        rng.normal(0.7, 1, size)
        + rng.normal(0, sweep.luck, (groups, seeds, 1))
        + rng.normal(0, sweep.suiting, (groups, 1, size))
        + rng.normal(0, sweep.jitter, (groups, seeds, size))
    )
    margins[0] += sweep.lead

    def run(group: int, seed: int) -> Run:
        right, loss = margins[group, seed] > 0, np.logaddexp(0, -margins[group, seed])
        summary = {ACCURACY: right.mean(), LOSS: loss.mean(), f"{LOSS}_stderr": loss.std(ddof=1) / size**0.5}
        summary |= {"eval/val/pairs": size, "fingerprints/val": "same"}
        made = Run(f"{group}-{seed}", "run", config={"setting": group, "seed": seed}, summary=summary)
        if not paired:
            return made
        columns = enumerate(zip(right.tolist(), loss.tolist(), strict=True))
        return replace(made, examples=[{"id": id, ACCURACY: a, LOSS: b} for id, (a, b) in columns].copy)

    return [run(group, seed) for group in range(groups) for seed in range(seeds)]


def share_decided(sweep: Sweep, rule: Rule, trials: int, paired: bool = True) -> float:
    """Count the sweeps with a winner. If there is a real lead, it must be the right one."""
    rng, decided = np.random.default_rng(0), 0
    for _ in range(trials):
        study = make_study(simulate(sweep, rng, paired), Question(rule=rule))
        is_right = not sweep.lead or study.groups[0].key["setting"] == 0
        decided += is_right and make_verdict(study).status == "decided"
    return decided / trials


def examples_needed(sweep: Sweep, rule: Rule, trials: int, paired: bool) -> int:
    """Find the size, in steps of 19%, at which 80% of sweeps find the lead."""
    sizes = [round(10 * 2 ** (step / 4)) for step in range(44)]

    def is_enough(index: int) -> bool:
        return share_decided(replace(sweep, examples=sizes[index]), rule, trials, paired) >= 0.8

    coarse = next(index for index in range(3, len(sizes), 4) if is_enough(index))
    return sizes[next((index for index in range(coarse - 3, coarse) if is_enough(index)), coarse)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000, help="sweeps of equal groups, for each figure")
    trials = parser.parse_args().trials
    print(f"Equal groups that are called decided, by {' and by '.join(RULES)}:")
    for sweep in (
        Sweep(examples=30),
        Sweep(seeds=2),
        Sweep(seeds=2, luck=0.1),
        Sweep(seeds=5, luck=0, jitter=0.3),
        Sweep(groups=5),
        Sweep(groups=20, seeds=2, examples=30),
    ):
        shares = (f"{share_decided(sweep, rule, trials):.1%}" for rule in RULES.values())
        print(" ", sweep, *shares, flush=True)
    print("Examples that a real lead needs, unpaired and paired:")
    for name, rule in RULES.items():
        needed = (examples_needed(Sweep(lead=0.15), rule, trials // 10, paired) for paired in (False, True))
        print(" ", name, *needed, flush=True)


if __name__ == "__main__":
    main()
