"""Submitting, polling and cancelling batch jobs. Nothing here needs Slurm's accounting."""

import math
import os
import re
import sys
from pathlib import Path

from executor.backends.allocations.kit import KEY_VARIABLE, Kit
from executor.backends.allocations.provider import Refused, Report, Size, State, last_lines
from executor.backends.remote.regions import Unreachable
from executor.backends.slurm.commands import Commands
from executor.backends.slurm.nodes import FORMAT, Node, parse_nodes
from executor.config.regions import Region
from executor.schedule.fleet import HostSpec
from executor.store.cache import cache_root
from executor.store.files import local_path
from executor.store.records import Outcome, new_id
from stepwell_common import secrets
from stepwell_common.variables import is_secret_variable

# Everything that varies is an argument, so no user's text is ever read by a shell. Only a step of `srun` is
# warned when a preemption's grace time begins. The trap keeps the job alive while it checkpoints.
_SCRIPT = """\
#!/bin/sh
[ "${SLURM_RESTART_COUNT:-0}" = 0 ] || exit 0  # Stepwell does the retrying.
exec >>"$1" 2>&1
shift
trap : TERM
export STEPWELL_TIME_LEFT="$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%L)"
srun --whole --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpu-bind=none --export=ALL \\
  --kill-on-bad-exit=1 --wait=0 "$@"
"""
# These describe a job that the launcher itself runs in, or would filter what the commands print.
_NOT_PASSED_ON = re.compile(r"(SLURM(?!_CONF)|SLURMD|SRUN|SQUEUE|SINFO|SCANCEL)_\w+|\w+_VISIBLE_DEVICES")
_TEMPORARY = re.compile(
    r"(Max|Grp)Submit|timed out|Unable to contact|temporarily|Transport endpoint|standby mode"
)
_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"
_QUEUED = "PENDING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT"


class Slurm:
    poll_seconds = 5.0

    def __init__(self, region: Region, store: str) -> None:
        shared = local_path(region.store) or local_path(store)
        self.staging = Path(shared, "agents") if shared else cache_root() / "agents"
        self._region, self._options = region, region.sbatch_options
        # Slurm keeps a job's environment in a file, so secrets go to the agent with its messages instead.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not (_NOT_PASSED_ON.fullmatch(name) or is_secret_variable(name, value))
            if secrets.mask_text(value, secrets.known_values()) == value
        }
        self._commands = Commands(
            environment | ({"SLURM_CONF": region.slurm_conf} if region.slurm_conf else {})
        )
        self._name = f"stepwell-{new_id()}"  # One name for all, so that one `squeue` finds them.
        self._nodes: list[Node] = []
        self._jobs: dict[str, tuple[str, Path]] = {}  # Each allocation's job id and log.

    def hosts(self) -> list[HostSpec]:
        partition = self._options.get("partition") or os.environ.get("SBATCH_PARTITION")
        only = [f"--partition={partition}"] if partition else []
        output = self._commands.run("sinfo", "--noheader", "--Node", f"--Format={FORMAT}", *only)
        self._nodes = parse_nodes(output, not partition, self._region.accelerators)
        if not self._nodes:
            missing = f"no nodes in the partition {partition}" if partition else "no default partition"
            raise Unreachable(f"Slurm has {missing}. Name one that `sinfo` lists")
        return sorted((node.host for node in self._nodes), key=repr)

    def submit(self, id: str, size: Size, kit: Kit) -> None:
        if not self._nodes:
            self.hosts()
        log = kit.folder.with_name(f"{id}.log")
        own = {
            "job-name": self._name,
            "chdir": "/",
            "output": os.devnull,
            "export": "ALL",
            "parsable": "true",
        }
        options = sbatch_flags(self._options, size, self._nodes) + _flags(own)
        agent = [sys.executable, "-P", str(kit.folder / "start.py"), __package__, id]
        argv = ["sbatch", *options, "/dev/stdin", str(log), *agent]
        try:
            output = self._commands.run(*argv, input=_SCRIPT, **{KEY_VARIABLE: kit.key})
        except Unreachable as error:
            raise (error if _TEMPORARY.search(str(error)) else Refused(error)) from None
        self._jobs[id] = output.split()[-1].partition(";")[0], log

    def poll(self) -> dict[str, Report]:
        flags = ["--noheader", "--all", "--me", "--states=all", f"--name={self._name}", "--format=%i|%T|%r"]
        rows = [line.split("|", 2) for line in self._commands.run("squeue", *flags).splitlines()]
        found = {row[0]: row[1:] for row in rows if len(row) == 3}
        return {id: _report(job, log, *found.get(job, ())) for id, (job, log) in dict(self._jobs).items()}

    def stop(self, id: str) -> None:
        self._commands.run("scancel", "--quiet", self._jobs.pop(id)[0])


def sbatch_flags(given: dict[str, str], size: Size, nodes: list[Node]) -> list[str]:
    """The region's options, with those that ask for a job's hardware."""
    wanted, options = size.demand, dict(given)
    options |= {"nodes": str(wanted.hosts), "ntasks-per-node": "1"}
    if wanted.chips:
        if not (fitting := [each for each in nodes if each.host.fits(wanted)]):
            raise Refused(f"No node of the partition has {wanted}. See `sinfo --Node --Format=Gres:60`.")
        # One kind may have several types, and a job can ask for only one.
        node = max(fitting, key=lambda each: (each.host.alive, each.host.unused(wanted)))
        gpus = ":".join(filter(None, ["gpu", node.type, str(wanted.chips)]))
        options["gres"] = ",".join(filter(None, [options.get("gres"), gpus]))
        if node.feature:
            others = options.get("constraint")
            options["constraint"] = f"{node.feature}&({others})" if others else node.feature
    else:
        options = {name: value for name, value in options.items() if not name.endswith("-per-gpu")}
    per_gpu = int(options.pop("cpus-per-gpu", 0)) * wanted.chips
    options["cpus-per-task"] = str(max(math.ceil(wanted.cpus), int(options.get("cpus-per-task", 1)), per_gpu))
    if wanted.memory:
        options = {name: value for name, value in options.items() if not name.startswith("mem-per-")}
        options["mem"] = f"{math.ceil(wanted.memory / 2**20)}M"
    return _flags(options)


def _flags(options: dict[str, str]) -> list[str]:
    chosen = {name: value for name, value in options.items() if value.lower() != "false"}
    return [f"--{name}" if value.lower() == "true" else f"--{name}={value}" for name, value in chosen.items()]


def _report(job: str, log: Path, state: str = "", reason: str = "") -> Report:
    if state in _QUEUED.split():
        return Report(State.QUEUED, "" if reason == "None" else f"Slurm job {job} is pending: {reason}")
    if state and state not in _ENDED.split():
        return Report(State.ACTIVE)
    detail = last_lines(log, 15)
    if state == "FAILED" and not log.exists():
        detail = f"Its node cannot write to {log.parent}. Put the region's store on a shared file system."
    outcome = Outcome.OUT_OF_MEMORY if state == "OUT_OF_MEMORY" else Outcome.LOST
    reason = f"Slurm job {job} has ended ({state or 'purged'}).\n{detail}".strip()
    return Report(State.ENDED, reason, outcome, is_out_of_time=state == "TIMEOUT")
