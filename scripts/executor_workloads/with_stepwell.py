"""The benchmark's graph, in Stepwell with its default settings. With DEPTH, one long chain instead.

With WARM, the calls of each function share a process, as the steps of the other tools do.
"""

import functools
import os

from executor import Artifact, Context, main, step

WARM = "WARM" in os.environ


@step(warm=WARM)
def download(ctx: Context) -> None:
    (ctx.out / "download.txt").write_text("download")


@step(warm=WARM)
def tokenize(ctx: Context, after: Artifact) -> None:
    (ctx.out / "tokenize.txt").write_text("tokenize")


@step(warm=WARM)
def train(ctx: Context, after: Artifact, seed: int) -> None:
    (ctx.out / "train.txt").write_text("train")


@step(warm=WARM)
def evaluate(ctx: Context, after: Artifact) -> None:
    (ctx.out / "evaluate.txt").write_text("evaluate")


@step(warm=WARM)
def export(ctx: Context, after: Artifact) -> None:
    (ctx.out / "export.txt").write_text("export")


if __name__ == "__main__":
    if "DEPTH" in os.environ:
        main(functools.reduce(train, range(int(os.environ["DEPTH"]) - 1), download()))
    tokens, first = tokenize(download()), int(os.environ.get("FIRST_SEED", 0))
    main([export(evaluate(train(tokens, first + seed))) for seed in range(int(os.environ["MEMBERS"]))])
