"""What ranks start from: one copy of the dataset for each node, which one rank reads, and one rank's model."""

import mmap
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fedminimax.data import Dataset, Samples
from fedminimax.data.images.cache import is_streamed
from fedminimax.distributed.communicator import Communicator, working_together
from fedminimax.errors import InputError
from fedminimax.models.copying import deep_copy
from fedminimax.utils.capacity import check_memory

PARTS = ("train", "validation", "test")
ALIGNMENT = 64


def read_once_per_node(read: Callable[[], Dataset], communicator: Communicator) -> Dataset:
    """Every rank calls this. A rank that cannot reach its neighbour's memory, as outside Linux, reads for itself."""
    hosts = communicator.gather_json(socket.gethostname())
    reader, dataset, offer = hosts.index(hosts[communicator.rank]), None, None
    with ExitStack() as stack:
        with working_together(communicator):
            if communicator.rank == reader:
                dataset = read()
                # Streamed images are shared as they are, through the cache's file.
                in_memory = dataset.is_plain and not is_streamed(dataset.train.values)
                if hosts.count(hosts[reader]) > 1 and in_memory and hasattr(os, "memfd_create"):
                    # The file has no name, so it goes when the last rank does, however that ends.
                    file = stack.enter_context(open(os.memfd_create("dataset"), "wb"))  # noqa: PTH123
                    offer = _offer(dataset, file)
        offer = communicator.gather_json(offer)[reader]
        with working_together(communicator):
            return (offer and _accepted(offer)) or dataset or read()


def as_on_the_first_rank(model: nn.Module, communicator: Communicator) -> nn.Module:
    """A copy with rank 0's weights. A script without a seed builds other ones on each rank."""
    model = deep_copy(model, keeps_computed=True)
    tensors = [*model.parameters(), *model.buffers()]
    shapes = communicator.gather_json([list(tensor.shape) for tensor in tensors])
    with communicator.failing_together():
        if any(theirs != shapes[0] for theirs in shapes):
            raise InputError("the ranks have built unlike models. Give every rank the same.")
    for tensor in tensors:
        values = tensor.detach().to(communicator.device, torch.float64 if tensor.is_floating_point() else torch.int64)
        tensor.detach().copy_(communicator.from_leader(values))
    return model


def _offer(dataset: Dataset, file: Any) -> dict[str, Any]:
    parts = {part: samples for part in PARTS if (samples := getattr(dataset, part)) is not None}
    size = sum(samples.values.nbytes for samples in parts.values())
    check_memory("sharing the dataset between ranks", size, "Keep fewer rows, use one rank, or get more memory.")
    token = os.urandom(ALIGNMENT // 2).hex()
    file.write(token.encode())
    arrays = []
    for part, samples in parts.items():
        for column, values in {"values": samples.values, **samples.columns()}.items():
            array = np.ascontiguousarray(values)
            array = array.astype(str) if array.dtype == object else array
            file.write(bytes(-file.tell() % ALIGNMENT))
            arrays.append([part, column, isinstance(values, torch.Tensor), array.dtype.str, array.shape, file.tell()])
            file.write(array.view(np.uint8).data)
    file.flush()
    rest = {name: value for name, value in vars(dataset).items() if name not in PARTS}
    return {"path": f"/proc/{os.getpid()}/fd/{file.fileno()}", "token": token, "arrays": arrays, "rest": rest}


def _accepted(offer: dict[str, Any]) -> Dataset | None:
    try:
        if not os.readlink(offer["path"]).startswith("/memfd:dataset"):  # noqa: PTH115
            return None  # In another container, the path leads to some other process.
        with open(offer["path"], "rb") as file:  # noqa: PTH123
            # Copy-on-write: torch wants writable memory, and no rank may change another's.
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except (OSError, ValueError):
        return None
    if memory[:ALIGNMENT] != offer["token"].encode():
        return None
    columns: dict[str, dict[str, Any]] = {}
    for part, name, is_tensor, dtype, shape, offset in offer["arrays"]:
        array = np.ndarray(shape, dtype, memory, offset)
        columns.setdefault(part, {})[name] = torch.from_numpy(array) if is_tensor else array
    dataset = Dataset(**offer["rest"] | {part: Samples(**own) for part, own in columns.items()})
    return replace(dataset, classes=tuple(dataset.classes), warnings=tuple(dataset.warnings))
