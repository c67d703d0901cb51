"""Choosing this rank's device and backend from torchrun's environment."""

import os

import torch

from fedminimax.communication.communicator import Communicator, SingleProcess
from fedminimax.communication.distributed import Distributed
from fedminimax.errors import InputError


def connect(device_setting: str) -> Communicator:
    device, backend = local_placement(device_setting)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return Distributed(device, backend) if int(os.environ.get("WORLD_SIZE", 1)) > 1 else SingleProcess(device)


def local_placement(device_setting: str) -> tuple[torch.device, str]:
    return placement(
        device_setting,
        gpus=torch.cuda.device_count() if torch.cuda.is_available() else 0,
        local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        local_ranks=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    )


def placement(device_setting: str, gpus: int, local_rank: int, local_ranks: int) -> tuple[torch.device, str]:
    if device_setting == "cuda" and not gpus:
        raise InputError("--device cuda, but PyTorch sees no GPU. Use --device cpu, or check the driver.")
    if device_setting == "cpu" or not gpus:
        return torch.device("cpu"), "gloo"
    # NCCL refuses two ranks on one GPU.
    return torch.device("cuda", local_rank % gpus), "nccl" if local_ranks <= gpus else "gloo"
