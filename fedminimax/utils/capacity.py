"""How much memory and disk there is, and refusing work that needs more.

Callers give the least that their work takes, so that nothing is refused that would have run.
"""

import errno
import functools
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fedminimax.errors import TooLargeError
from fedminimax.utils.text import in_bytes

if TYPE_CHECKING:
    import torch

PROCESS = Path("/proc/self")
# Windows has no sysconf to ask.
USUAL_MEMORY = 16 << 30
# How PyTorch's allocators, CUDA's libraries and C++ put it.
ALLOCATION_FAILED = re.compile(r"can't allocate memory|not enough memory|out of memory|_ALLOC_FAILED|std::bad_alloc")
ASKED_FOR = re.compile(r"allocate ([\d.]+) (bytes|[KMGTPE]iB)")
UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
# A sweep tells each of its workers how many of them use the same GPU.
JOBS_PER_GPU = "FEDMINIMAX_JOBS_PER_GPU"

_ranks_per_gpu = 1


class Limit(NamedTuple):
    # As a message names it.
    holder: str
    total: int
    # By this process.
    used: int
    # Whether the node's other ranks draw on it too.
    is_shared: bool = False

    def room(self, ranks: int = 1) -> int:
        """For each of the node's `ranks`."""
        return max(0, self.total // (ranks if self.is_shared else 1) - self.used)


def share_gpu(ranks: int) -> None:
    """Note that so many ranks, this one among them, use one GPU."""
    global _ranks_per_gpu
    _ranks_per_gpu = ranks


def memory_of(device: "torch.device | None" = None) -> int:
    """Return the memory that this process may plan with: the host's, or its own share of a GPU's."""
    sharers = _ranks_per_gpu * int(os.environ.get(JOBS_PER_GPU, 1)) if _is_gpu(device) else 1
    return min(limit.total for limit in _limits(device)) // sharers


def free_memory(device: "torch.device | None" = None) -> int:
    return min(limit.room() for limit in _limits(device))


def check_memory(work: str, size: int, fix: str, device: "torch.device | None" = None, ranks: int = 1) -> None:
    """Refuse `work` if `size` more bytes do not fit in each of the node's `ranks`."""
    if _is_gpu(device):
        ranks = min(ranks, _ranks_per_gpu)
    _check(min(_limits(device), key=lambda limit: limit.room(ranks)), work, size, fix, ranks)


def check_mapping(work: str, size: int, fix: str) -> None:
    """A mapped file takes no memory of its own, but `ulimit` counts it."""
    for limit in _process_limits():
        _check(limit, work, size, fix)


def check_disk(work: str, size: int, folder: Path, fix: str) -> None:
    nearest = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
    if size > (free := shutil.disk_usage(nearest).free):
        raise TooLargeError(f"{work} needs {in_bytes(size)} in {folder}, whose disk has {in_bytes(free)} free. {fix}")


def failed_allocation(error: BaseException | None) -> BaseException | None:
    """The failure to get memory that `error` is, or that led to it."""
    while error and not isinstance(error, TooLargeError):
        if (
            isinstance(error, MemoryError)
            or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
            or (isinstance(error, RuntimeError) and ALLOCATION_FAILED.search(str(error)))
        ):
            return error
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Turn running out of memory, which no check foresaw, into a message."""
    try:
        yield
    except Exception as error:
        if not (failure := failed_allocation(error)):
            raise
        asked = ASKED_FOR.search(str(failure))
        when = f" on asking for {in_bytes(float(asked[1]) * 1024 ** UNITS.index(asked[2]))} more" if asked else ""
        if re.search(r"CUDA|CUBLAS|CUDNN", str(failure)):
            cause = f"the GPU ran out of memory{when}."
        else:
            limit = min(_limits(None), key=lambda limit: limit.total)
            cause = f"memory ran out{when}, and {limit.holder} has {in_bytes(limit.total)} in all."
        explained = TooLargeError(
            f"{cause} Use a smaller --batch-size, --image-size or model, or fewer rows or ranks, or get more memory."
        )
        explained.on_every_rank = getattr(error, "on_every_rank", False)
        raise explained from error


def _check(limit: Limit, work: str, size: int, fix: str, ranks: int = 1) -> None:
    if size > limit.room(ranks):
        each = f" for each of {ranks} ranks" if limit.is_shared and ranks > 1 else ""
        raise TooLargeError(
            f"{work} needs at least {in_bytes(size)} of memory, and {limit.holder} has "
            f"{in_bytes(limit.room(ranks))} left{each}, of {in_bytes(limit.total)}. {fix}"
        )


def _is_gpu(device: "torch.device | None") -> bool:
    return device is not None and device.type == "cuda"


def _limits(device: "torch.device | None") -> list[Limit]:
    if _is_gpu(device):
        from torch import cuda  # The command line must start without it.

        total = cuda.get_device_properties(device).total_memory
        return [Limit("the GPU", total, cuda.memory_allocated(device), is_shared=True)]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else USUAL_MEMORY
    totals = [("this machine", installed), *(("the job or container", total) for total in _cgroup_limits())]
    used = _in_use("RssAnon")
    return [*(Limit(holder, total, used, is_shared=True) for holder, total in totals), *_process_limits()]


def _process_limits() -> Iterator[Limit]:
    if sys.platform == "linux":
        import resource

        for option, kind, field in (("-v", resource.RLIMIT_AS, "VmSize"), ("-d", resource.RLIMIT_DATA, "VmData")):
            if (total := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield Limit(f"`ulimit {option}`", total, _in_use(field))


def _cgroup_limits() -> Iterator[int]:
    for file in _limit_files(PROCESS, tuple(_lines(PROCESS / "cgroup"))):
        with suppress(OSError, ValueError):  # It has no such file, or says "max".
            yield int(file.read_text())


@functools.cache
def _limit_files(process: Path, memberships: tuple[str, ...]) -> list[Path]:
    """Those of the process's cgroup and its ancestors. SLURM limits the job, and starts a task some levels below."""
    groups = dict(line.split(":", 2)[1:] for line in memberships)
    files: list[Path] = []
    for line in _lines(process / "mountinfo"):
        root, mount = line.split()[3:5]
        kind, *_, options = line.partition(" - ")[2].split()
        if kind == "cgroup2":
            own, file = groups.get(""), "memory.max"
        elif kind == "cgroup" and "memory" in options.split(","):
            own = next((group for controllers, group in groups.items() if "memory" in controllers.split(",")), None)
            file = "memory.limit_in_bytes"
        else:
            continue
        # A container sees only its own part of the tree.
        below = Path(own).relative_to(root) if own and Path(own).is_relative_to(root) else Path()
        files += (mount / group / file for group in (below, *below.parents))
    return files


def _in_use(field: str) -> int:
    lines = _lines(PROCESS / "status")
    return next((1024 * int(line.split()[1]) for line in lines if line.startswith(f"{field}:")), 0)


def _lines(file: Path) -> list[str]:
    """Of a file about this process. Only Linux has them."""
    with suppress(OSError):
        return file.read_text(errors="replace").splitlines()
    return []
