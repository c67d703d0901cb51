"""A communicator over torch.distributed."""

import atexit
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from fedminimax.communication.communicator import Communicator


class Distributed(Communicator):
    def __init__(self, device: torch.device, backend: str) -> None:
        # The group outlives a run, so that one script can train several times.
        if not dist.is_initialized():
            dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
            atexit.register(_leave_group)
        self.rank, self.world_size, self.device = dist.get_rank(), dist.get_world_size(), device
        # Gloo cannot send from GPU memory.
        self._wire = device if dist.get_backend() == "nccl" else torch.device("cpu")

    def sum(self, tensor: Tensor) -> Tensor:
        total = tensor.to(self._wire).contiguous()
        dist.all_reduce(total)
        return total.to(tensor.device)

    def concatenate(self, rows: Tensor) -> Tensor:
        counts = torch.zeros(self.world_size, dtype=torch.int64)
        counts[self.rank] = len(rows)
        sizes = self.sum(counts).tolist()
        padded = rows.new_zeros((max(sizes), *rows.shape[1:]), device=self._wire)
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)]).to(rows.device)

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        arriving = {rank: tensor.to(self._wire) for rank, tensor in incoming.items()}
        operations = [dist.P2POp(dist.isend, tensor.to(self._wire), rank) for rank, tensor in outgoing.items()]
        operations += [dist.P2POp(dist.irecv, tensor, rank) for rank, tensor in arriving.items()]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()
        for rank, tensor in incoming.items():
            tensor.copy_(arriving[rank])


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
