"""Real Ray clusters for tests and fault runs, started through scripts/local_cluster.py."""

import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.project import PRELUDE, Project, until

SCRIPT = Path(__file__).parents[1] / "scripts" / "local_cluster.py"
CENTRAL, EAST = "us-central1", "us-east5"


@dataclass
class Cluster:
    folder: Path

    def command(self, *flags):
        subprocess.run([sys.executable, SCRIPT, self.folder, *map(str, flags)], check=True, timeout=300)

    def project(self, folder, settings="", store=None, region_settings=""):
        """A project on these clusters, with stores of its own. Its steps' notes come back to its folder."""
        project = Project(folder)
        toml = (self.folder / "stepwell.toml").read_text().replace('".cluster/', f'"{self.folder}/.cluster/')
        toml = toml.replace('"stores/', f'"{store or "stores"}/').replace(
            '/token"', f'/token"\n{region_settings}'
        )
        project.write("stepwell.toml", f"{settings}\n{toml}")
        project.prelude = PRELUDE.replace('"notes.txt"', repr(str(folder / "notes.txt"))).replace(
            "os.path.exists(name)", f"os.path.exists({str(folder)!r} + '/' + name)"
        )
        return project


@contextlib.contextmanager
def running_cluster(folder, *accelerators, env=None):
    command = [sys.executable, SCRIPT, folder, *(["--accelerators", *accelerators] if accelerators else [])]
    process = subprocess.Popen(command, env=os.environ | (env or {}))
    try:
        until(lambda: (folder / "stepwell.toml").exists() or process.poll() is not None, seconds=300)
        assert process.poll() is None
        yield Cluster(folder)
    finally:
        process.terminate()
        process.wait()
