"""What the experiments that are named to `stepwell gc --keep` lead to."""

import os
import shlex
from pathlib import Path

from executor.errors import UsageError
from executor.gc.liveness import Roots
from executor.store.launches import read_launches
from executor.store.ledger import Ledger
from stepwell.commands.launching import everything_in
from stepwell_common.text import count, printable
from stepwell_common.yaml_file import Entry


def reach_of(ledger: Ledger, words: list[str]) -> Roots:
    steps: set[str] = set()
    sources: set[str] = set()
    for file, *arguments in _launches(words):
        found = everything_in(file, arguments, ledger.files.root)
        hashes = {step["hash"] for step in found}
        later = _later_trials(ledger, hashes) if _is_a_search(file) else set()
        steps |= hashes | later
        sources.update(url for step in found for url in step["sources"])
        finished = sum(step["state"] == "cached" for step in found)
        print(
            f"{printable(' '.join([file, *arguments]))} reaches {count(len(found), 'step')}, "
            f"of which {finished:,} finished in this store"
            + (f", and {count(len(later), 'step')} of later trials." if later else ".")
        )
    print()
    return Roots(steps, sources)


def _launches(words: list[str]) -> list[list[str]]:
    """Each file, and what its launch is to be given."""
    launches: list[list[str]] = []
    for word in words:
        first, _, rest = word.partition(" ")
        if os.path.isfile(word):
            launches.append([word])
        elif os.path.isfile(first):
            try:
                launches.append([first, *shlex.split(rest)])
            except ValueError:
                raise UsageError(f"--keep {word} has a quote that is not closed.") from None
        elif "=" not in first:
            raise UsageError(f"There is no file {word}.")
        elif launches:
            launches[-1].append(word)
        else:
            raise UsageError(f"Name the file before its overrides: --keep FILE {word}")
    return launches


def _is_a_search(file: str) -> bool:
    fields = {} if file.endswith(".py") else Entry.read(Path(file)).fields()
    if "method" in fields:  # A W&B sweep file.
        return fields["method"].text().lower() != "grid"
    return "search" in fields and fields["search"].raw is not None


def _later_trials(ledger: Ledger, reached: set[str]) -> set[str]:
    """The further steps of launches that began with the same trials.

    A search can be replayed only as far as its first unfinished trial, but its launch went on past a failure,
    or to a larger `--trials`.
    """
    went_on = (launch.steps for launch in read_launches(ledger) if reached <= launch.steps.keys())
    return set().union(*went_on) - reached
