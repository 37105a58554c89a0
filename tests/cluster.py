"""Real Ray clusters for tests and fault runs, started through scripts/local_cluster.py."""

import contextlib
import os
import re
import shutil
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

    def slurm(self, *argv):
        """Run one of Slurm's commands on this cluster, and return the words that it prints."""
        env = os.environ | {"SLURM_CONF": str(self.folder / "slurm.conf")}
        return subprocess.check_output(argv, env=env, text=True, timeout=120).split()

    def preempt_slurm(self, *flags):
        """Submit a job of higher priority that needs whole nodes."""
        urgent = ["--partition=urgent", "--exclusive", "--output=/dev/null", "--job-name=urgent"]
        self.slurm("sbatch", *urgent, *flags, "--wrap=true")

    def project(self, folder, settings="", store=None, region_settings=""):
        """A project on these clusters, with stores of its own. Its steps' notes come back to its folder."""
        project = Project(folder)
        toml = (self.folder / "stepwell.toml").read_text().replace('".cluster/', f'"{self.folder}/.cluster/')
        toml = toml.replace('"slurm.conf"', f'"{self.folder}/slurm.conf"')
        toml = toml.replace('"stores/', f'"{store or "stores"}/')
        toml = re.sub(r"\[regions\..*\]", lambda heading: f"{heading[0]}\n{region_settings}", toml)
        project.write("stepwell.toml", f"{settings}\n{toml}")
        project.prelude = PRELUDE.replace('"notes.txt"', repr(str(folder / "notes.txt"))).replace(
            "os.path.exists(name)", f"os.path.exists({str(folder)!r} + '/' + name)"
        )
        return project


def has_slurm():
    return bool(shutil.which("sbatch")) and os.geteuid() == 0


@contextlib.contextmanager
def running_cluster(folder, *accelerators, env=None, flags=()):
    command = [
        sys.executable,
        SCRIPT,
        folder,
        *flags,
        *(["--accelerators", *accelerators] if accelerators else []),
    ]
    process = subprocess.Popen(command, env=os.environ | (env or {}))
    try:
        until(lambda: (folder / "stepwell.toml").exists() or process.poll() is not None, seconds=300)
        assert process.poll() is None
        yield Cluster(folder)
    finally:
        process.terminate()
        process.wait()
