"""`train_data` in whole experiments: its forms, its hashes, its preview, and models that could not stop."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from executor import Source, UsageError
from executor.api.config import override
from executor.identity.graph import Graph
from executor.plan import head_start
from posttrain import Lora, SftConfig, sft, tokenize
from posttrain.steps.inputs import check_can_stop
from tests.posttrain_tests.tiny import TURN_END, TURN_START, build_tiny_model, tiny_pairs, write_rows

MODEL = "example/model@" + "0" * 40
ASK, CAT = {"role": "user", "content": "red?"}, {"role": "assistant", "content": "cat"}
PLAIN = {"prompt": "red?", "completion": "cat"}


def identity(**config):
    graph = Graph()
    [hash] = graph.add([sft(SftConfig(model=MODEL, **config)).tokenize])
    return graph.nodes[hash].identity


@pytest.mark.parametrize(
    ("row", "version"),
    [
        (PLAIN, "1"),
        (PLAIN | {"id": 7, "source": "web"}, "1"),
        ({"instruction": "red?", "input": "sun", "output": "cat"}, "1"),
        ({"messages": [ASK, CAT]}, "1"),
        *((PLAIN | {column: "x"}, "2") for column in ("context", "label", "images", "system", "reasoning")),
        (PLAIN | {"completion": "<think>sun</think>cat"}, "2"),
        (PLAIN | {"chat_template_kwargs": {"enable_thinking": False}}, "2"),
        ({"messages": [ASK, CAT | {"reasoning_content": "sun"}]}, "2"),
        ({"messages": [ASK, CAT | {"loss": False}]}, "2"),
        (PLAIN | {"weight": 0}, "2"),
        (PLAIN | {"prompt": "<image>red?"}, "2"),
        ({"chosen": [ASK, CAT | {"weight": 0}], "rejected": [ASK, CAT]}, "2"),
        ({"messages": [ASK, CAT], "answer": "4"}, "2"),
        ({"messages": [ASK | {"role": "system"}, ASK, CAT]}, "2"),
    ],
)
def test_only_data_that_the_first_release_may_have_misread_has_a_new_version(tmp_path, row, version):
    plain, file = write_rows(tmp_path / "plain", [PLAIN]), write_rows(tmp_path / "rows", [PLAIN, row])
    assert identity(train_data=file)["version"] == version
    assert identity(train_data=plain, val_data=file)["version"] == version


def test_one_pass_is_in_the_hash_only_if_a_chat_may_have_several_answers(tmp_path):
    for turns, matters in [(1, False), (2, True)]:
        file = write_rows(tmp_path / "rows", [{"messages": [ASK, CAT] * turns}])
        assert (identity(train_data=file) != identity(train_data=file, one_pass=False)) == matters


def test_validating_on_longer_chats_does_not_train_again(tmp_path):
    model = build_tiny_model(tmp_path / "model")
    train = write_rows(tmp_path / "train", tiny_pairs(4))
    cores = []
    for turns in (1, 2):
        val = write_rows(tmp_path / str(turns), [{"messages": [ASK, CAT] * turns}])
        graph, step = Graph(), sft(SftConfig(model=model, train_data=train, val_data=val)).train
        [hash] = graph.add([step])

        def call(hash, _="", graph=graph):
            return graph.nodes[hash].identity, {}

        cores.append(head_start._without(call(hash), step.function.incidental(step.arguments), call))
    assert cores[0] == cores[1]


@pytest.mark.parametrize(("metric", "is_lost"), [("eval/val/loss", True), ("train/loss", False)])
def test_the_curve_of_a_validation_metric_depends_on_the_set(tmp_path, metric, is_lost):
    step = sft(SftConfig(model=MODEL, train_data=write_rows(tmp_path / "rows", [PLAIN]))).train
    assert ("data.validation.*" in step.function.curve_inputs(step.arguments, metric)) == is_lost


def test_two_spellings_of_one_mix_hash_alike(tmp_path):
    a, b = (write_rows(tmp_path / name, [PLAIN | {"completion": name}]) for name in "ab")
    typed = override(SftConfig, {"train_data": f"{{{b}: 3, {a}: 7}}"}).train_data
    assert identity(train_data={a: 0.7, b: 0.3}) == identity(train_data=typed) != identity(train_data=[a, b])
    assert identity(train_data=[Path(a)]) == identity(train_data={a: 2, b: 0}) == identity(train_data=a)
    assert override(SftConfig, {"train_data": f"[{a}, {b}]"}).train_data == [a, b]


def test_a_members_mix_replaces_that_of_the_base():
    base, member = {"train_data": {"a.csv": "1", "b.csv": "1"}}, {"train_data": {"b.csv": "2", "c.csv": "8"}}
    assert override(SftConfig, base, member).train_data == {"b.csv": 2, "c.csv": 8}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"train_data": 3}, "train_data must be a file, folder, glob or upstream step, not 3"),
        ({"train_data": [PLAIN]}, "Each item of train_data .* not a dict. Save the rows to a file"),
        ({"train_data": []}, "train_data is not set"),
        ({"train_data": {"train": "a.jsonl"}}, "The weight of 'train' in train_data must be a number"),
        ({"train_data": {"a": -1}}, "0 or more"),
        ({"train_data": {"a": 0}}, "above 0"),
        ({"train_data": "a", "val_data": ["b"]}, "val_data must be a file"),
    ],
)
def test_data_of_a_wrong_type_is_refused_when_the_graph_is_built(config, message):
    with pytest.raises(UsageError, match=message):
        identity(**config)


def test_the_step_itself_refuses_a_bare_path(tmp_path):
    with pytest.raises(UsageError, match="train must be a Source"):
        Graph().add([tokenize(Source(tmp_path), "a.jsonl")])


def test_lora_is_refused_if_the_model_never_learnt_the_token_that_ends_a_turn(bench, tmp_path):
    model = Path(build_tiny_model(tmp_path / "base"))
    weights = load_file(model / "model.safetensors")
    rows = weights["model.embed_tokens.weight"]
    rows[TURN_END] = rows[TURN_START] + np.float32(1e-3)
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})
    config = SftConfig(
        model=str(model), train_data=write_rows(tmp_path / "rows", tiny_pairs(8)), lm_eval=None
    )
    with pytest.raises(UsageError, match=r"end with <\|im_end\|>.*chat_template=plain.*adapter=null"):
        bench(sft(config).train)
    for fixed in (replace(config, chat_template="plain"), replace(config, adapter=None)):
        given = bench.arguments(sft(fixed).train)
        check_can_stop(model, given["data"], given["training"])


def test_a_chat_has_the_same_loss_in_one_pass_as_turn_by_turn(bench, config, tmp_path):
    def chat(pairs):
        turns = ((pair["prompt"], pair["chosen"]) for pair in pairs)
        return {"messages": [each for q, a in turns for each in (ASK | {"content": q}, CAT | {"content": a})]}

    train, val = (write_rows(tmp_path / str(n), [chat(tiny_pairs(2, seed=n))]) for n in range(2))
    shared = {"model": config.model, "train_data": train, "val_data": val, "lm_eval": None, "steps": 1}
    once, each = (
        bench(
            sft(SftConfig(**shared, adapter=Lora(rank=2), batch_size=size, one_pass=size == 1)).train
        ).history
        for size in (1, 2)
    )
    for name in ("train/loss", "train/grad_norm", "eval/val/loss"):
        ours, theirs = ([row[name] for row in history if name in row] for history in (once, each))
        assert ours and ours == pytest.approx(theirs, rel=1e-4)


def test_preview_marks_the_trained_tokens_of_a_matrix_files_mix_and_runs_nothing(project):
    build_tiny_model(project.folder / "model")
    write_rows(project.folder / "a.jsonl", [{"messages": [ASK, CAT, ASK, CAT], "source": "\x1b[2J"}])
    write_rows(
        project.folder / "b.v2.jsonl", [PLAIN | {"completion": "dog\x1b[2J"}, PLAIN | {"label": False}]
    )
    project.write(
        "sweep.yaml",
        """
        experiment: posttrain:sft
        base: {model: model, train_data: {a.jsonl: 0.7, b.v2.jsonl: 0.3}}
        matrix: {lr: [1e-4, 1e-5]}
        """,
    )
    shown = project.stepwell("preview", "sweep.yaml", "chat_template=plain").out
    assert "<s>User:\nred?\n\nAssistant:\n⟦cat</s>\n\n⟧User:\nred?\n\nAssistant:\n⟦cat</s>\n\n⟧" in shown
    assert "⟦dog\\x1b[2J</s>" in shown and shown.count("b.v2.jsonl, example 1") == 1
    assert "1 labelled_false" in shown and "Columns not used: source" in shown
    assert not list(project.folder.glob("**/records"))
