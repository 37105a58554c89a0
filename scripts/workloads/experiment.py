"""An experiment of trivial steps, for sweeps, and as a script with MEMBERS in the environment."""

import os
import random
from dataclasses import dataclass

from executor import Artifact, Context, Step, main, run, step

# In 0.1.0, which --before can name, every step was warm and there was no such option.
warm_step = step(warm=True) if hasattr(step(lambda ctx: None), "warm") else step


@dataclass(frozen=True)
class Config:
    lr: float = 0.001
    seed: int = 0
    epochs: int = 5


@warm_step
def prepare(ctx: Context) -> None:
    (ctx.out / "data.txt").write_text("data")


@warm_step
def train(ctx: Context, data: Artifact, config: Config) -> dict:
    noise = random.Random(f"{config.lr}/{config.seed}")
    for epoch in range(1, config.epochs + 1):
        loss = 1 / epoch + config.lr + 0.01 * noise.random()
        ctx.log({"train/loss": loss}, step=epoch)
    (ctx.out / "model.txt").write_text(repr(loss))
    return {"final_loss": loss}


@warm_step
def evaluate(ctx: Context, model: Artifact) -> dict:
    return {"eval/loss": 1.1 * model.result["final_loss"]}


@warm_step
def export(ctx: Context, model: Artifact, scores: Artifact) -> None:
    (ctx.out / "export.txt").write_text((model.path / "model.txt").read_text())


def build(config: Config) -> Step:
    return evaluate(train(prepare(), config))


def exported(member: int) -> Step:
    model = train(prepare(), Config(lr=(member // 5 + 1) / 1e4, seed=member % 5))
    return export(model, evaluate(model))


if __name__ == "__main__":
    targets = [exported(member) for member in range(int(os.environ["MEMBERS"]))]
    run(targets) if "WITH_RUN" in os.environ else main(targets)
