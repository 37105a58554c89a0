"""One step that logs ROWS rows of metrics."""

import os

from executor import Context, main, step


@step
def chatty(ctx: Context, rows: int) -> None:
    print("Started.")
    for row in range(rows):
        ctx.log({"train/loss": 1 / (row + 1), "train/lr": 1e-4, "train/tokens": 4096 * row}, step=row)


if __name__ == "__main__":
    main(chatty(int(os.environ["ROWS"])))
