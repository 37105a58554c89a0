"""The Markdown that `bench_sweep.py` prints."""

from dataclasses import dataclass
from statistics import median

from scripts.trainers import Cost, Job, Member


@dataclass(frozen=True)
class Result:
    members: list[Member]
    cost: Cost
    versions: dict[str, str]
    figures: dict  # what only Stepwell records

    @property
    def step_seconds(self) -> float:
        return median(seconds for member in self.members for seconds in member.seconds[1:])


def median_run(runs: list[Result]) -> Result:
    """The run of median length. Of an even number, it is the slower of the middle two."""
    return sorted(runs, key=lambda run: run.cost.seconds)[len(runs) // 2]


def _table(rows: list[list[str]]) -> str:
    head, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body])


def comparison(runs: dict[str, list[Result]], job: Job) -> str:
    results = {name: median_run(each) for name, each in runs.items()}

    def row(label: str, cell) -> list[str]:
        return [label, *map(cell, results.values())]

    ours = results.get("Stepwell")
    ratio = [row("Against Stepwell", lambda r: f"{r.cost.seconds / ours.cost.seconds:.1f}×")] if ours else []
    losses = [
        row(f"Held-out loss, lr {lr:.0e}, seed {seed}", lambda r, n=n: f"{r.members[n].held_out_loss:.4f}")
        for n, (lr, seed) in enumerate(job.members)
    ]
    return _table(
        [
            ["", *results],
            [
                "Each run",
                *(", ".join(f"{r.cost.seconds:.0f}" for r in each) + " s" for each in runs.values()),
            ],
            row("Whole sweep (the median run, as below)", lambda r: f"{r.cost.seconds:.0f} s"),
            *ratio,
            row("Steady step (median after each member's first)", lambda r: f"{r.step_seconds:.2f} s"),
            row(
                "Peak memory (RSS of all its processes, sampled)",
                lambda r: f"{r.cost.peak_bytes / 1e9:.2f} GB",
            ),
            *losses,
            row("Reference's held-out margin", lambda r: f"{r.members[0].reference_margin:.3f}")
            if job.method == "dpo"
            else row("Scored held-out tokens", lambda r: str(r.members[0].scored_tokens)),
            row("Versions", lambda r: ", ".join(map(" ".join, r.versions.items()))),
        ]
    )


def details(figures: dict) -> str:
    rate, peak, gaps = figures["flops_per_second"], figures["peak_flops"], figures["gaps"]
    compilations = zip(figures["compilations"], figures["compile_seconds"], strict=True)
    return _table(
        [
            ["Stepwell", ""],
            [
                "Needed matrix products in a steady step, against the float32 peak",
                f"{rate / peak:.0%} ({rate / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s)",
            ],
            ["Padding in training rows", f"{figures['padding']:.1%}"],
            [
                "Compilations of the training step, member by member",
                ", ".join(f"{count} ({seconds:.0f} s)" for count, seconds in compilations),
            ],
            [
                "From the end of a member's last step to the start of the next one's first",
                f"median {median(gaps):.1f} s, at most {max(gaps):.1f} s",
            ],
            ["The evaluation within that", f"median {median(figures['evaluation_seconds']):.1f} s"],
        ]
    )
