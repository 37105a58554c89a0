import gzip
import json
from pathlib import Path


def history(store, train_hash):
    """The rows that a run logged, in order, from the store's archive."""
    for folder in Path(store, "runs").iterdir():
        steps = json.loads((folder / "run_metadata.json").read_text())["steps"]
        if any(step["hash"] == train_hash for step in steps):
            with gzip.open(folder / "history.jsonl.gz") as lines:
                return [json.loads(line) for line in lines]
    raise LookupError(train_hash)


def curve(rows, name):
    return [(row["_step"], row[name]) for row in rows if name in row]


def results(rows):
    """Every value that is a result and not a timing, as often as it was logged."""
    names = sorted({name for row in rows for name in row if name.startswith(("train/", "eval/", "lm_eval/"))})
    return {name: curve(rows, name) for name in names}
