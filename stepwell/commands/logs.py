"""`stepwell logs`: print what each attempt at a step printed."""

import itertools
import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from executor.api import LogChunk, Store
from stepwell.commands.arguments import add_step_arguments
from stepwell_common.text import local_time, printable


def add_arguments(parser: ArgumentParser) -> None:
    add_step_arguments(parser)
    parser.add_argument("--follow", "-f", action="store_true", help="keep printing until the step has ended")


def run(args: Namespace) -> int:
    chunks = Store(args.store).logs(args.step, args.follow and not args.json)
    attempts = itertools.groupby(chunks, lambda chunk: chunk.attempt)
    for text in _as_json(attempts) if args.json else (it for _, log in attempts for it in _as_text(log)):
        print(text, end="", flush=True)
    return 0


def _as_json(attempts: Iterable[tuple[int, Iterable[LogChunk]]]) -> Iterator[str]:
    yield '{\n  "logs": ['
    for index, (attempt, chunks) in enumerate(attempts):
        yield f'{"," * bool(index)}\n    {{"attempt": {attempt}, "log": "'
        yield from (json.dumps(chunk.text)[1:-1] for chunk in chunks)
        yield '"}'
    yield "\n  ]\n}\n"


def _as_text(chunks: Iterable[LogChunk]) -> Iterator[str]:
    for index, chunk in enumerate(chunks):
        if not index:
            yield f"--- attempt {chunk.attempt}, {chunk.region}, {local_time(chunk.started)}\n"
        text = chunk.text + "\n" * bool(chunk.state and chunk.text.rpartition("\n")[2])
        if "\r" in text:  # A progress bar redraws its line after each of these, and only the last matters.
            *lines, rest = text.split("\n")
            drawn = (line.rstrip("\r").rpartition("\r")[2] for line in lines)
            text = "\n".join([*drawn, rest.rpartition("\r")[2]])
        yield printable(text) + (f"--- {chunk.state}\n" if chunk.state else "")
