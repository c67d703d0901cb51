"""Choosing this rank's device, and saying which build of PyTorch its GPU needs."""

import functools
import os
import subprocess
import sys
import warnings
from typing import NamedTuple

import torch

from fedminimax.distributed.rank import this_rank
from fedminimax.errors import InputError

CPU = torch.device("cpu")
WHEELS = "https://download.pytorch.org/whl"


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


class Gpu(NamedTuple):
    name: str
    capability: float
    driver: int


class Build(NamedTuple):
    name: str
    oldest_driver: int
    oldest_capability: float
    newest_capability: float = float("inf")


BUILDS = (Build("cu130", 580, 7.5), Build("cu126", 525, 5.0, 9.0))


def first_gpu() -> Gpu | None:
    """Of those that this process is meant to use, whether or not PyTorch can."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        shown = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
        name, capability, driver = shown.splitlines()[0].rsplit(", ", 2)
        return Gpu(name, float(capability), int(driver.partition(".")[0]))
    except (OSError, subprocess.SubprocessError, IndexError, ValueError):
        return None


def remedy(gpu: Gpu, installed: str) -> str:
    """`installed` is the build that has failed, such as cu130."""
    builds = [build for build in BUILDS if build.oldest_capability <= gpu.capability <= build.newest_capability]
    if not builds:
        return "No build of PyTorch supports it."
    fitting = [build.name for build in builds if gpu.driver >= build.oldest_driver]
    if not fitting:
        return f"Update the driver to version {builds[-1].oldest_driver} or later."
    if installed in fitting:
        return "This build fits it, so check CUDA_VISIBLE_DEVICES and that the GPU is free."
    pip = f"{sys.executable} -m pip"
    return f"Run: {pip} install --force-reinstall torch torchvision --index-url {WHEELS}/{fitting[0]}"
