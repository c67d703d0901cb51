"""This process's place among the ranks and its share of the machine, known from the environment. It needs no torch."""

import os
from typing import NamedTuple

from fedminimax.distributed import slurm


class Rank(NamedTuple):
    number: int = 0
    ranks: int = 1
    # The same among the ranks of this node.
    local_number: int = 0
    local_ranks: int = 1


def this_rank() -> Rank:
    # torchrun's variables win: it may itself be one of srun's tasks.
    if "RANK" in os.environ or not slurm.is_one_of_several_tasks():
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        return Rank(*(int(os.environ.get(name, alone)) for name, alone in zip(names, Rank(), strict=True)))
    names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NODEID")
    number, ranks, local_number, node = (int(os.environ[name]) for name in names)
    return Rank(number, ranks, local_number, slurm.counts(os.environ["SLURM_STEP_TASKS_PER_NODE"])[node])


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A cluster without cgroups shows a job more cores than are its own.
    return min(usable, int(os.environ.get("SLURM_CPUS_ON_NODE", usable)))
