"""Telling a restart from a new launch. A restart has the same arguments, yet must carry on where it stopped."""

import os
import socket
from dataclasses import dataclass
from typing import Self

from fedminimax.distributed.rank import under_torchrun


@dataclass(frozen=True)
class Launch:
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
