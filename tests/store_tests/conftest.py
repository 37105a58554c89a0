import gc
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stepwell import cli
from tests.project import Finished


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def stepwell(capfd, monkeypatch):
    """Runs the command in this process."""

    def run(*arguments, status=0):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["stepwell", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        finished = Finished(exit.value.code, *capfd.readouterr())
        assert finished.status == status, finished
        return finished

    thresholds = gc.get_threshold()
    yield run
    gc.set_threshold(*thresholds)


@pytest.fixture
def disk(tmp_path):
    """A tmpfs in the mount namespace of a process that ends with the test, seen through /proc."""
    (point := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=2m none "$0" && echo mounted && read line'
    if not shutil.which("unshare"):
        pytest.skip("there is no unshare")
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, point]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("a mount namespace cannot be made here")
        yield Path(f"/proc/{holder.pid}/root{point}")
