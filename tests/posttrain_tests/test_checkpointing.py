"""Checkpoints in pieces, through a real attempt and a bucket."""

import threading
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from executor import run, step
from executor.store.ledger import Ledger
from posttrain.steps.inputs import small_files, trained_weights
from posttrain.train import checkpointing
from tests.project import until
from tests.store_tests.attempts import Attempt

STATE = {
    "weights": np.arange(600, dtype=np.float32).reshape(20, 30),
    "moment": np.arange(40).astype(jnp.bfloat16),
    "count": np.array(7, np.int32),
    "mask": np.array([True, False]),
    "empty": np.zeros((0, 3), np.float32),
}


def on_device(change=lambda values: values):
    return jax.tree.map(lambda values: jnp.array(change(values)), STATE)


@pytest.fixture
def ledger(bucket, monkeypatch):
    monkeypatch.setattr(checkpointing, "_PIECE_BYTES", 600)
    return Ledger.open(bucket)


def test_training_may_overwrite_its_state_while_the_pieces_are_written(ledger, monkeypatch):
    written, write = threading.Event(), checkpointing.write_safetensors
    monkeypatch.setattr(checkpointing, "_has_room_for_a_copy", lambda size: True)
    monkeypatch.setattr(
        checkpointing, "write_safetensors", lambda *a, **k: written.wait(60) and write(*a, **k)
    )
    first, state = Attempt(ledger, checkpoint_seconds=0), on_device()
    with first.ctx.checkpoint(1) as folder:
        checkpointing.save(first.ctx, state, folder)
    jax.jit(lambda tree: jax.tree.map(jnp.zeros_like, tree), donate_argnums=0, keep_unused=True)(state)
    assert first.saved_steps == []
    written.set()
    until(lambda: first.ctx.checkpoint_due)
    loaded = checkpointing.load(on_device(np.zeros_like), Attempt(ledger).ctx.last_checkpoint)
    for name, values in STATE.items():
        np.testing.assert_array_equal(loaded[name], values, strict=True)


def test_a_host_fetches_only_the_pieces_that_hold_its_rows(ledger, monkeypatch):
    first = Attempt(ledger)
    with first.ctx.checkpoint(1) as folder:
        checkpointing.save(first.ctx, {"weights": on_device()["weights"]}, folder)
    assert first.saved_steps == [1]
    rows, fetched, fetch = (slice(10, 20), slice(None)), [], type(ledger.files).fetch
    monkeypatch.setattr(ledger.files, "fetch", lambda *it: fetched.extend(it[1]) or fetch(ledger.files, *it))
    second_host = SimpleNamespace(addressable_devices_indices_map=lambda shape: {"device": rows})
    like = type("Array", (), {"shape": (20, 30), "ndim": 2, "dtype": "f4", "delete": lambda self: None})()
    like.sharding = second_host
    monkeypatch.setattr(jax, "make_array_from_callback", lambda shape, sharding, read: read(rows))
    loaded = checkpointing.load({"weights": like}, Attempt(ledger).ctx.last_checkpoint)
    np.testing.assert_array_equal(loaded["weights"], STATE["weights"][10:])
    assert fetched == ["state-0.json", "state-0-00002.safetensors", "state-0-00003.safetensors"]


@step(version="1")
def trained(ctx):
    for folder in (ctx.out, ctx.out / "checkpoints" / "best"):
        for name in ("model.safetensors", "state-0-00000.safetensors", "profile.json"):
            ctx.write_in_background(folder / name, lambda path: path.write_text(path.name))


@pytest.mark.slow
def test_later_steps_fetch_no_optimizer_state_and_only_the_weights_that_they_use(bucket):
    output = run(trained(), store=bucket)

    def weights(folder):
        return [str(path.relative_to(folder)) for path in folder.rglob("*.safetensors")]

    assert weights(small_files(output)) == []
    assert weights(trained_weights(output, None)) == ["model.safetensors"]
    assert weights(trained_weights(output, "best").parents[1]) == ["checkpoints/best/model.safetensors"]
