"""The GPUs that the driver shows, and which build of PyTorch can use them."""

import os
import subprocess
import sys
from typing import NamedTuple

WHEELS = "https://download.pytorch.org/whl"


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
