import json
import tracemalloc
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from executor import UsageError
from posttrain import Holdout, Reading
from posttrain.data import cache_writer, json_reader, tokenization
from posttrain.data.chat import ChatTemplate, load_tokenizer
from posttrain.data.templates import NAMED_TEMPLATES
from posttrain.data.token_cache import describe, open_datasets
from posttrain.data.tokenization import RowEncoder
from tests.posttrain_tests.tiny import BOS, CHATML, EOS, TURN_END, build_tiny_model, tiny_pairs, write_rows

PAIR = {"prompt": "red cat\n\nblue", "chosen": "sun 月 please", "rejected": "moon"}
UNRELATED = tiny_pairs(1, seed=99)
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"

# As Qwen 3's does, it has a default system turn, and puts an empty thought before the last answer only.
THINKING = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if loop.last %}<think>\n\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
)
# Each with its count of BOS tokens, and what ends a turn.
TEMPLATES = {
    "chatml": (CHATML, 1, "<|im_end|>"),
    "named chatml": (NAMED_TEMPLATES["chatml"].template, 0, "<|im_end|>"),
    "llama3": (NAMED_TEMPLATES["llama3"].template, 1, "<|eot_id|>"),
    "gemma": (
        NAMED_TEMPLATES["gemma"].template.replace("message.content", "message.content | trim"),
        1,
        "<end_of_turn>",
    ),
    "qwen": (THINKING, 0, "<|im_end|>"),
    "named plain": (NAMED_TEMPLATES["plain"].template, 1, "</s>"),
    "no markers": (PLAIN, 0, "</s>"),
}


def turn(role, content):
    return {"role": role, "content": content}


ASKED = [turn("user", PAIR["prompt"])]
CHOSEN, REJECTED = turn("assistant", PAIR["chosen"]), turn("assistant", PAIR["rejected"])


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    special = [*NAMED_TEMPLATES["llama3"].special_tokens, *NAMED_TEMPLATES["gemma"].special_tokens]
    return load_tokenizer(Path(build_tiny_model(tmp_path_factory.mktemp("model"), special_tokens=special)))


@pytest.fixture
def build(tmp_path, tokenizer):
    """Tokenizes rows, or a file's bytes. Unless `val` is None, all of them stay in the training set."""
    folders = (tmp_path / str(n) for n in count())

    def build(rows, val=UNRELATED, holdout=None, pairs=True, **reading):
        out = next(folders)
        out.mkdir()
        if isinstance(rows, bytes):
            (out / "data").write_bytes(rows)
        else:
            write_rows(out / "data", rows)
        validation = {"val": [write_rows(out / "val", val)]} if val else {}
        encoder = RowEncoder(tokenizer, Reading(**reading), pairs)
        result = cache_writer.write_training_cache(
            out, encoder, [[str(out / "data")]], validation, holdout or Holdout()
        )
        return result, open_datasets(out)

    return build


@pytest.mark.parametrize("style", TEMPLATES)
@pytest.mark.parametrize(
    "earlier", [[], [turn("system", "一"), turn("user", "two"), turn("assistant", "三")]]
)
def test_tokens_are_those_of_the_chat_template_and_only_answers_are_scored(build, tokenizer, style, earlier):
    template, starts, ending = TEMPLATES[style]
    prompt = [*earlier, *ASKED]
    example = build([PAIR | {"prompt": prompt}], chat_template=template)[1]["train"][0]
    for answer, message in zip(example.answers, (CHOSEN, REJECTED), strict=True):
        whole = tokenizer.apply_chat_template([*prompt, message], chat_template=template)["input_ids"]
        assert [*example.prompt, *answer] == whole
        assert whole.count(BOS) == starts
        assert tokenizer.decode(answer).strip() == message["content"] + ending
    assert tokenizer.decode(ChatTemplate(tokenizer, template).stop_tokens()[0]) == ending


def test_a_space_that_merges_on_one_side_is_scored_on_both(build, tokenizer):
    example = build([{"prompt": "cat", "chosen": "dog", "rejected": "\t7"}], chat_template=PLAIN)[1]["train"][
        0
    ]
    assert [tokenizer.decode(answer) for answer in example.answers] == [" dog</s>", " \t7</s>"]


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(build, tokenizer):
    sets = build([PAIR], chat_template="{{ strftime_now('%Y') }}" + PLAIN)[1]
    assert tokenizer.decode(sets["train"][0].prompt).startswith("2024")


def said(speaker, message):
    return {"from": speaker, "value": message["content"]}


def in_parts(message):
    return message | {
        "content": [{"type": "text", "text": x} for x in (message["content"][:2], message["content"][2:])]
    }


SIDES = {"chosen": PAIR["chosen"], "rejected": "moon"}
HUMAN = f"\n\nHuman: {PAIR['prompt']}\n\nAssistant:"
SHAPES = {
    "instruction": {"instruction": "red cat", "input": "blue", **SIDES},
    "dolly": {"instruction": "red cat", "context": "blue", **SIDES},
    "no input": {"instruction": PAIR["prompt"], "input": "", **SIDES},
    "orca": {"system": "", "question": PAIR["prompt"], **SIDES},
    "chats": {"chosen": [*ASKED, CHOSEN], "rejected": [*ASKED, REJECTED]},
    "chats and prompt": {
        "prompt": PAIR["prompt"],
        "chosen": [*ASKED, CHOSEN],
        "rejected": [*ASKED, REJECTED],
    },
    "messages": {"prompt": ASKED, "chosen": [CHOSEN], "rejected": REJECTED},
    "parts": {
        "prompt": [in_parts(ASKED[0])],
        "chosen": [in_parts(CHOSEN)],
        "rejected": in_parts(REJECTED)["content"],
    },
    "sharegpt": {
        "conversations": [said("human", ASKED[0])],
        "chosen": said("gpt", CHOSEN),
        "rejected": said("gpt", REJECTED),
    },
    "openai": {
        "input": {"messages": ASKED, "tools": []},
        "preferred_output": [CHOSEN],
        "non_preferred_output": [REJECTED],
    },
    "hh": {side: f"{HUMAN} {text}" for side, text in SIDES.items()},
    "hh and prompt": {"prompt": HUMAN} | {side: f" {text}" for side, text in SIDES.items()},
    "hh whole and prompt": {"prompt": HUMAN} | {side: f"{HUMAN} {text}" for side, text in SIDES.items()},
    "hh whole and prompt spaced otherwise": {"prompt": "red cat blue"}
    | {side: f"{HUMAN} {text}" for side, text in SIDES.items()},
    "letter case": {name.title(): text for name, text in PAIR.items()} | {"system": None},
    "turn already ended": PAIR | {"chosen": PAIR["chosen"] + "<|im_end|>\n", "rejected": "moon</s>"},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_tokens(build, shape):
    assert build([SHAPES[shape]])[1]["train"].digest == build([PAIR])[1]["train"].digest


def test_earlier_turns_and_a_system_prompt_give_the_same_tokens_in_every_shape(build):
    earlier = [turn("system", "sun"), turn("user", "one"), turn("assistant", "two")]
    rows = [
        PAIR | {"prompt": earlier + ASKED},
        PAIR | {"system": "sun", "prompt": f"\n\nHuman: one\n\nAssistant: two{HUMAN}"},
        PAIR | {"system": "sun", "history": [["one", "two"]]},
        *(
            {
                "prompt": (earlier + ASKED)[:end],
                "chosen": [*(earlier + ASKED)[start:], CHOSEN],
                "rejected": [*(earlier + ASKED)[start:], REJECTED],
            }
            for end, start in [(4, 0), (4, 1), (4, 3), (2, 2), (1, 1)]
        ),
    ]
    assert len({build([row])[1]["train"].digest for row in rows}) == 1


def test_a_whole_chat_stays_as_it_is_beside_a_prompt_that_repeats_itself_or_holds_no_turns(build):
    prompt = [*ASKED, turn("assistant", "two"), *ASKED]
    chats = {"chosen": [*prompt, CHOSEN], "rejected": [*prompt, REJECTED]}
    rows = [chats, chats | {"prompt": prompt}, chats | {"prompt": ["cat", "dog"]}]
    assert len({build([row])[1]["train"].digest for row in rows}) == 1


def test_an_answer_that_reads_like_a_transcript_stays_an_answer(build, tokenizer):
    dialogue = "Human: one\n\nAssistant: two"
    assert tokenizer.decode(build([PAIR | {"chosen": dialogue}])[1]["train"][0].answers[0]).startswith(
        dialogue
    )


def test_columns_can_be_mapped_and_a_misspelt_one_is_not_passed_over(build):
    row = {"Asked For": PAIR["prompt"], "chosen": "moon", "rejected": PAIR["chosen"]}
    columns = {"prompt": "asked for", "chosen": "rejected", "rejected": "chosen"}
    assert build([row], columns=columns)[1]["train"].digest == build([PAIR])[1]["train"].digest
    with pytest.raises(UsageError, match=r"columns\.chosen is 'god'"):
        build([PAIR | {"good": "star"}], columns={"chosen": "god"})


@pytest.mark.parametrize(
    ("column", "own"), [("chosen", PAIR["chosen"]), ("messages", [*ASKED, CHOSEN])], ids=["answer", "chat"]
)
def test_a_mapped_column_wins_over_one_with_a_usual_name(build, column, own):
    row = {"prompt": PAIR["prompt"], "response": "star", "good": own}
    mapped = build([row], pairs=False, columns={column: "good"})[1]["train"]
    assert mapped.digest == build([PAIR], pairs=False)[1]["train"].digest


def test_fine_tuning_reads_its_own_shapes_and_the_chosen_side_of_pairs(build):
    rows = [
        PAIR,
        {"messages": [*ASKED, CHOSEN]},
        {"conversations": [said("human", ASKED[0]), said("gpt", CHOSEN)]},
        {"prompt": PAIR["prompt"], "completion": PAIR["chosen"]},
        {"instruction": "red cat", "input": "blue", "output": PAIR["chosen"]},
    ]
    pair = build([PAIR])[1]["train"][0]
    for row in rows:
        example = build([row], pairs=False)[1]["train"][0]
        np.testing.assert_equal([example.prompt, *example.answers], [pair.prompt, pair.answers[0]])


def test_fine_tuning_learns_every_answer_of_a_chat_and_holds_a_chat_out_whole(build, tokenizer):
    rows = [{"messages": [turn("user", f"cat {n}"), CHOSEN, *ASKED, REJECTED]} for n in range(10)]
    result, sets = build(rows, val=None, pairs=False)
    first, second = sets["val"][0], sets["val"][1]
    assert (result["examples"], len(sets["val"])) == (20, 2)
    assert tokenizer.decode(second.prompt).startswith(tokenizer.decode([*first.prompt, *first.answers[0]]))


def test_fine_tuning_does_not_learn_a_turn_of_weight_zero(build):
    row = {"system": "sun", "messages": [*ASKED, REJECTED | {"weight": 0}, *ASKED, CHOSEN | {"weight": 1}]}
    last = {"system": "sun", "prompt": [*ASKED, REJECTED, *ASKED], "completion": PAIR["chosen"]}
    assert build([row], pairs=False)[1]["train"].digest == build([last], pairs=False)[1]["train"].digest


def test_a_chat_is_not_learnt_without_the_tools_that_its_row_defines(build):
    rows = [PAIR | {"tools": tools} for tools in ([], "[]", "", [{"name": "f"}], '[{"name": "f"}]')]
    assert build(rows, max_dropped=1)[0]["dropped"] == {"lost_in_template": 2}


def test_a_training_prompt_is_known_with_space_around_it(build):
    val = [*UNRELATED, PAIR | {"prompt": f" {PAIR['prompt']}\n"}]
    assert build([PAIR], val=val)[0]["val_dropped"] == {"val": {"prompt_in_training": 1}}


def test_unusable_pairs_are_counted_by_reason(build):
    unusable = {
        "identical_answers": PAIR | {"chosen": "moon"},
        "empty_answer": PAIR | {"chosen": " \n"},
        "empty_prompt": PAIR | {"prompt": ""},
        "missing_field": PAIR | {"rejected": None},
        "malformed": PAIR | {"chosen": "\ud83d"},
        "too_long": PAIR | {"chosen": "cat " * 100},
        "unsupported_content": PAIR | {"prompt": [turn("user", [{"type": "image_url", "image_url": "x"}])]},
        "already_templated": PAIR | {"prompt": "<|im_start|>user\ncat"},
        "different_prompts": {"chosen": [*ASKED, CHOSEN], "rejected": [turn("user", "dog"), REJECTED]},
    }
    result, sets = build([PAIR, *unusable.values(), {}], max_length=64, max_dropped=1)
    assert (result["pairs"], result["dropped"]) == (1, dict.fromkeys(unusable, 1))
    assert len(sets["train"]) == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "nothing usable"),
        ([{"question": "a", "good": "b"}], "columns are question, good. The known formats"),
        (b"asked;good;bad\na;b;c\n", "line 2: its columns are asked, good, bad. The known formats"),
        ([PAIR | {"chosen": "cat " * 5000}], r"line 1: it has \d+ tokens and max_length is 4096"),
    ],
)
def test_bad_data_is_refused_with_its_cause(build, data, message):
    with pytest.raises(UsageError, match=message):
        build(data)


def test_dropping_a_large_share_fails_with_the_lengths_that_would_fit(build):
    rows = [PAIR | {"chosen": "cat " * count} for count in (1, 2, 50, 80)]
    examples = build(rows)[1]["train"]
    *_, enough, longest = examples.prompt_lengths + examples.answer_lengths.max(axis=1)
    with pytest.raises(
        UsageError, match=f"max_length={longest} would fit all, and max_length={enough} enough"
    ):
        build(rows, max_length=60)
    assert build(rows, max_length=int(enough))[0]["dropped"] == {"too_long": 1}


def test_truncating_cuts_the_ends_of_answers_and_never_a_prompt_or_a_whole_answer(build):
    long = PAIR | {"chosen": "cat " * 100}
    hopeless = [long | {"prompt": "dog " * 50}, long | {"rejected": "cat " * 101}]
    result, sets = build([long, *hopeless], overlong="truncate", max_length=64, max_dropped=1)
    cut, whole = sets["train"][0], build([long])[1]["train"][0]
    assert (result["pairs"], result["truncated"], result["dropped"]) == (1, 1, {"too_long": 2})
    expected = whole.prompt, whole.answers[0][: 64 - len(whole.prompt)], whole.answers[1]
    np.testing.assert_equal((cut.prompt, *cut.answers), expected)


def test_a_suite_scores_every_token_once_and_counts_its_bytes(tokenizer, tmp_path):
    text = "red 月亮, blue\n" * 20
    (tmp_path / "prose").write_text(text)
    suites = {
        "prose": [str(tmp_path / "prose")],
        "rows": [write_rows(tmp_path / "rows", [{"Text": text}, {"text": ""}])],
    }
    result = cache_writer.write_eval_cache(
        tmp_path, RowEncoder(tokenizer, Reading(50)), {}, suites, Holdout()
    )
    assert result["fingerprints"]["prose"] == result["fingerprints"]["rows"]
    for windows in open_datasets(tmp_path).values():
        assert windows.text_bytes == len(text.encode())
        assert {(*windows[n].prompt,) for n in range(len(windows))} == {(BOS,)}
        assert windows.answer_lengths.max() == 49
        assert tokenizer.decode(np.concatenate([windows[n].answers[0] for n in range(len(windows))])) == text


def test_memory_does_not_grow_with_the_file(tokenizer, tmp_path, monkeypatch):
    for module, name in [
        (cache_writer, "_CHUNK_ROWS"),
        (tokenization, "_BATCH_CHARACTERS"),
        (json_reader, "_CHUNK"),
    ]:
        monkeypatch.setattr(module, name, 200)

    def peak(size):
        out, encoder = tmp_path / str(size), RowEncoder(tokenizer, Reading())
        out.mkdir()
        (out / "data").write_text(json.dumps(tiny_pairs(size)))
        tracemalloc.start()
        cache_writer.write_training_cache(out, encoder, [[str(out / "data")]], {}, Holdout(max_pairs=10))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    small, large = peak(500), peak(1500)
    assert large - small < 1000 * 24


def test_the_split_keeps_a_prompt_on_one_side_and_ignores_the_order_of_rows(build, monkeypatch):
    monkeypatch.setattr(cache_writer, "_CHUNK_ROWS", 7)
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


def test_the_end_of_a_turn_is_a_stop_token(tokenizer):
    assert ChatTemplate(tokenizer).stop_tokens() == [TURN_END, EOS]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "chat_template=` to chatml"),
        (NAMED_TEMPLATES["gemma"].template, "lacks"),
        ("{{ a }}{% if %}", "not valid Jinja"),
    ],
    ids=["none", "foreign", "broken"],
)
def test_a_base_model_is_told_which_templates_it_can_have(tmp_path, template, message):
    with pytest.raises(UsageError, match=message):
        ChatTemplate(load_tokenizer(Path(build_tiny_model(tmp_path, template=None))), template)


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("polite_instructions.json", 1100),
        ("hh_helpful_500.jsonl", 500),
        ("sharegpt_en.json", 300),
        ("orca_openai_format.jsonl", 284),
        ("tulu3_messages.jsonl", 100),
    ],
)
def test_public_files_tokenize(build, public_data, name, rows):
    """This tokenizer takes several times as many tokens as a real one."""
    result, _ = build((public_data / "preferences" / name).read_bytes(), val=None, max_length=10**6)
    assert result["pairs"] + sum(result["dropped"].values()) == rows
    assert result["pairs"] > 0.95 * rows
