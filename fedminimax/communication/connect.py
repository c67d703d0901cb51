"""Choosing this rank's device and backend, and joining the other ranks."""

import os

import torch

from fedminimax.cluster import slurm
from fedminimax.cluster.rank import this_rank
from fedminimax.cluster.signals import follow_torchrun
from fedminimax.communication.communicator import Communicator, SingleProcess
from fedminimax.communication.distributed import Distributed
from fedminimax.errors import InputError

# One rank may download or decode a dataset while the others wait.
SETUP_SECONDS = 1800


def connect(device_setting: str, timeout: float = SETUP_SECONDS) -> Communicator:
    follow_torchrun()
    device, backend = local_placement(device_setting)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if this_rank().ranks == 1:
        return SingleProcess(device)
    if "RANK" not in os.environ and "OMP_NUM_THREADS" not in os.environ:
        # srun's tasks may each see all the node's cores.
        torch.set_num_threads(int(os.environ.get("SLURM_CPUS_PER_TASK", 1)))
    return Distributed(device, backend, _meeting_point, max(timeout, SETUP_SECONDS))


def local_placement(device_setting: str) -> tuple[torch.device, str]:
    rank, gpus = this_rank(), torch.cuda.device_count() if torch.cuda.is_available() else 0
    return placement(device_setting, gpus, rank.local_number, rank.local_ranks)


def placement(device_setting: str, gpus: int, local_rank: int, local_ranks: int) -> tuple[torch.device, str]:
    if device_setting == "cuda" and not gpus:
        raise InputError("--device cuda, but PyTorch sees no GPU. Use --device cpu, or check the driver.")
    if device_setting == "cpu" or not gpus:
        return torch.device("cpu"), "gloo"
    # NCCL refuses two ranks on one GPU.
    return torch.device("cuda", local_rank % gpus), "nccl" if local_ranks <= gpus else "gloo"


def _meeting_point() -> tuple[str, int]:
    if "RANK" not in os.environ:
        return slurm.meeting_point()
    if not ("MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ):
        raise InputError("RANK and WORLD_SIZE are set, but not MASTER_ADDR and MASTER_PORT. Start under torchrun.")
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
