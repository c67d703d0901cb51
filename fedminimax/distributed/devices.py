"""Choosing this rank's device."""

import functools
import warnings

import torch

from fedminimax.distributed.gpus import first_gpu, remedy
from fedminimax.distributed.rank import this_rank
from fedminimax.errors import InputError

CPU = torch.device("cpu")


def local_device(setting: str) -> torch.device:
    """A GPU that is there but cannot be used is an error: its allocation would be wasted without a word."""
    if setting == "cpu":
        return CPU
    if gpus := visible_gpus():
        device = torch.device("cuda", this_rank().local_number % gpus)
        if _runs_kernels(device):
            return device
    if gpu := first_gpu():
        build = f"cu{torch.version.cuda.replace('.', '')}" if torch.version.cuda else "cpu"
        raise InputError(
            f"PyTorch's {build} build cannot use this {gpu.name} with driver {gpu.driver}. "
            f"{remedy(gpu, build)}\nTo do without the GPU, give --device cpu."
        )
    if setting == "cuda" or gpus:
        raise InputError(
            f"--device {setting}, but PyTorch sees no GPU that works. Use --device cpu, or check the driver."
        )
    return CPU


def visible_gpus() -> int:
    with warnings.catch_warnings(action="ignore"):  # `local_device` explains an old driver better.
        return torch.cuda.device_count() if torch.cuda.is_available() else 0


@functools.cache
def _runs_kernels(device: torch.device) -> bool:
    """A build without code for this GPU counts it all the same, and fails at the first kernel."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return bool(torch.ones(1, device=device).item())
    except RuntimeError:
        return False
