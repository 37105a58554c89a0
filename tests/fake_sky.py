"""A stand-in for the `sky` command. A rented machine is a new home folder, in which a task really runs.

In $FAKE_SKY, `calls` lists the commands, and `up/NAME` exists while a cluster would be billed.
`requests/NAME` exists while SkyPilot's server would keep trying to rent one that is sold out.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import yaml

STATE = Path(os.environ.get("FAKE_SKY", ""))
# A new machine has none of the launcher's variables. These stand for what its image has.
IMAGE = ("PATH", "PYTHONPATH", "FLAKY_", "JAX_", "TPU_SKIP", "AWS_EC2_METADATA", "NO_GCE", "HF_HUB_")


def install(folder):
    """Returns the path of the command."""
    (folder / "up").mkdir(parents=True)
    (folder / "requests").mkdir()
    command = folder / "sky"
    command.write_text(f"#!/bin/sh\nFAKE_SKY='{folder}' exec '{sys.executable}' -P '{__file__}' \"$@\"\n")
    command.chmod(0o755)
    return command


def launch(args):
    task = yaml.safe_load(Path(args.target).read_text())
    if task["resources"].get("infra") == "nowhere":
        sys.exit("Cloud 'nowhere' is not a valid cloud.")
    if task["resources"].get("infra") == "sold-out":
        (STATE / "requests" / args.cluster).touch()
        time.sleep(300)
    print("\x1b[1mLaunching on a stand-in.\x1b[0m", flush=True)
    if not (machine := os.fork()):  # The task goes on if this command is killed.
        os.setsid()
        (billed := STATE / "up" / args.cluster).write_text(str(os.getpid()))
        status = run(task, args)
        if args.down and args.idle_minutes_to_autostop:
            billed.unlink(missing_ok=True)
        os._exit(status)
    code = os.waitstatus_to_exitcode(os.waitpid(machine, 0)[1])
    sys.exit(code if code >= 0 else "The connection to the cluster was lost.")


def run(task, args):
    nodes = []
    for rank in range(task["num_nodes"]):
        home = STATE / "homes" / args.cluster / str(rank)
        for target, source in task["file_mounts"].items():
            shutil.copytree(source, home / target.removeprefix("~/"))
        env = {name: value for name, value in os.environ.items() if name.startswith(IMAGE)}
        env |= {name: os.environ[name] for name in args.secret}
        env |= {"HOME": str(home), "SKYPILOT_NODE_RANK": str(rank)}
        env["SKYPILOT_NODE_IPS"] = "\n".join(["127.0.0.1"] * task["num_nodes"])
        if subprocess.run(["bash", "-c", task.get("setup", "")], env=env, cwd=home).returncode:
            return 100
        nodes.append(subprocess.Popen(["bash", "-c", task["run"]], env=env, cwd=home))
    while None in (codes := [node.poll() for node in nodes]) and not any(codes):
        time.sleep(0.1)
    for node in nodes:
        node.kill()
    return 100 if any(codes) else 0


def api(args):
    if args.target == "status":
        found = [{"request_id": it.name, "cluster_name": it.name} for it in (STATE / "requests").iterdir()]
        print(f"[A line of its log]\n{json.dumps(found, indent=2)}")
    for id in args.ids:
        (STATE / "requests" / id).unlink()


def destroy(billed):
    """Kill every process of a cluster."""
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        machine = psutil.Process(int(billed.read_text()))
        for process in [machine, *machine.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
    billed.unlink(missing_ok=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("action", choices=["launch", "down", "api"])
    parser.add_argument("target")
    parser.add_argument("ids", nargs="*")
    parser.add_argument("--cluster")
    parser.add_argument("--output")
    parser.add_argument("--secret", action="append", default=[])
    parser.add_argument("--idle-minutes-to-autostop", type=int)
    for flag in ("--yes", "--down", "--retry-until-up", "--verbose"):
        parser.add_argument(flag, action="store_true")
    args = parser.parse_intermixed_args()
    task = Path(args.target).read_text() if args.action == "launch" else None
    with open(STATE / "calls", "a") as calls:
        calls.write(json.dumps({"argv": sys.argv[1:], "task": task}) + "\n")
    {"launch": launch, "api": api, "down": lambda _: destroy(STATE / "up" / args.target)}[args.action](args)
