"""A site's reply as an addend, and the mean reply that a sum of those stands for.

A sum of ratios whose denominators are known can be solved for its terms if it is exact enough. So a report, such as the
loss, is rounded to about one row's worth.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from fedminimax.federation.load import TOLD
from fedminimax.federation.messages import Replies, Request
from fedminimax.federation.transforms.privacy import ClientPrivacy
from fedminimax.federation.worker import Worker
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.masks.ring import Addend, rounded, unit_of
from fedminimax.sites.wire import out_of, under
from fedminimax.tasks.task import LOGGED
from fedminimax.utils.entries import fixed, floating

# The noise of --dp client is taken to stay within so many deviations. A scale leaves room for eight times that.
DEVIATIONS = 8


def of_reply(
    tensors: Mapping[str, Tensor], reply: pb.Reply, share: float, members: int, bounds: Mapping[str, float]
) -> Addend:
    """`tensors` are decoded, and have one row. Counters are averaged like any other buffer."""
    rows = {name: each[0] if each.is_floating_point() else each[0].float() for name, each in tensors.items()}
    # The sum then has about the resolution of one row in all the members' batches.
    rows_seen = 1 << (members * max(1, reply.gradients) - 1).bit_length()
    numbers = []
    for name in _needed(reply.reports):
        value = reply.reports[name]
        # The rate must be that of a simulation, so what steers it is not rounded.
        numbers.append(fixed(share * value if name in TOLD else rounded(share * value, unit_of(value) / rows_seen)))
    return Addend(rows, numbers, public_bounds=bounds)


def like_reply(blank: Replies, dtype: torch.dtype, bounds: Mapping[str, float]) -> tuple[Addend, list[str]]:
    """What a reply's addend looks like, and the names of its numbers."""
    shapes = under("vectors", {name: torch.empty(shape, device="meta") for name, shape in blank.shapes.items()})
    for name, rows in under("buffers", blank.buffer_changes).items():
        shapes[name] = torch.empty(rows.shape[1:], device="meta")
    tensors, names = {name: each.to(dtype) for name, each in shapes.items()}, _needed(blank.reports)
    return Addend(tensors, [0] * len(names), public_bounds=bounds), names


def public_bounds(worker: Worker, request: Request, vectors: Iterable[str]) -> dict[str, float]:
    """Return bounds on the vectors' values under --dp client, where ε would not cover a site's own largest value."""
    privacy = next((each for each in worker.transforms if isinstance(each, ClientPrivacy)), None)
    if not (privacy and worker.budget):
        return {}
    deviation = 2 * max(worker.budget.multipliers) / math.sqrt(worker.budget.sharers)
    return {f"vectors/{name}": privacy.bound_on(name, request) * (1 + DEVIATIONS * deviation) for name in vectors}


def reply_in(total: Addend, names: Sequence[str], like: Tensor) -> tuple[dict[str, Tensor], ...]:
    """The mean vectors, changes of buffers and reports."""
    tensors = {name: tensor.to(like.device) for name, tensor in total.tensors.items()}
    reports = {name: like.new_tensor(floating(number)) for name, number in zip(names, total.numbers, strict=True)}
    return out_of("vectors", tensors), out_of("buffers", tensors), reports


def _needed(reports: Iterable[str]) -> list[str]:
    """Return the reports that steer the rate or become columns of metrics.csv. The others only feed TensorBoard."""
    return sorted(name for name in reports if name in ("train_loss", *TOLD) or name.startswith(LOGGED))
