"""The agent as a task of `srun`."""

import os

from executor.backends.allocations.agent import serve
from executor.backends.slurm.commands import Commands, seconds_in

commands, hosts, rank = Commands(os.environ), int(os.environ["SLURM_NTASKS"]), int(os.environ["SLURM_PROCID"])
address = ""
if hosts > 1 and rank == 0:
    node = f"--nodes={os.environ['SLURMD_NODENAME']}"
    address = commands.run("sinfo", "--noheader", "--all", "--Node", node, "--Format=NodeAddr:").split()[0]
serve(rank, hosts, address, seconds_in(os.environ["STEPWELL_TIME_LEFT"]))
