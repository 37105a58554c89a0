import json
from itertools import count
from pathlib import Path

import pytest

from executor import UsageError
from posttrain import Holdout
from posttrain.data.build import build_cache
from posttrain.data.cache import describe, open_sets
from posttrain.data.chat import Chat
from tests.posttrain_tests.tiny import BOS, EOS, TURN_END, build_tiny_model, tiny_pairs, write_rows

PAIR = {"prompt": "red cat\n\nblue", "chosen": "sun 月 please", "rejected": "moon"}
UNRELATED = tiny_pairs(1, seed=99)
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


def turn(role, content):
    return {"role": role, "content": content}


ASKED = [turn("user", PAIR["prompt"])]
CHOSEN, REJECTED = turn("assistant", PAIR["chosen"]), turn("assistant", PAIR["rejected"])


@pytest.fixture(scope="module")
def chat(config):
    return Chat(Path(config.model))


@pytest.fixture
def build(tmp_path, chat):
    """Tokenizes rows, or a file's bytes. Unless `val` is None, all of them stay in the training set."""
    folders = (tmp_path / str(n) for n in count())

    def build(rows, val=UNRELATED, chat=chat, holdout=None, max_length=512):
        out = next(folders)
        out.mkdir()
        if isinstance(rows, bytes):
            (out / "data").write_bytes(rows)
        else:
            write_rows(out / "data", rows)
        validation = {"val": [write_rows(out / "val", val)]} if val else {}
        return build_cache(
            out, chat, [str(out / "data")], validation, holdout or Holdout(), max_length
        ), open_sets(out)

    return build


@pytest.mark.parametrize("template", [None, PLAIN])
def test_tokens_are_those_of_the_chat_template_and_only_answers_are_scored(build, config, template):
    chat = Chat(Path(config.model), template)
    prompt = [turn("system", "one"), turn("user", "two"), turn("assistant", "three"), *ASKED]
    example = build([PAIR | {"prompt": prompt}], chat=chat)[1]["train"][0]
    for answer, message in zip(example.answers, (CHOSEN, REJECTED), strict=True):
        whole = chat.tokenizer.apply_chat_template([*prompt, message], chat_template=template)["input_ids"]
        assert [*example.prompt, *answer] == whole
        assert whole.count(BOS) == (0 if template else 1)
        ending = "</s>" if template else "<|im_end|>"
        assert chat.tokenizer.decode(answer).strip() == message["content"] + ending


def test_a_space_that_merges_on_one_side_is_scored_on_both(build, config):
    chat = Chat(Path(config.model), PLAIN)
    example = build([{"prompt": "cat", "chosen": "dog", "rejected": "\t7"}], chat=chat)[1]["train"][0]
    assert [chat.tokenizer.decode(answer) for answer in example.answers] == [" dog</s>", " \t7</s>"]


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(build, config):
    chat = Chat(Path(config.model), "{{ strftime_now('%Y') }}" + PLAIN)
    assert chat.tokenizer.decode(build([PAIR], chat=chat)[1]["train"][0].prompt).startswith("2024")


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "red cat", "input": "blue", "chosen": PAIR["chosen"], "rejected": "moon"},
        {"instruction": PAIR["prompt"], "input": "", "chosen": PAIR["chosen"], "rejected": "moon"},
        {"chosen": [*ASKED, CHOSEN], "rejected": [*ASKED, REJECTED]},
        {"prompt": PAIR["prompt"], "chosen": [*ASKED, CHOSEN], "rejected": [*ASKED, REJECTED]},
        {"prompt": ASKED, "chosen": [CHOSEN], "rejected": REJECTED},
        {name.title(): text for name, text in PAIR.items()} | {"system": None},
    ],
)
def test_every_shape_gives_the_same_tokens(build, row):
    assert build([row])[1]["train"].digest() == build([PAIR])[1]["train"].digest()


def test_every_way_of_saving_json_gives_the_same_tokens(build):
    rows = [PAIR, PAIR | {"chosen": "1.50"}]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    texts = [
        json.dumps(rows),
        "\ufeff\n" + json.dumps(rows, indent=2).replace("\n", "\r\n"),
        "\ufeff" + "\r\n\r\n".join(lines),
        "\n".join(lines).replace('"1.50"', "1.50"),
    ]
    assert {build(text.encode())[1]["train"].digest() for text in texts} == {build(rows)[1]["train"].digest()}


def test_unusable_pairs_are_counted_by_reason(build):
    unusable = {
        "identical_answers": PAIR | {"chosen": "moon"},
        "empty_answer": PAIR | {"chosen": " \n"},
        "empty_prompt": PAIR | {"prompt": ""},
        "missing_field": PAIR | {"rejected": None},
        "malformed": PAIR | {"chosen": "\ud83d"},
        "too_long": PAIR | {"chosen": "cat " * 100},
        "different_prompts": {"chosen": [*ASKED, CHOSEN], "rejected": [turn("user", "dog"), REJECTED]},
    }
    result, sets = build([PAIR, *unusable.values()], max_length=64)
    assert (result["pairs"], result["dropped"]) == (1, dict.fromkeys(unusable, 1))
    assert len(sets["train"]) == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "0 usable pairs"),
        ([{"question": "a", "good": "b"}], "fields are question, good, and the shapes known"),
        ([PAIR | {"chosen": "cat " * 600}], r"line 1: it has \d+ tokens and max_length is 512"),
        (json.dumps(PAIR).encode() + b'\n\n{"prompt": \n', "data, line 3: not valid JSON"),
        (b'\n[\n{"a": 1},\n{"a" 1}]', "data, line 4: not valid JSON"),
        (json.dumps(PAIR).encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_data_is_refused_with_its_cause(build, data, message):
    with pytest.raises(UsageError, match=message):
        build(data)


def test_the_split_keeps_a_prompt_on_one_side_and_ignores_the_order_of_rows(build):
    rows = tiny_pairs(50)
    rows += [row | {"chosen": "star"} for row in rows]
    result, sets = build(rows, val=None)
    prompts = {
        name: {examples[n].prompt.tobytes() for n in range(len(examples))} for name, examples in sets.items()
    }
    assert (result["pairs"], len(sets["train"]), len(sets["val"])) == (100, 90, 10)
    assert not prompts["train"] & prompts["val"]
    assert build(rows[::-1], val=None)[0]["fingerprints"] == result["fingerprints"]


def test_a_fingerprint_follows_the_validation_pairs_alone(build):
    val = tiny_pairs(5, seed=1)
    first, same, other = (
        build(rows, val=val)[0]["fingerprints"]["val"]
        for rows, val in [([PAIR], val), (tiny_pairs(3), val[::-1]), ([PAIR], val[:4])]
    )
    assert first == same != other


def test_validation_loses_duplicates_and_training_prompts_unless_asked(build):
    val = [*tiny_pairs(2), *tiny_pairs(1), PAIR | {"chosen": "star"}]
    result, sets = build([PAIR], val=val)
    assert result["val_dropped"] == {"val": {"duplicate": 1, "prompt_in_training": 1}}
    assert len(sets["val"]) == 2
    assert (
        len(build([PAIR], val, holdout=Holdout(drop_duplicates=False, drop_seen_prompts=False))[1]["val"])
        == 4
    )
    with pytest.raises(UsageError, match="also in train_data"):
        build([PAIR], val=[PAIR])


def test_stats_count_the_tokens_of_the_cache(build):
    examples = build([PAIR])[1]["train"]
    prompt, chosen, rejected = len(examples[0].prompt), *map(len, examples[0].answers)
    stats = describe(examples)
    assert (stats["prompt_tokens"], stats["answer_tokens"]) == (prompt, chosen + rejected)
    assert stats["length"]["max"] == prompt + chosen


def test_the_end_of_a_turn_is_a_stop_token(chat):
    assert chat.stop_tokens() == [TURN_END, EOS]


def test_a_model_without_a_template_is_told_how_to_name_one(tmp_path):
    with pytest.raises(UsageError, match="chat_template="):
        Chat(Path(build_tiny_model(tmp_path, template=None)))


@pytest.mark.parametrize(
    ("name", "rows"), [("polite_instructions.json", 1100), ("tulu3_messages.jsonl", 100)]
)
def test_public_files_tokenize(build, public_data, name, rows):
    result, _ = build((public_data / "preferences" / name).read_bytes(), val=None, max_length=10**6)
    assert result["pairs"] + sum(result["dropped"].values()) == rows
    assert result["pairs"] > 0.95 * rows
