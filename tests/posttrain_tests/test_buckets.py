"""The whole pipeline with its store in a bucket."""

import json
from dataclasses import replace

import pytest

from executor import run
from posttrain import dpo


@pytest.mark.parametrize("service", ["bucket", pytest.param("gcs_bucket", marks=pytest.mark.slow)])
def test_checkpoints_and_exports_work_in_a_bucket(config, service, request, monkeypatch):
    monkeypatch.setenv("STEPWELL_CHECKPOINT_SECONDS", "0")
    store = request.getfixturevalue(service)
    finished = run(dpo(replace(config, steps=4, keep_every=2, checkpoint="step-2")), store=store)
    assert finished.export.url.startswith(store)
    assert json.loads((finished.export.path / "merged/config.json").read_text())["model_type"] == "llama"
    assert (finished.export.path / "adapter/adapter_model.safetensors").stat().st_size
    assert finished.eval.result["eval/val/loss"] != finished.eval.result["before"]["eval/val/loss"]
