"""Running jobs on machines that a scheduler or a cloud allocates for a while.

A provider only submits, polls and stops allocations. Each runs an agent, which takes one job after another,
so a small step does not wait in a queue or for a machine to boot.

    pool -> provider -> (sbatch, sky launch) -> start -> agent -> worker
    pool <-> (an encrypted channel, through the store) <-> agent

Nothing has to reach the coordinator. If that dies, an agent finishes its job and then ends its allocation.
"""
