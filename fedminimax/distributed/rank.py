"""This process's place among the ranks and in its launch, known from the environment. It needs no torch."""

import os
import socket
from dataclasses import dataclass
from typing import NamedTuple, Self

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


@dataclass(frozen=True)
class Launch:
    """Tells a restart from a new launch. A restart has the same arguments, yet must carry on where it stopped."""

    # What a run folder is marked with.
    names: tuple[str, ...] = ()
    # Those of the names under which an earlier attempt has run.
    restarted: tuple[str, ...] = ()

    @classmethod
    def of(cls, command: str) -> Self:
        """`command` tells apart the runs that one job script starts."""
        attempts = {}
        if job := os.environ.get("SLURM_JOB_ID"):
            attempts[f"slurm {os.environ.get('SLURM_CLUSTER_NAME', '')} {job} {command}"] = "SLURM_RESTART_COUNT"
        if under_torchrun():
            # Its run id is "none" unless the user gives one, but its log folder is new at each launch.
            logs = os.environ.get("TORCHELASTIC_ERROR_FILE", "").partition("attempt_")[0]
            agent = logs if logs not in ("", os.devnull) else os.getppid()
            attempts[f"torchrun {socket.gethostname()} {agent} {command}"] = "TORCHELASTIC_RESTART_COUNT"
        return cls(tuple(attempts), tuple(name for name, count in attempts.items() if int(os.environ.get(count) or 0)))
