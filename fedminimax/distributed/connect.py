"""Joining the other ranks, and agreeing with them how tensors travel."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fedminimax.distributed import slurm
from fedminimax.distributed.communicator import Communicator, SingleProcess
from fedminimax.distributed.devices import local_device, visible_gpus
from fedminimax.distributed.process_group import Distributed
from fedminimax.distributed.rank import this_rank
from fedminimax.distributed.signals import follow_torchrun
from fedminimax.errors import InputError

# For nodes to start, and for a step of the set-up that shows no progress.
SETUP_SECONDS = 1800


class Placement(NamedTuple):
    on_gpu: bool
    # Whether it sees a GPU for each rank of its node. NCCL refuses a shared GPU, and needs to reach its neighbours'.
    sees_one_each: bool


def connect(device_setting: str, timeout: float = SETUP_SECONDS) -> Communicator:
    follow_torchrun()
    if this_rank().ranks == 1:
        return SingleProcess(_taken(device_setting))
    if "RANK" not in os.environ and "OMP_NUM_THREADS" not in os.environ:
        # srun's tasks may each see all the node's cores.
        torch.set_num_threads(int(os.environ.get("SLURM_CPUS_PER_TASK", 1)))
    ranks = Distributed(_meeting_point, max(timeout, SETUP_SECONDS))
    with ranks.failing_together():
        device = _taken(device_setting)
    on_gpu = device.type == "cuda"
    everyone = ranks.gather_json(Placement(on_gpu, on_gpu and visible_gpus() >= this_rank().local_ranks))
    with ranks.failing_together():
        backend = backend_for([Placement(*theirs) for theirs in everyone])
    ranks.move_to(device, backend)
    return ranks


def backend_for(ranks: Sequence[Placement]) -> str:
    """Every rank takes the server's step by itself, so all must round alike."""
    on_gpu = [rank.on_gpu for rank in ranks]
    if any(on_gpu) and not all(on_gpu):
        raise InputError(
            f"rank {on_gpu.index(True)} has a GPU and rank {on_gpu.index(False)} has none. "
            "Ask for GPUs on every node, or give --device cpu."
        )
    return "nccl" if all(rank.sees_one_each for rank in ranks) else "gloo"


def _taken(device_setting: str) -> torch.device:
    device = local_device(device_setting)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _meeting_point() -> tuple[str, int]:
    if "RANK" not in os.environ:
        return slurm.meeting_point()
    if not ("MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ):
        raise InputError("RANK and WORLD_SIZE are set, but not MASTER_ADDR and MASTER_PORT. Start under torchrun.")
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
