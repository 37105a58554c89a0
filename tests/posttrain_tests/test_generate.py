import json
import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from executor import Source
from posttrain import Sampling, generate
from posttrain.steps.generate import estimate_generate
from tests.posttrain_tests.stand_in import Context
from tests.posttrain_tests.tiny import build_tiny_model


def call_of(tmp_path, bench, count):
    base, other = (Source(build_tiny_model(tmp_path / f"model-{seed}", seed)) for seed in (0, 1))
    step = generate(base, other, [f"red {n}" + " cat" * (n % 9) for n in range(count)], sampling=Sampling(3))
    return step.function, bench.arguments(step)


def samples(finished):
    return json.loads((finished.path / "samples.json").read_bytes())


@pytest.mark.slow
def test_over_a_thousand_prompts_resume_with_the_same_answers(tmp_path, bench):
    call = call_of(tmp_path, bench, 1001)
    alone, stopped = (Context(tmp_path / str(restless), restless).run(*call) for restless in (False, True))
    assert (stopped.result, stopped.attempts) == ({"samples": 1001}, 16)
    assert samples(stopped) == samples(alone)


def test_the_estimate_grows_with_the_prompts_and_the_answers(tmp_path, bench):
    model = Source(build_tiny_model(tmp_path / "model"))
    (tmp_path / "prompts.txt").write_text("red cat\n" * 6400)

    def seconds(prompts, tokens):
        step = generate(model, model, prompts, sampling=Sampling(tokens))
        given = {name: bench.arguments(step)[name] for name in ("model", "prompts", "sampling", "compute")}
        return estimate_generate(Context.hardware, **given).seconds

    assert seconds(Source(tmp_path / "prompts.txt"), 64) == pytest.approx(
        100 * seconds(["red cat"] * 64, 64), 0.2
    )
    assert seconds(["red cat"], 128) > 1.5 * seconds(["red cat"], 64)


@pytest.mark.slow
def test_two_hosts_with_a_sharded_model_give_the_answers_of_one(tmp_path, bench):
    call = call_of(tmp_path, bench, 75)
    (tmp_path / "calls.pickle").write_bytes(pickle.dumps({"generate": call}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    with ExitStack() as stack:
        command = [sys.executable, "-m", "tests.posttrain_tests.gang_host", tmp_path]
        hosts = [subprocess.Popen([*command, rank, port], cwd=Path(__file__).parents[2]) for rank in "01"]
        for host in hosts:
            stack.callback(host.kill)
        assert [host.wait(400) for host in hosts] == [0, 0]
    alone, stopped = pickle.loads((tmp_path / "finished.pickle").read_bytes())["generate"]
    assert stopped.attempts == 2
    assert samples(alone) == samples(stopped) == samples(Context(tmp_path / "one").run(*call))
