"""Times one LoRA sweep with Stepwell, with TRL and, for DPO in float32, with Levanter's `train_dpo`.

    scripts/run python scripts/bench_sweep.py PEER_PYTHON [--pairs short|long] [--method dpo|sft]
        [--precision float32|bfloat16] [--only stepwell trl] [--runs 3] [--json FILE]

PEER_PYTHON is the interpreter of another environment, with torch, transformers, peft and trl. The sweep is
three learning rates by two seeds, on the CPU. Each member makes one pass over the same pairs, is scored on
the same held-out pairs, and is exported as an adapter and as a merged model. SFT trains on the chosen sides.

Each contender is timed from its first process's start to its exit, one at a time, with the model on disk,
empty caches and no network. The files in scripts/trainers say how each is set up. It needs Linux, and the
right to make a network namespace: without root, fetch the model first and put `unshare -rn` in front. On an
AMD CPU it also needs a C compiler.
"""

import argparse
import json
import os
import platform
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from importlib.metadata import version
from itertools import islice, product
from multiprocessing import get_context
from pathlib import Path
from statistics import mean

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from posttrain import DpoConfig
from posttrain.data import formats, readers
from posttrain.data.chat import load_tokenizer
from posttrain.data.fields import COLUMNS, map_columns
from posttrain.data.rows import BadRow
from scripts.trainers import (
    Cost,
    Job,
    Member,
    marked_template,
    peer_command,
    run_peer,
    stepwell_sweep,
    with_fast_mkl,
)
from scripts.trainers.results import Result, comparison, details, median_run

PUBLIC_PAIRS = Path(__file__).resolve().parents[2] / "shared" / "data" / "preferences"
MEMBERS = list(product((1e-5, 3e-5, 1e-4), (0, 1)))
CONTENDERS = ("Stepwell", "TRL", "Levanter")
# In nats. One token more or less moves the margin by more.
MARGIN_TOLERANCES = {"float32": 0.01, "bfloat16": 0.5}


@dataclass(frozen=True)
class Size:
    data: str
    batch_size: int
    steps: int
    held_out: int
    max_length: int
    rank: int = 8
    trl_micro_batch: int = 1  # in pairs; SFT takes twice as many examples


SIZES = {
    "short": Size(
        str(PUBLIC_PAIRS / "polite_instructions.json"), batch_size=8, steps=8, held_out=8, max_length=128
    ),
    "long": Size(
        str(PUBLIC_PAIRS / "hh_helpful_500.jsonl"), batch_size=8, steps=4, held_out=8, max_length=384
    ),
}


def length_of(chat: list[dict], tokenizer) -> int:
    return len(tokenizer.apply_chat_template(chat, return_dict=False))


def usable_pairs(file: str, tokenizer, max_length: int) -> Iterator[tuple[int, dict]]:
    """Each with the tokens of its longer side. No prompt comes twice, so no trainer will drop one."""
    seen = set()
    for row in readers.read_rows([file], COLUMNS):
        with suppress(BadRow):
            [exchange] = formats.parse_pair(map_columns(row.value, {}))
            chosen, rejected = ([answer] for answer in exchange.answers)
            length = max(length_of(exchange.prompt + side, tokenizer) for side in (chosen, rejected))
            if length <= max_length and (prompt := exchange.digests()[0]) not in seen:
                seen.add(prompt)
                yield length, {"prompt": exchange.prompt, "chosen": chosen, "rejected": rejected}


def prepare(model: Path, size: Size, method: str, precision: str, folder: Path) -> tuple[Job, float]:
    """The job on the first pairs of the file that fit, and their mean length."""
    tokenizer, wanted = load_tokenizer(model), size.held_out + size.steps * size.batch_size
    pairs = list(islice(usable_pairs(size.data, tokenizer, size.max_length), wanted))
    if len(pairs) < wanted:
        sys.exit(f"{wanted} pairs are needed, and {len(pairs)} fit. Lower --steps or raise --max-length.")
    if method == "sft":
        examples = ({"prompt": pair["prompt"], "completion": pair["chosen"]} for _, pair in pairs)
        pairs = [(length_of(each["prompt"] + each["completion"], tokenizer), each) for each in examples]
    files = {"held_out": pairs[: size.held_out], "train": pairs[size.held_out :]}
    for name, part in files.items():
        by_length = sorted(part, key=lambda each: each[0])
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(pair) + "\n" for _, pair in by_length))
    job = Job(
        model=str(model),
        train=str(folder / "train.jsonl"),
        held_out=str(folder / "held_out.jsonl"),
        members=MEMBERS,
        batch_size=size.batch_size,
        steps=size.steps,
        method=method,
        precision=precision,
        rank=size.rank,
        export=True,
        micro_batch=size.batch_size,
        length=max(length for length, _ in pairs),
        template=marked_template(tokenizer),
    )
    return job, mean(length for length, _ in pairs)


def peak_flops() -> float:
    """The best rate at which NumPy or JAX multiplies large float32 matrices."""
    import jax
    import numpy as np

    rates = []
    for side, library in product((1024, 2048), (np, jax.numpy)):
        matrices = np.random.default_rng(0).standard_normal((2, side, side), np.float32)
        left, right = map(library.asarray, matrices)
        for _ in range(8):
            began = time.perf_counter()
            jax.block_until_ready(left @ right)
            rates.append(2 * side**3 / (time.perf_counter() - began))
    return max(rates)


def versions_of(command: list[str]) -> dict[str, str]:
    """Importing a peer here finds a broken one early, and leaves its files in the page cache."""
    try:
        return json.loads(subprocess.check_output([*command, "--versions"]).splitlines()[-1])
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"{error}\nPEER_PYTHON must be an interpreter with torch, transformers, peft and trl.")


def check_work(name: str, members: list[Member], job: Job) -> None:
    for member in members:
        if len(member.losses) != job.steps:
            sys.exit(f"{name} took {len(member.losses)} steps, not {job.steps}.")
        if missing := [folder for folder in member.exports if not any(Path(folder).rglob("*.safetensors"))]:
            sys.exit(f"{name} left no weights in {missing[0]}.")


def hardware() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 1e9
    return f"{cores} cores of {name[1] if name else platform.machine()}, {memory:.0f} GB"


def arguments() -> tuple[argparse.Namespace, Size]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer_python")
    parser.add_argument("--pairs", choices=SIZES, default="short", help="sets the defaults of the sizes")
    parser.add_argument("--method", choices=["dpo", "sft"], default="dpo")
    parser.add_argument("--precision", choices=MARGIN_TOLERANCES, default="float32")
    parser.add_argument("--runs", type=int, default=1, help="contenders take turns, and the median counts")
    parser.add_argument("--peer-runs", type=int, help="fewer runs for TRL and Levanter, which take longest")
    parser.add_argument("--trl-compile", action="store_true", help="give TRL torch.compile; it needs g++")
    parser.add_argument("--model", default=DpoConfig.model, help="a Hub name or a folder: a Llama, in ChatML")
    parser.add_argument("--only", nargs="+", choices=[name.lower() for name in CONTENDERS])
    parser.add_argument("--json", type=Path, metavar="FILE", help="written again as each run finishes")
    sizes = parser.add_argument_group("sizes")
    for field in fields(Size):
        defaults = (f"{name}: {Path(str(getattr(size, field.name))).name}" for name, size in SIZES.items())
        sizes.add_argument(f"--{field.name.replace('_', '-')}", type=field.type, help=", ".join(defaults))
    args = parser.parse_args()

    given = {name: value for name, value in vars(args).items() if name in asdict(SIZES[args.pairs])}
    size = replace(SIZES[args.pairs], **{name: value for name, value in given.items() if value is not None})
    if not os.path.isfile(size.data):
        parser.error(f"There is no {size.data}. Name a file of pairs with --data.")
    if size.steps < 2 or any(value < 1 for name, value in asdict(size).items() if name != "data"):
        parser.error("Sizes must be positive, and --steps at least 2, since the first step is not steady.")
    if size.held_out % size.batch_size:  # Levanter would count the rows that fill a last batch in its loss.
        parser.error("--held-out must be a multiple of --batch-size.")
    if args.method == "sft":
        size = replace(size, trl_micro_batch=2 * size.trl_micro_batch)
    if size.batch_size % size.trl_micro_batch:
        parser.error("--batch-size must be a multiple of --trl-micro-batch, and for SFT of twice that.")
    args.peer_runs = args.runs if args.peer_runs is None else args.peer_runs
    if not 1 <= args.peer_runs <= args.runs:
        parser.error("--runs must be at least 1, and --peer-runs from 1 to that.")
    able = CONTENDERS if (args.method, args.precision) == ("dpo", "float32") else CONTENDERS[:2]
    args.names = [name for name in CONTENDERS if name.lower() in args.only] if args.only else able
    if "Levanter" in set(args.names) - set(able):
        parser.error("Levanter is set up only for DPO in float32.")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"There is no folder {args.json.parent}.")
    return args, size


def model_folder(model: str) -> Path:
    from huggingface_hub import snapshot_download

    if os.path.isdir(model):
        return Path(model).absolute()
    patterns = ["*.json", "*.jinja", "merges.txt", "model*.safetensors"]
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except OSError as error:
        sys.exit(f"{error}\nFetch {model} with `hf download`, or give its folder with --model.")


def leave_the_network() -> None:
    import tests.conftest  # noqa: F401  (moves this process and its children to a namespace of their own)

    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("The peers must run with no network. Put `unshare -rn` before the command.")


def run_once(name: str, command: list[str], job: Job, folder: Path) -> tuple[list[Member], Cost, dict]:
    if name != "Stepwell":
        return *run_peer(with_fast_mkl(command, folder) if name == "TRL" else command, job, folder), {}
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        peak = pool.submit(peak_flops).result()
    members, cost, figures = stepwell_sweep.run(job, folder)
    return members, cost, figures | {"peak_flops": peak}


def check_same_tokens(members: list[Member], job: Job) -> None:
    if job.method == "sft":
        is_same = len({member.scored_tokens for member in members}) == 1
    else:
        margins = [member.reference_margin for member in members]
        is_same = max(margins) - min(margins) <= MARGIN_TOLERANCES[job.precision]
    if not is_same:
        sys.exit("The trainers did not score the same held-out tokens.")


def main() -> int:
    args, size = arguments()
    model = model_folder(args.model)
    leave_the_network()
    pythons = {"TRL": args.peer_python, "Levanter": sys.executable}
    # TRL pads to the longest row of a pass, so small passes waste least.
    # Levanter pads every row alike, and is no quicker for keeping its activations.
    tuning = {
        "TRL": {"micro_batch": size.trl_micro_batch, "compile": args.trl_compile},
        "Levanter": {"recompute": True},
    }
    commands = {name: peer_command(name, pythons[name]) for name in args.names if name in pythons}
    versions = {name: versions_of(command) for name, command in commands.items()}
    versions["Stepwell"] = {name: version(name) for name in stepwell_sweep.LIBRARIES}

    runs: dict[str, list[Result]] = {name: [] for name in args.names}
    with tempfile.TemporaryDirectory() as scratch:
        job, mean_length = prepare(model, size, args.method, args.precision, Path(scratch))
        setting = (
            f"{len(MEMBERS)} members of {size.steps} {job.method.upper()} steps on {args.model}, "
            f"in {job.precision}, at rank {size.rank}. "
            f"Batches of {size.batch_size} from {Path(size.data).name}, and {size.held_out} held out; "
            f"an example's longest sequence has {mean_length:.0f} tokens on average, {job.length} at most. "
            f"{hardware()}, at a load of {os.getloadavg()[0]:.1f} before the run."
        )
        print(setting, end="\n\n", flush=True)
        for number, name in product(range(args.runs), args.names):
            if name in commands and number >= args.peer_runs:
                continue
            # A folder at a time, since the exports of each take gigabytes.
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                tuned = replace(job, **tuning.get(name, {}))
                members, cost, figures = run_once(name, commands.get(name, []), tuned, Path(folder))
                check_work(name, members, job)
            runs[name].append(result := Result(members, cost, versions[name], figures))
            summary = (
                f"{cost.seconds:.0f} s, {result.step_seconds:.2f} s a step, {cost.peak_bytes / 1e9:.2f} GB"
            )
            print(f"{name}: {summary}", flush=True)
            if args.json:
                record = {"setting": setting, "size": asdict(size), "runs": runs}
                args.json.write_text(json.dumps(record, indent=2, default=asdict))

    print(f"\n{comparison(runs, job)}")
    if "Stepwell" in runs:
        print(f"\n{details(median_run(runs['Stepwell']).figures)}")
    print(
        "\nEach trainer draws its own adapter and order from a seed, so the losses are alike but not equal."
    )
    if job.method == "sft":
        print("Stepwell's held-out loss is a mean over tokens, and TRL's is a mean over micro-batches.")
    check_same_tokens([member for each in runs.values() for run in each for member in run.members], job)
    return 0


if __name__ == "__main__":
    sys.exit(main())
