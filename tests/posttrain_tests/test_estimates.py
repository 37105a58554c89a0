"""What the training steps say that they will take, as `--dry-run` shows it."""

import json
import shutil
from dataclasses import replace

import fsspec
import pytest

from executor import Hardware, Source, UsageError
from posttrain import dpo
from posttrain.steps.tokenize import expected_sets
from posttrain.steps.train import estimate_training
from tests.posttrain_tests import tiny
from tests.posttrain_tests.stand_in import Context, Finished


@pytest.fixture
def estimate(config, bench, tmp_path):
    """Of training a model of which there is only a config.json."""
    (tmp_path / "config.json").write_text(json.dumps(tiny.LLAMA_8B))
    model, tokens = Source(tmp_path).pinned_to("8b"), Finished(bench(dpo(config).tokenize).path)

    def of(hardware, data=tokens, **changes):
        given = dpo(replace(config, precision="bfloat16", **changes)).train.arguments
        return estimate_training(hardware, model, data, given["training"], given["compute"], None)

    of.tokens = tokens
    return of


def test_time_follows_the_steps_and_the_chips_and_memory_what_is_trained(estimate):
    one = Hardware("H100", "gpu", 1, 1, 80 * 10**9, 4e14, 2e14)
    eight, large = replace(one, chips=8), {"batch_size": 2048, "eval_every": 1000}
    assert estimate(one, steps=200).seconds == pytest.approx(2 * estimate(one, steps=100).seconds, rel=0.1)
    assert 6 < estimate(one, steps=50, **large).seconds / estimate(eight, steps=50, **large).seconds < 9
    assert 16e9 < estimate(one).memory < one.memory < estimate(one, adapter=None).memory
    assert estimate(eight, adapter=None).memory < one.memory


def test_a_quote_says_that_the_chips_do_not_divide_the_model(estimate):
    with pytest.raises(UsageError, match=r"4096, cannot be sharded over 6 chips.*such as 4"):
        estimate(Hardware("H100", "gpu", 6, 1, 80 * 10**9, 4e14, 2e14))


def test_tokens_in_a_bucket_give_the_quote_that_they_give_here(estimate, tmp_path):
    remote = Finished(f"memory://{tmp_path.name}/tokens")
    shutil.copytree(estimate.tokens.url, tmp_path / "tokens", ignore=shutil.ignore_patterns("tokens.bin"))
    fsspec.filesystem("memory").put(str(tmp_path / "tokens"), remote.url, recursive=True)
    tpu = Hardware("v5p-8", "tpu", 4, 1, 95 * 10**9, 2e14, 1e14)
    assert estimate(tpu, remote) == estimate(tpu)


def test_before_tokenizing_the_size_of_the_data_is_guessed_from_its_rows(config, estimate):
    guessed, real = expected_sets(dpo(config).tokenize), expected_sets(estimate.tokens)
    assert {name: each.size for name, each in guessed.items()} == {"train": 32, "val": 8}
    assert {name: each.size for name, each in real.items()} == {"train": 32, "val": 8}
    rough = estimate(Context.hardware, dpo(config).tokenize)
    assert 0.5 < rough.seconds / estimate(Context.hardware).seconds < 2


def test_a_dry_run_quotes_every_step_and_says_that_it_is_rough(project, config):
    project.write(
        "experiment.py",
        f"""
        from executor import Resources, main
        from posttrain import DpoConfig, Holdout, Lora, Sampling, dpo
        main(dpo, {config!r})
    """,
    )
    quotes = {step["function"]: step["quote"] for step in project.run("--dry-run", "--json").json["steps"]}
    assert all(quote["seconds"] is not None and quote["memory_needed"] for quote in quotes.values())
    assert quotes["train_dpo"]["rough"]
