"""Handing out one machine's GPUs, and running a step in another Python."""

import site
import sys
import venv

import pytest

from executor import Resources
from executor.hardware.machine import gpu_ids
from executor.schedule.capacity import Task
from executor.schedule.machine import Machine


@pytest.mark.parametrize(
    ("wanted", "count"),
    [
        (Resources(), 0),
        (Resources(accelerator="H100"), 1),
        (Resources(accelerator="any"), 4),
        (Resources(accelerator=["L4:1", "h100:2"]), 2),
        (Resources(accelerator="A100:3"), 3),
        (Resources(accelerator="H100:8"), 4),
        (Resources(accelerator="H100:1", hosts=2), 2),
        (Resources(accelerator="v5p-8"), 4),
    ],
)
def test_a_request_gets_as_many_gpus_as_it_names(wanted, count):
    machine = Machine(8, 8, 1, gpus=tuple("4567"), gpu_kind="H100")
    assert machine.take(Task("a", (), wanted)).gpus == tuple("4567")[:count]


def test_no_two_steps_hold_one_gpu():
    machine = Machine(16, 16, 1, gpus=tuple("01234567"), gpu_kind="H100")
    places = [machine.take(Task(hash, (), Resources(accelerator="H100:1"))) for hash in "abcdefghi"]
    assert [place and place.gpus for place in places] == [*zip("01234567"), None]
    machine.release("c")
    assert not machine.take(pair := Task("pair", (), Resources(accelerator="H100:2")))
    machine.release("g")
    assert machine.take(pair).gpus == ("2", "6")


@pytest.mark.parametrize(
    ("visible", "named", "ids"),
    [("5, GPU-1f,-1,2", "H100:8", ("5", "GPU-1f")), ("", "H100", None), (None, "L4:2", ("0", "1"))],
)
def test_a_launch_stays_within_the_gpus_that_it_was_given(monkeypatch, visible, named, ids):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpu_ids(named) == ids


def test_members_run_side_by_side_and_a_warm_worker_lets_go_of_its_gpu(project):
    project.script("""
        import psutil
        @step(warm=True)
        def member(ctx, n: int):
            Path(f"hang-{n}").touch()
            wait_for(f"hang-{1 - n}")
            return [os.environ["CUDA_VISIBLE_DEVICES"], os.getpid(), os.path.exists(f"hang-{1 - n}")]
        @step
        def serve(ctx, members):
            return [os.environ["CUDA_VISIBLE_DEVICES"], [psutil.pid_exists(m.result[1]) for m in members]]
        @step
        def plain(ctx):
            return [os.environ["CUDA_VISIBLE_DEVICES"], os.environ["JAX_PLATFORMS"]]
        one = Resources(accelerator="H100:1")
        members = [member(n).options(name=f"m{n}", resources=one) for n in range(2)]
        main([serve(members).options(resources=one), plain()])
    """)
    results = project.run(CUDA_VISIBLE_DEVICES="3,6", JAX_PLATFORMS="", STEPWELL_WORKERS="3").column("result")
    assert [results[name][::2] for name in ("m0", "m1")] == [["3", True], ["6", True]]
    assert (results["serve"], results["plain"]) == (["3", [False, True]], ["", "cpu"])


def test_py_executable_runs_a_step_with_its_own_libraries(project, tmp_path):
    venv.create(other := tmp_path / "other", symlinks=True)
    libraries = other / "lib/python{}.{}/site-packages".format(*sys.version_info)
    (libraries / "rest.pth").write_text(site.getsitepackages()[0])
    (libraries / "pytest.py").write_text("OWNER = 'other'")
    project.script(f"""
        @step
        def which(ctx, n: int):
            import pytest
            return pytest.OWNER
        main([which(0).options(name="other", env={{"py_executable": "{other}/bin/python"}}),
              which(1).options(name="missing", env={{"py_executable": "no-such-python"}})])
    """)
    steps = project.run(status=1).steps
    assert steps["other"]["result"] == "other" and "no-such-python" in steps["missing"]["error"]
