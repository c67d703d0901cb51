"""Joining the other ranks, agreeing with them how tensors travel, and a communicator over the group."""

import atexit
import functools
import ipaddress
import os
import socket
import struct
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from fedminimax.distributed import slurm
from fedminimax.distributed.communicator import Communicator, SingleProcess
from fedminimax.distributed.devices import CPU, local_device, visible_gpus
from fedminimax.distributed.rank import Rank, this_rank
from fedminimax.distributed.signals import follow_torchrun
from fedminimax.errors import InputError, LostRankError, describe
from fedminimax.utils.capacity import share_gpu

# For nodes to start, and for a step of the set-up that shows no progress.
SETUP_SECONDS = 1800
# Gloo's ring takes two hops for each rank, which is most of what a small sum costs. A star takes two in all.
MOST_RANKS_IN_A_STAR, STAR_BYTES = 32, 8 << 20
GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR
SECONDS_FOR_THREADS = 0.3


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
    if on_gpu:
        # Ranks that each see one GPU may see the same or their own, so GPUs are told apart by their UUIDs.
        gpus = ranks.gather_json(str(torch.cuda.get_device_properties(device).uuid))
        share_gpu(max(Counter(gpus).values()))  # All plan by the most crowded GPU, so that they plan alike.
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


class Distributed(Communicator):
    """The ranks meet on the processor, through gloo, since they can only then agree on anything else."""

    def __init__(self, meeting_point: Callable[[], tuple[str, int]], seconds: float) -> None:
        # The group outlives a run, so that one script can train several times.
        if not dist.is_initialized():
            join(*meeting_point(), seconds)
        self.rank, self.world_size, self._seconds = dist.get_rank(), dist.get_world_size(), seconds
        self.move_to(CPU, "gloo")

    def move_to(self, device: torch.device, backend: str) -> None:
        """Every rank calls this, with the same backend."""
        # Gloo cannot send from GPU memory.
        self.device, self._wire = device, device if backend == "nccl" else CPU
        self._group = _nccl_group(device) if backend == "nccl" else None
        self._wait_at_most(self._seconds)

    def sum(self, tensor: Tensor) -> Tensor:
        total = tensor.to(self._wire).contiguous()
        if (
            total.is_cpu
            and self.world_size <= MOST_RANKS_IN_A_STAR
            and 0 < total.nbytes * self.world_size <= STAR_BYTES
        ):
            self._sum_through_leader(total)
        else:
            with self._noticing_loss():
                dist.all_reduce(total, group=self._group)
        return total.to(tensor.device)

    def concatenate(self, rows: Tensor) -> Tensor:
        counts = torch.zeros(self.world_size, dtype=torch.int64)
        counts[self.rank] = len(rows)
        sizes = self.sum(counts).tolist()
        padded = rows.new_zeros((max(sizes), *rows.shape[1:]), device=self._wire)
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in sizes]
        with self._noticing_loss():
            dist.all_gather(parts, padded, self._group)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)]).to(rows.device)

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        arriving = {rank: tensor.to(self._wire) for rank, tensor in incoming.items()}
        leaving = {rank: tensor.to(self._wire) for rank, tensor in outgoing.items()}
        operations = [dist.P2POp(dist.isend, tensor, rank, self._group) for rank, tensor in leaving.items()]
        operations += [dist.P2POp(dist.irecv, tensor, rank, self._group) for rank, tensor in arriving.items()]
        with self._noticing_loss():
            for work in dist.batch_isend_irecv(operations) if operations else ():
                # Gloo's sends and receives do not follow the group's timeout. With NCCL this one would stall the host.
                work.wait(timedelta(seconds=self._seconds if self._wire.type == "cpu" else 0))
        for rank, tensor in incoming.items():
            tensor.copy_(arriving[rank])

    @contextmanager
    def waiting_at_most(self, seconds: float) -> Iterator[None]:
        before = self._seconds
        self._wait_at_most(seconds or before)
        try:
            yield
        finally:
            self._wait_at_most(before)

    def _sum_through_leader(self, total: Tensor) -> None:
        if not self.is_leader:
            self.exchange({0: total}, {})
            self.exchange({}, {0: total})
            return
        others = {rank: torch.empty_like(total) for rank in range(1, self.world_size)}
        self.exchange({}, others)
        for theirs in others.values():
            total += theirs
        self.exchange(dict.fromkeys(others, total), {})

    def _wait_at_most(self, seconds: float) -> None:
        self._seconds = seconds
        set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # torch 2.11
        set_timeout(timedelta(seconds=seconds), self._group)

    @contextmanager
    def _noticing_loss(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            silent = "time" in str(error).lower().replace("runtime", "")
            cause = f"no answer within --timeout ({self._seconds:g} s)" if silent else "the connection closed"
            raise LostRankError(
                f"rank {self.rank} lost contact with another rank: {cause}. A rank has died or hangs, or the network "
                "is down. Start the run again to go on from its last checkpoint."
            ) from error


@functools.cache
def _nccl_group(device: torch.device) -> dist.ProcessGroup:
    group = dist.new_group(backend="nccl", device_id=device)
    assert isinstance(group, dist.ProcessGroup)  # Every rank is in it.
    return group


def join(address: str, port: int, seconds: float) -> None:
    rank, timeout = this_rank(), timedelta(seconds=seconds)
    if rank.ranks > rank.local_ranks and (interface := _interface_for_gloo(address, port)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    try:
        hosts_store = rank.number == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        store = TCPStore(address, port, is_master=hosts_store, timeout=timeout, wait_for_workers=False)
        fresh = PrefixStore(_fresh_prefix(store, rank, seconds), store)
        with _starting_patient_threads():
            dist.init_process_group("gloo", None, timeout, rank.ranks, rank.number, fresh)
    except (RuntimeError, TimeoutError) as error:
        raise LostRankError(
            f"rank {rank.number} could not meet the others at {address}:{port} ({describe(error)}). "
            "Check that every node started and can reach that address, or set MASTER_ADDR and MASTER_PORT."
        ) from error
    atexit.register(_leave)


@contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Threads that start within the block do not take a core from another when they wake.

    Gloo's thread would take it from the one that holds a connection's lock, and then spin on that lock for its whole
    time slice. That happens wherever the ranks fill all the cores.
    """
    with ExitStack() as undo:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):  # A sandbox may forbid it.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _fresh_prefix(store: TCPStore, rank: Rank, seconds: float) -> str:
    """A name that all ranks share, and no earlier attempt did. torchrun's store outlives a restart."""
    mine = uuid.uuid4().hex
    if rank.number:
        store.set(f"fedminimax/rank {rank.number}", mine)
        prefix = store.get(f"fedminimax/answer to {mine}").decode()
        store.set(f"{prefix}/rank {rank.number}", "here")
        return prefix
    missing, deadline = list(range(1, rank.ranks)), time.monotonic() + seconds
    while missing := [other for other in missing if not store.check([f"{mine}/rank {other}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank {missing[0]} did not come within {seconds:g} s")
        for other in missing:
            if store.check([key := f"fedminimax/rank {other}"]):
                store.set(f"fedminimax/answer to {store.get(key).decode()}", mine)
        time.sleep(0.02)
    return mine


def _interface_for_gloo(address: str, port: int) -> str | None:
    """Gloo listens where the host's name points, which on many systems is loopback. Then take the way to `address`."""
    if sys.platform != "linux":
        return None
    import fcntl

    with suppress(OSError):
        if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return None
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, port))  # Chooses a route, and sends nothing.
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                found = fcntl.ioctl(probe, GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(found[20:24]) == probe.getsockname()[0]:
                    return name
    return None


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
        # Gloo's threads outlive that if any module holds the group. They need the GIL to let go of their last tensors,
        # and asking for it once Python is shutting down aborts the process.
        time.sleep(SECONDS_FOR_THREADS)
