"""Find the steps and sources that the experiments named to `stepwell gc --keep` need."""

import os
import shlex
from pathlib import Path

from executor import UsageError
from executor.api import Roots, Store, Unfinished
from stepwell.commands.plans import Request, get_plan, is_cut_short
from stepwell_common.text import count, printable
from stepwell_common.yaml_file import read_yaml


def roots_of(store: Store, words: list[str]) -> Roots:
    steps: set[str] = set()
    sources: set[str] = set()
    unfinished: list[Unfinished] = []
    folders = {os.getcwd()}
    for file, *arguments in _launches(words):
        found = get_plan(Request(file, [], arguments), store.url)
        if is_cut_short(found):
            raise UsageError(
                f"{file} calls run() on unfinished steps, so what it needs later is unknown. Finish it first."
            )
        hashes = {step["hash"] for step in found}
        # A search can be replayed only up to its first unfinished trial, but its launch may have gone on
        # past a failure, or to a larger `--trials`.
        later = store.launched_with(hashes) if _is_a_search(file) else set()
        steps |= hashes | later
        sources.update(url for step in found for url in step["sources"])
        planned = (step for step in found if step["state"] == "planned")
        unfinished += [Unfinished(it["function"], it["arguments"], it.get("earlier")) for it in planned]
        folders.add(os.path.dirname(os.path.abspath(file)))
        finished = sum(step["state"] == "cached" for step in found)
        print(
            f"{printable(' '.join([file, *arguments]))} reaches {count(len(found), 'step')}, "
            f"of which {finished:,} finished in this store"
            + (f", and {count(len(later), 'step')} of later trials." if later else ".")
        )
    print()
    return Roots(steps, sources, unfinished, folders)


def _launches(words: list[str]) -> list[list[str]]:
    """Split the words into one list for each launch: its file, then its arguments."""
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
    fields = {} if file.endswith(".py") else read_yaml(Path(file), UsageError).fields()
    if "method" in fields:  # A W&B sweep file.
        return fields["method"].text().lower() != "grid"
    return "search" in fields and fields["search"].raw is not None
