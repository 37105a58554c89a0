"""Holds Stepwell's tokens and loss masks against `apply_chat_template` and TRL's SFT and DPO trainers.

    scripts/run python scripts/check_templates.py PEER_PYTHON [TEMPLATE.jinja ...]

PEER_PYTHON is the interpreter of another environment, with torch, transformers and trl. The templates default
to those in ../shared/data/templates. Each is given the default model's tokenizer, with the template's special
tokens added. It prints every difference, and fails at one that docs/post-training-data.md does not explain.
"""

import argparse
import contextlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from executor import UsageError
from posttrain import DpoConfig, Reading
from posttrain.data.chat import load_tokenizer
from posttrain.data.row_stats import RowStats
from posttrain.data.tokenization import RowEncoder

TEMPLATES = Path(__file__).resolve().parents[2] / "shared" / "data" / "templates"
SPECIAL = r"<\|\w+\|>|<｜[^｜]+｜>|<\w+_of_turn>|</?think>|</?tool_(?:call|response)>|\[/?[A-Z_]+\]"  # noqa: RUF001


def turn(role: str, content: str, **more: object) -> dict:
    return {"role": role, "content": content, **more}


ASK, AGAIN = turn("user", "What is 2 times 3?"), turn("user", "And 2 times 4?")
SIX, EIGHT, WRONG = (turn("assistant", f"It is {n}.") for n in (6, 8, 5))
THOUGHT = "<think>\nAdd 3 to 3.\n</think>\n\nIt is 6."
FUNCTION = {"name": "times", "arguments": {"a": 2, "b": 3}}
CALL = turn("assistant", "", tool_calls=[{"type": "function", "function": FUNCTION, "id": "abcdef123"}])
RESULT = turn("tool", "The product is 6", tool_call_id="abcdef123")
TOOLS = [{"type": "function", "function": {"name": "times", "description": "Multiply"}}]
CHATS = {
    "one turn": {"messages": [ASK, SIX]},
    "system prompt": {"messages": [turn("system", "Be brief."), ASK, SIX]},
    "many turns": {"messages": [ASK, SIX, AGAIN, EIGHT]},
    "reasoning_content": {"messages": [ASK, SIX | {"reasoning_content": "Add 3 to 3."}]},
    "<think> in the answer": {"messages": [ASK, turn("assistant", THOUGHT)]},
    "<think> in history": {"messages": [ASK, turn("assistant", THOUGHT, weight=0), AGAIN, EIGHT]},
    "thinking off": {"messages": [ASK, SIX], "chat_template_kwargs": {"enable_thinking": False}},
    "tools": {"messages": [ASK, CALL, RESULT, SIX], "tools": TOOLS},
}

PEER = """
import datetime, json, sys, tempfile
import datasets, jinja2, transformers, trl
from transformers.utils import chat_template_utils

class FixedDate(datetime.datetime):
    now = classmethod(lambda cls: cls(2024, 7, 26))

chat_template_utils.datetime = FixedDate
datasets.disable_progress_bars()
options = dict(output_dir=tempfile.mkdtemp(dir=sys.argv[1]), use_cpu=True, bf16=False, report_to=[])

def prepared(trainer, config, row, **more):
    data, args = datasets.Dataset.from_list([row]), config(max_length=None, **options)
    return trainer(model, args=args, train_dataset=data, processing_class=tokenizer, **more).train_dataset[0]

def sides(prompt, answers, extras):
    kwargs = {"tools": extras.get("tools"), **extras.get("chat_template_kwargs", {})}
    whole = [tokenizer.apply_chat_template([*prompt, a], return_dict=False, **kwargs) for a in answers]
    extras = {key: json.dumps(value) if key == "tools" else value for key, value in extras.items()}
    if len(answers) == 1:
        row = prepared(trl.SFTTrainer, trl.SFTConfig, {"prompt": prompt, "completion": answers, **extras})
        found = [(row["input_ids"], row["labels"].count(-100))]
    else:
        row = {"prompt": prompt, "chosen": answers[:1], "rejected": answers[1:], **extras}
        row = prepared(trl.DPOTrainer, trl.DPOConfig, row, ref_model=reference)
        shared = row["prompt_ids"]
        found = [(shared + row[side], len(shared)) for side in ("chosen_ids", "rejected_ids")]
    assert [tokens for tokens, _ in found] == whole, "TRL's tokens are not those of apply_chat_template"
    return found

results = {}
for folder, cases in json.load(sys.stdin).items():
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)
    model, reference = (transformers.LlamaForCausalLM(config) for _ in range(2))
    for case, examples in cases.items():
        try:
            results[f"{folder} {case}"] = [side for example in examples for side in sides(*example)]
        except (TypeError, jinja2.TemplateError) as error:
            results[f"{folder} {case}"] = str(error)
json.dump(results, open(sys.argv[1] + "/results.json", "w"))
"""

type Side = tuple[list[int], int]  # a chat's tokens, and how many come before the trained ones


def save_tokenizer(template: Path, source: Path, folder: Path) -> None:
    tokenizer, text = load_tokenizer(source), template.read_text("utf-8")
    tokenizer.add_tokens(sorted(set(re.findall(SPECIAL, text))), special_tokens=True)
    tokenizer.chat_template, tokenizer.eos_token = text, "<|endoftext|>"
    tokenizer.save_pretrained(folder)


def cases() -> dict[str, tuple[dict, list]]:
    """By name, a row for Stepwell, and the prompt, answers and other columns of each example for TRL."""
    found = {}
    for name, row in CHATS.items():
        extras = {key: value for key, value in row.items() if key != "messages"}
        chat = [{key: value for key, value in each.items() if key != "weight"} for each in row["messages"]]
        trained = [
            n for n, each in enumerate(row["messages"]) if each.get("weight", each["role"] == "assistant")
        ]
        found[f"SFT, {name}"] = row, [(chat[:n], [chat[n]], extras) for n in trained]
        pair = {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": [WRONG], **extras}
        found[f"DPO, {name}"] = pair, [(chat[:-1], [chat[-1], WRONG], extras)]
    return found


def our_sides(tokenizer, row: dict, file: Path) -> list[Side] | str:
    """Tokenize a row, and give each trained turn as an example of its own. A refusal gives its message."""
    file.write_text(json.dumps(row))
    encoder, sides = RowEncoder(tokenizer, Reading(one_pass=True), pairs="chosen" in row), []
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            examples = list(encoder.encode_chats([str(file)], RowStats("train")))
    except UsageError as error:
        return str(error).rpartition("line 1: ")[2]
    for prompt, *answers in (example.parts for example in examples):
        for answer in map(np.array, answers):
            tokens = [*prompt, *np.maximum(answer, ~answer).tolist()]
            edges = len(prompt) + np.flatnonzero(np.diff(answer >= 0, prepend=False, append=False))
            sides += [(tokens[:end], int(start)) for start, end in edges.reshape(-1, 2)]
    return sides


def difference(ours: list[Side] | str, theirs: list[Side] | str, row: dict, tokenizer) -> str | None:
    """Name the documented difference between the two, or give None if there is another."""
    if isinstance(theirs, str):
        return "both refuse" if isinstance(ours, str) else None
    pieces = ["Be brief.", "Add 3 to 3.", "Multiply"]
    texts = [tokenizer.decode(tokens) for tokens, _ in theirs]
    lost = [piece for piece in pieces if piece in json.dumps(row) and piece not in texts[0]]
    if isinstance(ours, str):
        is_lost = lost or ("tool_calls" in json.dumps(row) and '"a"' not in texts[-1])
        return "refused: the template drops tools or calls" if is_lost and "leaves out" in ours else None
    if [tokens for tokens, _ in ours] != [tokens for tokens, _ in theirs]:
        is_restored = lost and all(piece in tokenizer.decode(ours[0][0]) for piece in lost)
        kind = "system prompt" if lost == ["Be brief."] else "reasoning"
        return f"the {kind} is restored" if is_restored else None
    pairs = zip(ours, theirs, strict=True)
    extra = {
        tokenizer.decode(tokens[other:start]) if other <= start else None
        for (tokens, start), (_, other) in pairs
    }
    if extra == {""}:
        return "same"
    if all(text is not None and not text.strip() for text in extra):
        return "line breaks before the answer are not trained"
    is_empty_thought = all(
        text is not None and re.fullmatch(r"(<think>)?\s*(</think>)?\s*", text) for text in extra
    )
    return "the empty thought is not trained" if is_empty_thought else None


def shown(sides: list[Side] | str, tokenizer) -> object:
    if isinstance(sides, str):
        return sides
    return [(tokenizer.decode(tokens[:at])[-80:], tokenizer.decode(tokens[at:])) for tokens, at in sides]


def main() -> None:
    from huggingface_hub import snapshot_download

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer_python")
    parser.add_argument("templates", nargs="*", type=Path, default=sorted(TEMPLATES.glob("*.jinja")))
    args = parser.parse_args()
    if not args.templates:
        parser.error(f"name some templates: {TEMPLATES} has none")
    source = Path(snapshot_download(str(DpoConfig.model), allow_patterns="*.json"))
    tally: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        folders = {template: Path(scratch, template.stem) for template in args.templates}
        for template, folder in folders.items():
            save_tokenizer(template, source, folder)
        jobs = {str(folder): {name: case[1] for name, case in cases().items()} for folder in folders.values()}
        offline = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "TRANSFORMERS_VERBOSITY": "error",
        }
        command = [args.peer_python, "-c", PEER, scratch]
        subprocess.run(command, input=json.dumps(jobs), text=True, env=offline, check=True)
        results = json.loads(Path(scratch, "results.json").read_text())
        for folder in folders.values():
            tokenizer = load_tokenizer(folder)
            for name, (row, _) in cases().items():
                ours, theirs = our_sides(tokenizer, row, folder / "row"), results[f"{folder} {name}"]
                tally[found := difference(ours, theirs, row, tokenizer) or "UNEXPLAINED"] += 1
                if found != "same":
                    print(f"{folder.name}, {name}: {found}")
                if found == "UNEXPLAINED":
                    print(f"  Stepwell: {shown(ours, tokenizer)}\n  TRL: {shown(theirs, tokenizer)}")
    print("", *(f"{count:4} {kind}" for kind, count in tally.most_common()), sep="\n")
    sys.exit("UNEXPLAINED" in tally)


if __name__ == "__main__":
    main()
