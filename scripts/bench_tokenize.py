"""Times `tokenize` against the tokenizer's own batch call, and shows that its memory does not grow.

    scripts/run python scripts/bench_tokenize.py [--model NAME] [--sizes 108765 1087650] [--data PAIRS]

The rows of --data are repeated, each with a number before its prompt. The peer is `tokenizer(texts)` on the
same chats, 1,024 at a time, already rendered and in memory: only those calls are timed, once, on at most
108,765 pairs, and scaled to each size. Stepwell's time is that of the whole step, from the file to the cache.
Each measurement has a process of its own.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import batched, cycle
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from posttrain import DpoConfig, Holdout, Reading
from posttrain.data import cache_writer, fields, formats
from posttrain.data.chat import ChatTemplate, load_tokenizer
from posttrain.data.readers import read_rows
from posttrain.data.rows import BadRow
from posttrain.data.tokenization import RowEncoder

EXAMPLE = Path(__file__).resolve().parents[1] / "experiments" / "tune_lora" / "friendly_answers.jsonl"
SIZE = 108_765


def exchanges(file: str) -> Iterator[formats.ChatExample]:
    for row in read_rows([file], fields.COLUMNS):
        try:
            yield from formats.parse_pair(fields.map_columns(row.value, {}))
        except BadRow:
            continue


def write_pairs(file: Path, sample: str, size: int) -> None:
    with file.open("w") as out:
        for number, ((*earlier, last), (chosen, rejected), *_) in zip(range(size), cycle(exchanges(sample))):
            prompt = [*earlier, last | {"content": f"{number}. {last['content']}"}]
            print(
                json.dumps({"prompt": prompt, "chosen": chosen["content"], "rejected": rejected["content"]}),
                file=out,
            )


@contextmanager
def timed(seconds: np.ndarray) -> Iterator[None]:
    """Adds wall and CPU time."""
    seconds -= time.perf_counter(), time.process_time()
    yield
    seconds += time.perf_counter(), time.process_time()


def stepwell(model: Path, file: Path) -> tuple[np.ndarray, float]:
    encoder, seconds = RowEncoder(load_tokenizer(model), Reading()), np.zeros(2)
    with tempfile.TemporaryDirectory(dir=file.parent) as out, timed(seconds):
        cache_writer.write_training_cache(Path(out), encoder, [[str(file)]], {}, Holdout())
    megabyte = 2**20 if sys.platform == "darwin" else 2**10
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / megabyte


def peer(model: Path, file: Path) -> np.ndarray:
    chat, seconds = ChatTemplate(load_tokenizer(model)), np.zeros(2)
    for texts in batched((text for each in exchanges(str(file)) for text in chat.render(each)[1:]), 1024):
        with timed(seconds):
            chat.tokenizer(list(texts), add_special_tokens=False, verbose=False)
    return seconds


def main() -> None:
    from huggingface_hub import snapshot_download

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=DpoConfig.model, help="a Hub name or a folder")
    parser.add_argument("--data", default=str(EXAMPLE))
    parser.add_argument("--sizes", type=int, nargs="+", default=[SIZE, 10 * SIZE])
    args = parser.parse_args()
    model = Path(
        args.model if os.path.isdir(args.model) else snapshot_download(args.model, allow_patterns="*.json")
    )

    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        sample = min(SIZE, *args.sizes)
        write_pairs(file := Path(scratch, "pairs.jsonl"), args.data, sample)
        of_one_pair = pool.submit(peer, model, file).result() / sample
        for size in args.sizes:
            write_pairs(file, args.data, size)
            (ours, memory), theirs = pool.submit(stepwell, model, file).result(), size * of_one_pair
            print(f"{size:,} pairs, {file.stat().st_size / 2**20:.0f} MB, load {os.getloadavg()[0]:.1f}")
            for clock, our, their in zip(("wall", "CPU"), ours, theirs, strict=True):
                print(f"  {clock}: {our:.1f} s against {their:.1f} s, {our / their:.2f} times")
            print(f"  peak memory: {memory:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
