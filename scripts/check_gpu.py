"""Checks and times post-training on one GPU, with no network, on random weights in real models' shapes.

    python scripts/check_gpu.py [PEER_PYTHON] [--sizes 1b 8b] [--only PART...] [--json FILE]

Every part launches Stepwell's own steps, with LoRA, in bfloat16:

  numerics     the attention kernel, and a whole gradient, against plain float32
  resume       a preempted run against an undisturbed one, bit for bit
  speed        DPO, SFT and sampling, and quoted against measured memory and time
  baseline     the same work with transformers and PEFT in PEER_PYTHON, by default this interpreter
  determinism  DPO once more with deterministic=false

The exit status is 1 if a check fails or a part does not finish. The sizes 1b and 8b need 25 GB in the
temporary folder, and 8b a GPU of 40 GB. `--sizes toy` runs on a CPU.
"""

import argparse
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from executor.hardware.machine import gpus
from scripts.gpu_check import inputs
from scripts.gpu_check.inputs import SIZES, Size
from tests.posttrain_tests.histories import curve

ROOT = Path(__file__).resolve().parents[1]
PARTS = ("numerics", "resume", "speed", "baseline", "determinism")
GRADIENT_TOLERANCE = 0.08  # of its norm. bfloat16 costs about 0.02, and a wrong mask tens of percent.
LOGPROB_TOLERANCE = 0.25  # in nats, per root token. Other tokens or weights would give over 1.
# Launches that share the GPU must not each take all of its memory.
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


class Unfinished(Exception):
    pass


class Interrupted(Unfinished):
    pass


@dataclass
class Report:
    """Prints each row when it is known, so that a check that is cut short still tells something."""

    file: Path | None
    rows: list[dict] = field(default_factory=list)

    def add(self, size: str, name: str, text: str, passed: bool | None = None, **figures: object) -> None:
        self.rows.append({"size": size, "name": name, "text": text, "passed": passed, **figures})
        verdict = {None: "", True: "ok", False: "FAILED"}[passed]
        print(f"| {size} | {name} | {text} | {verdict} |\n", end="", flush=True)
        if self.file:
            self.file.write_text(json.dumps(self.rows, indent=2))


@dataclass
class Workspace:
    """A folder with one model and its data, in which experiments are launched."""

    folder: Path
    size: Size
    deadline: float

    def launch(
        self, target: str, *more: str, store: str = "store", env: dict | None = None
    ) -> dict[str, dict]:
        """Return the steps of the launch, by function. Each store has a compilation cache of its own."""
        sizes = [f"{key}={getattr(self.size, key)}" for key in ("batch_size", "steps", "rank", "new_tokens")]
        script = ROOT / "scripts" / "gpu_check" / "experiment.py"
        command = [sys.executable, script, "--local", "--json", "--store", store, f"target={target}"]
        cache = {"XDG_CACHE_HOME": str(self.folder / f"{store}-cache")}
        steps = self.call([*command, *sizes, *more], cache | (env or {}))["steps"]
        return {step["function"]: step for step in steps}

    def call(self, command: list, env: dict) -> dict:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise Unfinished("Not run: the time is up.")
        try:  # A launch's workers end with it.
            done = subprocess.run(
                command, cwd=self.folder, env=os.environ | env, capture_output=True, text=True, timeout=left
            )
        except subprocess.TimeoutExpired:
            raise Unfinished("Stopped: the time is up.") from None
        except OSError as error:
            raise Unfinished(str(error)) from None
        if done.returncode == 128 + signal.SIGTERM:
            raise Interrupted("It was sent SIGTERM.")
        if done.returncode:
            print(done.stderr[-4000:], file=sys.stderr)
            raise Unfinished(f"It ended with status {done.returncode}. Its last output is above.")
        return json.loads(done.stdout)

    def output(self, step: dict) -> Path:
        return self.folder / step["path"]

    def history(self, step: dict) -> list[dict]:
        """The rows that the step logged. An attempt's file begins with those that it resumed from."""
        file = self.output(step).with_suffix(".work") / "history.jsonl"
        return [json.loads(line) for line in file.read_text().splitlines()]

    def steady(self, step: dict, metric: str) -> float:
        """Sum a metric over the training steps after the first."""
        return sum(value for _, value in curve(self.history(step), metric)[1:])

    def records(self, step: dict, kind: str) -> list[dict]:
        files = self.output(step).parents[1].glob(f"records/*/{step['hash']}.*.{kind}")
        return [json.loads(file.read_bytes()) for file in sorted(files)]


@dataclass
class Check:
    """The parts of the check, for one size. Those that are not timed use two of its layers."""

    name: str
    whole: Workspace
    shallow: Workspace
    report: Report
    peer_python: str
    quoted: dict = field(default_factory=dict)
    timed: dict = field(default_factory=dict)

    def attempt(self, part: Callable[["Check"], None]) -> None:
        try:
            part(self)
        except Unfinished as error:
            self.add(part.__name__.title(), str(error), False)
        except Exception:  # The GPU is paid for, so the other parts still run.
            traceback.print_exc()
            self.add(part.__name__.title(), "It raised the error above.", False)

    def add(self, *row, **figures: object) -> None:
        self.report.add(self.name, *row, **figures)

    def numerics(self) -> None:
        found = self.shallow.launch("numerics", env=SHARING)["numerics"]["result"]
        kernel, error = found["attention"], found["gradient"]
        text = f"'{kernel['kernel']}' in {kernel['precision']} is off by {kernel['error']:.1e}"
        self.add("Attention", text, kernel["error"] <= kernel["tolerance"], **kernel)
        self.add("Gradient", f"off by {error:.1e} of its norm", error <= GRADIENT_TOLERANCE, error=error)

    def resume(self) -> None:
        def train(store: str, preempted: bool) -> dict:
            launch = partial(space.launch, "dpo", f"preempted={preempted}", store=store, env=SHARING)
            with suppress(Interrupted):
                return launch()["train_dpo"]
            return launch()["train_dpo"]

        space = self.shallow
        with ThreadPoolExecutor() as pool:
            runs = list(pool.map(train, ("undisturbed", "preempted"), (False, True)))
        weights = {(space.output(run) / "adapter_model.safetensors").read_bytes() for run in runs}
        losses = {tuple(curve(space.history(run), "train/loss")) for run in runs}
        claims, is_same = space.records(runs[1], "claim"), len(weights) == len(losses) == 1
        has_resumed = len({claim["holder"]["pid"] for claim in claims}) == 2 and claims[-1]["checkpoints"]
        text = f"{'the same' if is_same else 'other'} weights and losses" if has_resumed else "no resume"
        self.add("Resume", f"{text}, in a new process", bool(is_same and has_resumed))

    def quote(self) -> None:
        inputs.write(self.whole.folder, self.whole.size)
        self.whole.launch("data")  # A quote is rough until the data is tokenized.
        self.quoted = self.whole.launch("speed", "--dry-run")

    def speed(self) -> None:
        if not self.quoted:
            raise Unfinished("Not run: there is no quote.")
        space = self.whole
        self.timed = space.launch("speed")
        found = self.timed["sample"]["result"]
        peak = found["peak_flops"] or found["product_flops"]
        text = f"{found['device']}, where a large product runs at {found['product_flops'] / 1e12:.3g} TFLOP/s"
        self.add(
            "Device", text, device=found["device"], product_flops=found["product_flops"], peak_flops=peak
        )
        quotes, usages = [], []
        for method in ("dpo", "sft"):
            step, quote = self.timed[f"train_{method}"], self.quoted[f"train_{method}"]["quote"]
            expected = (quote["seconds"] or math.nan) / space.size.steps  # None for a GPU not in the table
            seconds, flops = (space.steady(step, name) for name in ("time/step", "throughput/flops"))
            usage, rate, count = (
                space.records(step, "end")[-1]["usage"],
                flops / seconds,
                space.size.steps - 1,
            )
            text = (
                f"{seconds / count:.3f} s a step (quoted {expected:.3f}), "
                f"{rate / 1e12:.3g} TFLOP/s, {rate / peak:.0%} of peak, "
                f"{space.steady(step, 'throughput/padding') / count:.0%} padding"
            )
            plan = json.loads((space.output(step) / "profile.json").read_bytes())
            self.add(method.upper(), text, flops_per_second=rate, quote=quote, usage=usage, plan=plan)
            quotes.append(quote["memory_needed"] or 0)
            usages.append(usage["memory"] or 0)  # None if its process had a higher peak before.
        rate = space.size.batch_size * space.size.new_tokens / found["sampling_seconds"]
        self.add("Sampling", f"{rate:.0f} tokens/s", tokens_per_second=rate)
        text = f"training was quoted {max(quotes) / 1e9:.2f} GB, and took {max(usages) / 1e9:.2f} GB"
        is_safe = (
            max(usages) <= max(quotes) if found["device"] != "cpu" and all(quotes) and any(usages) else None
        )
        self.add("Memory", text, is_safe, quoted=max(quotes), measured=max(usages))

    def baseline(self) -> None:
        space, sampled = self.whole, self.needs_speed()["sample"]
        job, ours = space.output(sampled) / "job.json", sampled["result"]
        theirs = space.call([self.peer_python, ROOT / "scripts" / "gpu_check" / "baseline.py", job], {})
        lengths = [list(map(len, answers)) for _, *answers in json.loads(job.read_bytes())["dpo"][0]]
        error = float(np.sqrt(np.mean(np.subtract(ours["reference"], theirs["reference"]) ** 2 / lengths)))
        text = f"{error:.1e} nats per root token from those of transformers, on {theirs['device']}"
        is_fair = theirs["device"] == "cuda" or ours["device"] == "cpu"
        self.add("Log-probs", text, is_fair and error <= LOGPROB_TOLERANCE, error=error)
        ratios = {
            method.upper(): sum(theirs[method][1:]) / space.steady(self.timed[f"train_{method}"], "time/step")
            for method in ("dpo", "sft")
        } | {"Sampling": theirs["sampling_seconds"] / ours["sampling_seconds"]}
        for name, ratio in ratios.items():
            self.add(f"{name} against the baseline", f"{ratio:.2f} times as fast", ratio=ratio)

    def determinism(self) -> None:
        space, deterministic = self.whole, self.needs_speed()["train_dpo"]
        free = space.launch("dpo", "deterministic=false", store="nondeterministic")["train_dpo"]
        ratio = space.steady(deterministic, "time/step") / space.steady(free, "time/step")
        self.add("Deterministic operations", f"a step of DPO takes {ratio:.2f} times as long", ratio=ratio)

    def needs_speed(self) -> dict:
        if not self.timed:
            raise Unfinished("Not run: it is compared with `speed`.")
        return self.timed


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer_python", nargs="?", default=sys.executable)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["1b", "8b"])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--minutes", type=float, default=8, help="stop after so many (default: 8)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="written again after each row")
    args = parser.parse_args()
    if args.json and not args.json.parent.is_dir():
        parser.error(f"There is no folder {args.json.parent}.")
    if not shutil.which(args.peer_python):
        parser.error(f"There is no interpreter {args.peer_python}.")
    if set(args.sizes) != {"toy"} and not gpus():
        parser.error("There is no GPU here. On a CPU, use --sizes toy.")
    return args


def main() -> int:
    args = arguments()
    deadline, report = time.monotonic() + 60 * args.minutes, Report(args.json)
    parts = {*args.only, *["speed"] * bool({"baseline", "determinism"} & set(args.only))}
    os.environ |= {"HF_HUB_OFFLINE": "1", "STEPWELL_IGNORE_EDITS": "1"}  # Its stores are new anyway.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    if gpus():
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    peer_python = os.path.abspath(shutil.which(args.peer_python))

    print("| Size | Check | Result | |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        checks = []
        for name in dict.fromkeys(args.sizes):
            whole = Workspace(Path(scratch, name), SIZES[name], deadline)
            shallow = Workspace(Path(scratch, f"{name}-shallow"), SIZES[name].shallow(), deadline)
            inputs.write(shallow.folder, shallow.size)
            checks.append(Check(name, whole, shallow, report, peer_python))
        untimed = [(check, Check.quote) for check in checks if "speed" in parts]
        untimed += [(check, Check.numerics) for check in checks if "numerics" in parts]
        untimed += [(checks[0], Check.resume)] * ("resume" in parts)
        with ThreadPoolExecutor() as pool:  # These mostly compile, and one alone would leave the cores idle.
            list(pool.map(lambda each: Check.attempt(*each), untimed))
        for check in checks:
            for part in (part for part in (Check.speed, Check.baseline) if part.__name__ in parts):
                check.attempt(part)
        if "determinism" in parts:
            checks[0].attempt(Check.determinism)
    return int(any(row["passed"] is False for row in report.rows))


if __name__ == "__main__":
    sys.exit(main())
