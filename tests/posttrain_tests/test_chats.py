"""Every piece of a row is in the tokens or accounted for: reasoning, tools, flags, many turns and mixes."""

import json
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from executor import UsageError
from posttrain import Holdout, Reading, tokenize
from posttrain.data import cache_writer
from posttrain.data.chat import ChatTemplate, load_tokenizer
from posttrain.data.prompts import read_prompts
from posttrain.data.templates import NAMED_TEMPLATES
from posttrain.data.token_cache import describe, open_datasets, read_metadata
from posttrain.data.tokenization import RowEncoder
from posttrain.objectives.scores import Objectives
from posttrain.planning.bin_packing import Shape
from posttrain.planning.packing import pack
from tests.posttrain_tests.tiny import CHATML, build_tiny_model, tiny_pairs, write_rows

WITH_TOOLS = NAMED_TEMPLATES["chatml_tools"].template
END = "<|im_end|>\n"
# As DeepSeek-R1's does, it deletes all reasoning, and opens a thought at inference.
FORGETFUL = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "assistant\n{% endif", "assistant\n<think>\n{% endif"
)
# As Mistral's does, it prints the system prompt only while the user has the last turn.
LAST_TURN_ONLY = CHATML.replace(
    "in messages", "in messages if m.role != 'system' or messages[-1].role == 'user'"
)
NO_SYSTEM = CHATML.replace("in messages", "in messages if m.role != 'system'")


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, AGAIN = turn("user", "red?"), turn("user", "blue?")
CAT, DOG = turn("assistant", "cat"), turn("assistant", "dog")
FUNCTION = {"name": "times", "parameters": {"type": "object", "properties": {"a": {"minimum": 1}}}}
ARGUMENTS = {"a": 2, "b": 0.5, "c": "7", "d": True}
CALL = {"name": "times", "arguments": ARGUMENTS}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = build_tiny_model(tmp_path_factory.mktemp("model"), special_tokens=["<think>", "</think>"])
    return load_tokenizer(Path(folder))


@pytest.fixture
def build(tmp_path, tokenizer):
    """Tokenizes datasets, each of rows or a file's bytes. Gives the result, with the training set's texts."""
    folders = (tmp_path / str(n) for n in count())

    def marked(example, answer):
        scored = np.zeros(len(answer), bool)
        scored[example.is_scored] = True
        runs = np.split(answer, np.flatnonzero(np.diff(scored)) + 1)
        texts = (
            f"[[{tokenizer.decode(run)}]]" if n % 2 == 0 else tokenizer.decode(run)
            for n, run in enumerate(runs)
        )
        return tokenizer.decode(example.prompt) + "".join(texts)

    def build(*datasets, pairs=False, weights=(), split=False, **reading):
        (out := next(folders)).mkdir()
        files = [out / f"data-{n}" for n in range(len(datasets))]
        for file, rows in zip(files, datasets, strict=True):
            file.write_bytes(rows) if isinstance(rows, bytes) else write_rows(file, rows)
        val = {} if split else {"val": [write_rows(out / "val", tiny_pairs(1, seed=99))]}
        encoder = RowEncoder(tokenizer, Reading(**{"one_pass": True, "max_length": 10**5} | reading), pairs)
        train = [[str(file)] for file in files]
        result = cache_writer.write_training_cache(out, encoder, train, val, Holdout(), weights)
        examples = open_datasets(out)["train"]
        texts = [marked(examples[n], answer) for n in range(len(examples)) for answer in examples[n].answers]
        return result | {"texts": texts, "train": examples, "folder": out}

    return build


@pytest.mark.parametrize("template", [CHATML, FORGETFUL], ids=["prints all", "deletes reasoning"])
@pytest.mark.parametrize(
    "row",
    [
        *({"messages": [ASK, CAT | {key: "sun"}]} for key in ("reasoning_content", "thinking", "reasoning")),
        {"messages": [ASK, turn("assistant", "<think>\nsun\n</think>\n\ncat")]},
        {
            "messages": [
                ASK,
                turn("assistant", [{"type": "thinking", "thinking": "sun"}, {"type": "text", "text": "cat"}]),
            ]
        },
        {"question": "red?", "reasoning": "sun", "answer": "cat"},
    ],
)
def test_reasoning_is_trained_after_the_prompt_of_inference(build, tokenizer, template, row):
    asking = tokenizer.apply_chat_template(
        [ASK], chat_template=template, add_generation_prompt=True, tokenize=False
    )
    written = f"<think>\nsun\n</think>\n\ncat{END}".removeprefix("<think>\n" if template == FORGETFUL else "")
    assert build([row], chat_template=template)["texts"] == [f"{asking}[[{written}]]"]


def test_a_system_prompt_that_only_inference_prints_is_trained_with(build):
    rows = [{"messages": [turn("system", "sun"), ASK, CAT]}]
    assert build(rows, chat_template=LAST_TURN_ONLY)["texts"] == build(rows)["texts"]


@pytest.mark.parametrize(
    ("template", "row", "piece"),
    [
        (NO_SYSTEM, {"system": "red?", "messages": [ASK, CAT]}, "the system prompt"),
        (CHATML, {"messages": [ASK, CAT], "tools": [FUNCTION]}, "the tool definitions.*chatml_tools"),
        (CHATML, {"messages": [ASK, CAT | {"tool_calls": [CALL]}]}, "a tool call"),
        (CHATML, {"messages": [ASK, CAT | {"tool_calls": [CALL], "weight": 0}, AGAIN, DOG]}, "a tool call"),
    ],
)
def test_what_a_template_always_drops_is_refused_by_name(build, template, row, piece):
    with pytest.raises(UsageError, match=f"leaves out {piece}"):
        build([row], chat_template=template)


OPENAI = {
    "tools": [{"type": "function", "function": FUNCTION}],
    "messages": [ASK, turn("assistant", None, tool_calls=[{"function": CALL}]), turn("tool", "sun"), CAT],
}
OTHER_CALL = turn("assistant", "", tool_calls=[{"function": {"name": "f", "arguments": {"z": 1}}}])
CALLS_AS_TEXT = [{"function": CALL | {"arguments": json.dumps(ARGUMENTS)}}]
TOOL_FORMS = {
    "arguments as text": [
        OPENAI
        | {"messages": [ASK, {"role": "assistant", "tool_calls": CALLS_AS_TEXT}, *OPENAI["messages"][2:]]}
    ],
    "functions": [
        {
            "functions": [FUNCTION],
            "messages": [ASK, {"role": "assistant", "function_call": CALL}, turn("function", "sun"), CAT],
        }
    ],
    "sharegpt": [
        {
            "tools": json.dumps([FUNCTION]),
            "conversations": [
                {"from": speaker, "value": said}
                for speaker, said in [
                    ("human", "red?"),
                    ("function_call", json.dumps(CALL)),
                    ("observation", "sun"),
                    ("gpt", "cat"),
                ]
            ],
        }
    ],
    "prompt and completion": [
        {"tools": OPENAI["tools"], "prompt": [ASK], "completion": OPENAI["messages"][1:]}
    ],
    "csv": pd.DataFrame([OPENAI]).to_csv().encode(),
    "parquet": pd.DataFrame([OPENAI, OPENAI | {"messages": [AGAIN, OTHER_CALL]}]).to_parquet(),
}


@pytest.mark.parametrize("form", TOOL_FORMS)
def test_tools_calls_and_results_give_the_same_tokens_in_every_form(build, form):
    [text] = build([OPENAI], chat_template=WITH_TOOLS)["texts"]
    assert json.dumps(OPENAI["tools"][0]) in text.partition("[[")[0]
    assert f"[[<tool_call>\n{json.dumps(CALL)}\n</tool_call>{END}]]" in text
    assert text.endswith(f"sun\n</tool_response>{END}<|im_start|>assistant\n[[cat{END}]]")
    assert build(TOOL_FORMS[form], chat_template=WITH_TOOLS)["texts"][0] == text


def test_a_prompt_for_generation_keeps_its_tools(build, tokenizer, tmp_path):
    row = OPENAI | {"messages": [ASK, CAT]}
    [prompt] = read_prompts([write_rows(tmp_path / "prompts", [row])])
    trained = build([row], chat_template=WITH_TOOLS)["train"][0]
    assert ChatTemplate(tokenizer, WITH_TOOLS).encode_prompt(prompt) == trained.prompt.tolist()


def test_template_variables_come_from_the_row_and_else_from_the_setting(build, capsys):
    rows = [{"messages": [ASK, CAT], "chat_template_kwargs": given} for given in ({"n": 1, "typo": 0}, None)]
    template = "{{ (n or 0) + 1 }}" + CHATML
    built = build(rows, chat_template=template, chat_template_kwargs={"n": 5})
    assert [text[0] for text in built["texts"]] == ["2", "6"]
    assert "Columns not used: chat_template_kwargs.typo" in capsys.readouterr().out
    with pytest.raises(UsageError, match="typo, which the chat template does not take"):
        build(rows, chat_template_kwargs={"typo": 1})


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"question": "red?", "context": "sun"}, "red?\n\nsun"),
        ({"prompt": "red?", "context": ["sun", "moon"]}, "red?\n\nsun\n\nmoon"),
        ({"instruction": "one", "question": "red?", "input": "two"}, "one\n\nred?\n\ntwo"),
        ({"prompt": "red? sun", "instruction": "red?", "input": "sun"}, "red? sun"),
        ({"question": "Is 42 red?", "context": "4"}, "Is 42 red?\n\n4"),
    ],
)
def test_a_context_is_in_the_users_turn_once(build, row, asked):
    assert f"user\n{asked}{END}" in build([row | {"answer": "cat"}])["texts"][0]


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_a_turn_that_the_template_cuts_by_its_content_is_refused(build, role, pairs):
    cutting = CHATML.replace("m.content", f"(m.content.split('###')[0] if m.role == '{role}' else m.content)")
    # Every turn says the same, so the text that one loses is still in the others.
    chat = [turn(each, "red ### blue") for each in ("system", "user", "assistant")]
    rows = [{"messages": chat[:2], "chosen": chat[2:], "rejected": [DOG]}, *tiny_pairs(1)]
    built = build(rows, pairs=pairs, chat_template=cutting, max_dropped=1)
    assert (len(built["train"]), built["dropped"]) == (1, {"lost_in_template": 1})
    chat = [turn(each, f"{each} ### blue") for each in ("system", "user", "assistant")]
    rows[0] |= {"messages": chat[:2], "chosen": chat[2:]}
    with pytest.raises(UsageError, match=f"leaves out part of the {role}'s turn that begins '{role} ###"):
        build(rows, pairs=pairs, chat_template=cutting)


@pytest.mark.parametrize(
    "printed",
    [
        "(m.content | trim)",
        "(m.content | tojson)",
        "m.content.replace('\\n\\n', '\\n')",
        "m.content.replace('/no_think', '')",
        "m.content.split('</thought>')[-1]",
    ],
)
def test_whitespace_escaping_switches_and_past_reasoning_are_no_loss(build, printed):
    asked = turn("user", ' "red"\n\n/no_think é? ')
    chat = [asked, turn("assistant", "<thought>sun</thought> dog", weight=0), AGAIN, CAT]
    assert build([{"messages": chat}], chat_template=CHATML.replace("m.content", printed))["dropped"] == {}


def test_turns_and_flags_that_cannot_be_trained_are_named(build, capsys):
    build([{"messages": [ASK | {"train": True}, CAT, AGAIN | {"train": False}]}])
    assert (
        "used: messages.train of a user's turn, turns after a chat's last answer" in capsys.readouterr().out
    )


def test_flags_on_a_pairs_turns_are_honoured_or_named(build, capsys):
    flags = [({"train": False}, {}), ({"weight": 2}, {}), ({"label": True}, {"label": False})]
    rows = [{"chosen": [ASK, CAT | good], "rejected": [ASK, DOG | bad]} for good, bad in flags]
    built = build(rows, pairs=True, max_dropped=1)
    assert (built["pairs"], built["dropped"]) == (1, {"labelled_false": 1, "unsupported_content": 1})
    assert "not used: the flag on a rejected answer" in capsys.readouterr().out


@pytest.mark.parametrize("pairs", [False, True])
def test_a_row_of_weight_0_is_left_out(build, pairs):
    built = build([row | {"weight": n} for n, row in enumerate(tiny_pairs(2))], pairs=pairs)
    assert (len(built["train"]), built["dropped"]) == (1, {"labelled_false": 1})


def test_a_placeholder_for_a_picture_is_refused_but_text_about_tags_is_not(build):
    texts = [
        "<image>\nred?",
        "red <image> blue?",
        "<video>red?",
        "`<image>`?",
        "<image>red</image>",
        "a <video>?",
    ]
    rows = [{"prompt": text, "completion": "cat"} for text in texts]
    assert build(rows[:3] + rows[5:], max_dropped=1)["dropped"] == {"unsupported_content": 3}
    assert build(rows[3:])["dropped"] == build(rows, columns={"images": ""})["dropped"] == {}


def test_what_was_dropped_or_not_used_is_a_warning_that_cutoff_does_not_compare(build):
    rows = [{"messages": [ASK, CAT], "source": "x"}, {"messages": [ASK, DOG], "train": False}]
    expected = ["train: not used: source", "val: not used: rejected", "train: dropped 1 labelled_false"]
    assert tokenize.warnings(build(rows)) == expected
    plain = build(tiny_pairs(2), pairs=True)
    assert tokenize.warnings(plain) == []
    assert build([tiny_pairs(1)[0] | {"id": 1}], pairs=True).keys() - plain.keys() == set(tokenize.notes)


def test_columns_that_were_not_used_are_named(build, capsys):
    build([{"messages": [ASK | {"mood": "calm"}, CAT], "answer": "4", "source": "x", "note": ""}])
    assert "Columns not used: answer, messages.mood, source\n" in capsys.readouterr().out


@pytest.mark.parametrize(("bad", "good"), [(False, True), (0, 1), ("FALSE", "TRUE"), ("0.0", "1.0")])
def test_answers_labelled_false_are_counted_and_never_trained(build, bad, good):
    rows = [
        {"prompt": "red?", "completion": text, "label": label}
        for text, label in [("dog", bad), ("cat", good)]
    ]
    built = build(rows, max_dropped=0)
    assert (built["texts"], built["dropped"]) == (
        build([{"messages": [ASK, CAT]}])["texts"],
        {"labelled_false": 1},
    )


def test_a_label_that_is_a_class_is_not_taken_for_a_verdict(build):
    rows = [{"prompt": f"red {n}?", "completion": "cat", "label": n} for n in range(3)]
    with pytest.raises(UsageError, match=r"columns\.label="):
        build(rows)
    assert build(rows, columns={"label": ""})["examples"] == 3


@pytest.mark.parametrize("flag", [{"weight": 0}, {"loss": False}, {"train": "false"}, {"loss_weight": 0.0}])
def test_a_flagged_turn_is_seen_but_not_trained(build, flag):
    [text] = build([{"messages": [ASK, DOG | flag, AGAIN, CAT]}])["texts"]
    assert "dog" in text.partition("[[")[0] and text.endswith(f"[[cat{END}]]")


@pytest.mark.parametrize("weight", [-1, "n/a"])
def test_a_weight_that_is_no_weight_is_refused(build, weight):
    for row in (
        {"messages": [ASK, CAT | {"weight": weight}]},
        {"messages": [ASK, CAT], "loss_weight": weight},
    ):
        with pytest.raises(UsageError, match="a weight is not true, false or a number of 0 or more"):
            build([row])


def test_the_weights_of_a_row_and_its_turns_multiply_the_loss(build):
    chat = [ASK, CAT, AGAIN, DOG, ASK, DOG | {"loss_weight": 0.25}]
    rows = [{"messages": [AGAIN, CAT]}, {"messages": chat, "loss_weight": 2}]
    built = build(rows)
    examples, weights = built["train"], np.array([1, 2, 0.5])
    assert [text.count("[[") for text in built["texts"]] == [1, 2, 1]
    assert examples.weights.tolist() == weights.tolist()
    assert examples.digest != build([rows[0], rows[1] | {"loss_weight": 3}])["train"].digest
    assert open_datasets(built["folder"])["val"].weights is None

    objective, logprobs, order = (
        Objectives().of("", examples),
        -np.array([[3.0], [5], [7]]),
        np.array([2, 0, 1]),
    )
    expected = pytest.approx((3 + 10 + 3.5) / examples.answer_lengths.sum())
    assert objective.loss(logprobs[order], objective.loss_inputs(order)).sum() == expected
    assert objective.metrics(order, logprobs[order])["loss"] == expected
    assert objective.eval_metrics(logprobs)["loss"] == expected


def test_an_answer_labelled_bad_is_never_trained_and_a_speakers_name_is_accounted_for(build, capsys):
    rows = [{"messages": [ASK | {"name": "Ann"}, CAT], "label": label} for label in ("good", "Bad", -1)]
    built = build(rows, max_dropped=1)
    assert (built["examples"], built["dropped"]) == (1, {"labelled_false": 1, "malformed": 1})
    assert "Columns not used: messages.name" in capsys.readouterr().out


def test_a_pair_can_be_left_out_but_not_weighted(build):
    flags = [{"train": False}, {"loss_weight": 0}, {"loss_weight": 0.5}, {"label": 0}]
    rows = [pair | flag for pair, flag in zip(tiny_pairs(4), flags, strict=True)]
    built = build(rows, pairs=True, max_dropped=1)
    assert (built["pairs"], built["dropped"]) == (1, {"labelled_false": 2, "unsupported_content": 1})


SCORED = [("bird", 5), ("dog", 2), ("cat", 10), ("sun", "N/A")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "red?", "completions": [{"response": text, "overall_score": n} for text, n in SCORED]},
        {"prompt": "red?", "generations": [text for text, _ in SCORED], "ratings": [n for _, n in SCORED]},
        {"chosen_messages": [ASK, CAT], "rejected_messages": [ASK, DOG]},
    ],
)
def test_scored_completions_are_the_best_against_the_worst(build, row):
    expected = build([{"prompt": "red?", "chosen": "cat", "rejected": "dog"}], pairs=True)["texts"]
    assert build([row], pairs=True)["texts"] == expected
    assert build([row])["texts"] == expected[:1]


def test_completions_of_equal_score_are_no_pair(build):
    with pytest.raises(UsageError, match="1 equal_scores"):
        build([{"prompt": "red?", "responses": ["cat", "dog"], "scores": [3, 3]}], pairs=True)


CHAT = [ASK, CAT, AGAIN, DOG | {"weight": 0}, ASK, DOG, AGAIN, turn("assistant", "sun " * 30)]


def test_one_pass_scores_the_same_tokens_in_the_same_contexts_as_one_for_each_turn(build):
    def scored(examples):
        [rows] = (each.rows for each in pack([examples[n] for n in range(len(examples))], [wide]))
        used = rows.answer_ids[0] >= 0
        return sorted(zip(rows.prefix_hashes[0][rows.sources[0][used]], rows.targets[0][used], strict=True))

    wide = Shape(1, 1024, 512, shared=False)
    once, each = (build([{"messages": CHAT}], one_pass=one_pass) for one_pass in (True, False))
    assert (once["examples"], each["examples"]) == (1, 3)
    assert scored(once["train"]) == scored(each["train"])
    assert describe(once["train"])["answer_tokens"] == describe(each["train"])["answer_tokens"]
    assert describe(once["train"])["length"]["max"] == describe(each["train"])["length"]["max"]
    assert read_metadata(once["folder"]) == read_metadata(each["folder"])


@pytest.mark.parametrize("overlong", ["drop", "truncate"])
def test_a_long_chat_keeps_the_turns_that_fit(build, overlong):
    limit = describe(build([{"messages": CHAT}])["train"])["length"]["max"] - 5
    once, each = (
        build([{"messages": CHAT}], one_pass=one_pass, max_length=limit, overlong=overlong, max_dropped=0.4)
        for one_pass in (True, False)
    )
    expected = ({"too_long": 1}, 0) if overlong == "drop" else ({}, 1)
    assert (once["dropped"], once["truncated"]) == (each["dropped"], each["truncated"]) == expected
    assert once["train"].answer_lengths.sum() == each["train"].answer_lengths.sum()


def test_turns_that_a_template_rewrites_in_history_are_examples_of_their_own(build):
    thinking = turn("assistant", "<think>\nsun\n</think>\n\ncat")
    first, second = build([{"messages": [ASK, thinking, AGAIN, thinking]}], chat_template=FORGETFUL)["texts"]
    assert first.count("sun") == second.count("sun") == 1 and second.count("cat") == 2


def test_every_answer_of_a_chat_is_trained_or_counted(build):
    built = build([{"messages": [ASK, CAT, AGAIN, turn("assistant", " "), ASK, DOG]}], max_dropped=1)
    assert (built["texts"][0].count("[["), built["dropped"]) == (2, {"empty_answer": 1})


def rows_of(word, size):
    return [{"prompt": f"{word} {n}?", "completion": word} for n in range(size)]


def test_a_list_is_concatenated_and_each_dataset_may_have_its_own_columns(build):
    renamed = [{"query": "dog 0?", "completion": "dog"}]
    joined = build(rows_of("cat", 2), renamed, columns={"prompt": "query"})
    assert joined["texts"] == build(rows_of("cat", 2) + rows_of("dog", 1))["texts"]
    with pytest.raises(UsageError, match=r"columns\.prompt is 'querry'"):
        build(rows_of("cat", 2), renamed, columns={"prompt": "querry"})
    with pytest.raises(UsageError, match=r"train \(2 of 2\) data, there is nothing usable"):
        build(rows_of("cat", 20), renamed)


def test_a_mix_has_its_shares_and_every_example_and_repeats_none_that_is_held_out(build, monkeypatch):
    monkeypatch.setattr(cache_writer, "_CHUNK_ROWS", 7)
    datasets = rows_of("cat", 20), rows_of("dog", 30)
    mixed, listed = build(*datasets, weights=[0.7, 0.3], split=True), build(*datasets, split=True)
    assert set(mixed["texts"]) == set(listed["texts"]) and mixed["fingerprints"] == listed["fingerprints"]
    cats = [text for text in mixed["texts"] if "cat" in text]
    assert len(cats) / len(mixed["texts"]) == pytest.approx(0.7, abs=0.01)
    assert np.ptp([cats.count(text) for text in cats]) <= 1
    with pytest.raises(UsageError, match="Raise the smallest weight"):
        build(*datasets, weights=[1, 1e-9])


@pytest.fixture
def public(build, public_data):
    def public(file, template=None, pairs=False):
        text = template and (public_data / "templates" / f"{template}.jinja").read_text("utf-8")
        return build((public_data / file).read_bytes(), pairs=pairs, chat_template=text)

    return public


THOUGHT = "Each has two, so 2 times 2.\n</think>\n\n4 wheels."


@pytest.mark.parametrize(
    ("name", "template", "pairs", "size", "first"),
    [
        ("reasoning_sft", "qwen3", False, 12, f"assistant\n[[<think>\n{THOUGHT}"),
        ("reasoning_dpo", "qwen3", True, 12, f"assistant\n[[<think>\n{THOUGHT}"),
        ("think_in_history_sft", "qwen3", False, 36, f"assistant\n[[<think>\n{THOUGHT}"),
        ("think_in_history_dpo", "qwen3", True, 12, f"assistant\n4 wheels.{END}<|im_start|>user"),
        ("think_in_answer", "deepseek_r1_distill", False, 12, f"<think>\n[[{THOUGHT}"),
        ("system_prompt", "mistral_7b_v0_3", False, 12, "[INST] Answer in very few words.\n\nHow many"),
        ("template_kwargs", "smollm3", False, 12, "Reasoning Mode: /no_think"),
        ("tool_calls", "qwen3", True, 12, '[[<tool_call>\n{"name": "times", "arguments": {"a": 2, "b": 2}}'),
        ("tool_calls", "qwen3", True, 12, '<tools>\n{"type": "function", "function": {"name": "times"'),
        ("context_column", None, False, 12, f"(room 2)\n\nThe atlas is on shelf 32.{END}"),
        ("labelled_answers", None, False, 6, f"3 bicycles have?{END}<|im_start|>assistant\n[[6 wheels."),
        ("turn_flags", None, False, 12, f"Try again.{END}<|im_start|>assistant\n[[4 wheels."),
        ("typed_part_value", None, False, 12, "[[4 wheels."),
        ("chat_beside_answer", None, False, 12, "[[Each has two, so 2 times 2. 4 wheels."),
        ("scored_completions", None, True, 12, "[[4 wheels."),
    ],
)
def test_the_shared_cases_give_their_right_values(public, name, template, pairs, size, first):
    built = public(f"../cases/rows/{name}.jsonl", template, pairs)
    assert len(built["train"]) == size and first in built["texts"][0]
    assert built["dropped"] == ({"labelled_false": 6} if name == "labelled_answers" else {})


@pytest.mark.parametrize("media", [{"images": ["1.png"]}, {"image": {"path": "1.png"}}, {"audio": "1.wav"}])
def test_pictures_and_sound_are_refused_unless_the_column_is_ignored(build, media):
    rows = [{"messages": [turn("user", "<image>red?"), CAT], **media}]
    with pytest.raises(UsageError, match=r"1 unsupported_content.*not supported"):
        build(rows)
    assert build(rows, columns={"images": ""})["examples"] == 1


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "llama3_1", "mistral_7b_v0_3"])
@pytest.mark.parametrize(
    ("name", "pairs", "size", "piece"),
    [
        ("openai_tool_calls", False, 10, "Get the current stock price"),
        ("question_context_sql", False, 64, "CREATE TABLE"),
        ("sharegpt_tool_pairs", True, 11, '"parameters"'),
    ],
)
def test_public_chats_tokenize(public, template, name, pairs, size, piece):
    built = public(f"chats/{name}.jsonl", template, pairs)
    assert (len(built["train"]), built["dropped"]) == (size, {})
    assert all(piece in text for text in built["texts"])
