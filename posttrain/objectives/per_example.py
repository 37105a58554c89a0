"""Writes `per_example.jsonl`, with which rankings and `compare` set two runs side by side on each example."""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import fsspec

from posttrain.data.token_cache import Example, read_metadata
from posttrain.objectives.scores import Scores, Task, metric_prefix

FILE = "per_example.jsonl"
_TOKENS_SHOWN = 64  # of the end of a prompt, and of the start of each answer

type Decode = Callable[[list[int]], str]


def write_per_example(out: Path, tasks: dict[str, Task], scores: Scores, decode: Decode | None) -> None:
    with (out / FILE).open("w", encoding="utf-8") as file:
        for name, logprobs in sorted(scores.items()):
            task, prefix = tasks[name], metric_prefix(name, tasks[name])
            # A suite can have many thousands of windows, so theirs is left out.
            about = list(_describe(task, None if task.examples.text_bytes else decode))
            for columns in task.objective.per_example(logprobs):
                names = [key if key == "weight" else f"{prefix}/{key}" for key in columns]
                for example, *values in zip(about, *columns.values(), strict=True):
                    row = example | {
                        key: float(f"{float(v):.7g}") for key, v in zip(names, values, strict=True)
                    }
                    file.write(json.dumps(row, ensure_ascii=False) + "\n")


def _describe(task: Task, decode: Decode | None) -> Iterator[dict[str, str]]:
    for example in map(task.examples.__getitem__, range(len(task.examples))):
        # Two files with the same rows in another order are the same set, so the id is not a position.
        tokens = b"|".join(part.tobytes() for part in (example.prompt, *example.answers))
        id = {"id": hashlib.sha256(tokens).hexdigest()[:12]}
        yield id | {"text": _text(example, decode)} if decode else id


def _text(example: Example, decode: Decode) -> str:
    def words(tokens: list[int]) -> str:
        return " ".join(decode(tokens).split())

    prompt = example.prompt.tolist()
    lines = [f"prompt: {'…' * (len(prompt) > _TOKENS_SHOWN)}{words(prompt[-_TOKENS_SHOWN:])}"]
    labels = ("chosen", "rejected") if len(example.answers) == 2 else ("answer",)
    for label, answer in zip(labels, example.answers, strict=True):
        lines.append(
            f"{label}: {words(answer[:_TOKENS_SHOWN].tolist())}{'…' * (len(answer) > _TOKENS_SHOWN)}"
        )
    return "\n".join(lines)


def find_decoder(model_url: str, cache: Path) -> Decode | None:
    """Load the model's tokenizer without fetching its weights. None unless it made `cache`."""
    from tokenizers import Tokenizer

    files, folder = fsspec.url_to_fs(model_url)
    for path in filter(files.isfile, (f"{folder}/tokenizer.json", f"{folder}/merged/tokenizer.json")):
        tokenizer = Tokenizer.from_buffer(files.cat_file(path))
        if all(tokenizer.token_to_id(token) == id for token, id in read_metadata(cache)["sample"].items()):
            return tokenizer.decode
    return None
