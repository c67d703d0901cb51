"""A communicator over torch.distributed."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from fedminimax.distributed.communicator import Communicator
from fedminimax.distributed.devices import CPU
from fedminimax.distributed.joining import join
from fedminimax.errors import LostRankError

# Gloo's ring takes two hops for each rank, which is most of what a small sum costs. A star takes two in all.
MOST_RANKS_IN_A_STAR, STAR_BYTES = 32, 8 << 20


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
