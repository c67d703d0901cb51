"""Replies and figures as addends, and back from their sums.

A sum of ratios whose denominators are known, such as Σ rows·AUC, can be solved for its terms if it is exact enough.
So a figure that follows from pooled counts is not sent at all, and any other is rounded to about one row's worth.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from fedminimax.federation.auto_rate import TOLD
from fedminimax.federation.messages import Replies, Request
from fedminimax.federation.transforms.privacy import ClientPrivacy
from fedminimax.federation.worker import Worker
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.figures import BUCKETS, dense
from fedminimax.sites.masks.ring import Addend, fixed, floating
from fedminimax.sites.masks.sparse import Key
from fedminimax.sites.wire import out_of, under
from fedminimax.tasks.task import LOGGED

HELD_OUT = ("test", "validation")
# A classifier's losses are means over its rows, so the sum of the sites' totals is the same however the rows are dealt.
ROW_LOSSES = ("test_loss", "val_loss", "robust_loss", "val_robust_loss")
# Their totals are rounded to this, which removes the rounding errors that would tell one dealing from another.
LOSS_STEP = 2.0**-14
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
        numbers.append(fixed(share * value if name in TOLD else _rounded(share * value, _unit_of(value) / rows_seen)))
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


def like_figures(labels: int) -> Addend:
    return Addend({"buckets": torch.zeros(len(HELD_OUT), labels, 2, BUCKETS, dtype=torch.int32)}, [0] * len(HELD_OUT))


def of_figures(figures: pb.Figures, labels: int, pooled: Collection[str], row_losses: Collection[str]) -> Addend:
    """Of the `pooled` metrics only the names are sent. The others are weighed by the held-out rows."""
    rows = (figures.rows.test, figures.rows.validation)
    addend, entries = like_figures(labels), dict[Key, Sequence[int]]()
    for part, counts in zip(HELD_OUT, addend.tensors["buckets"].numpy(), strict=True):
        for buckets, sides in zip(getattr(figures, part), counts, strict=False):
            sides[:] = dense(buckets)
        entries |= {("group", part, name): (x.rows, x.right) for name, x in getattr(figures, f"{part}_groups").items()}
        entries |= {("noisy", part, n): (fixed(count),) for n, count in enumerate(getattr(figures.noisy, part))}
    if figures.HasField("noisy"):
        entries["variance", "", ""] = (fixed(figures.noisy.deviation**2),)
    for place, metric in enumerate(figures.metrics):
        is_sent = metric.HasField("value") and metric.name not in pooled
        weight = rows[metric.name.startswith("val_")] if is_sent else 0
        step = LOSS_STEP if metric.name in row_losses else _unit_of(metric.value)
        total = _rounded(weight * metric.value, step) if is_sent else 0
        entries["metric", "", metric.name] = (weight, fixed(total), (1 << 32) + place)
    if figures.metrics and figures.metrics[0].HasField("value"):
        entries["collapsed", "", ""] = (1, figures.collapsed)
    return Addend(addend.tensors, rows, entries)


def figures_in(total: Addend) -> pb.Figures:
    """Those of one site that had the rows of all, but with each metric that was sent as the mean of theirs."""
    figures, metrics = pb.Figures(), []
    for part, counts, count in zip(HELD_OUT, total.tensors["buckets"].tolist(), total.numbers, strict=True):
        for sides in counts if count else ():
            negatives, positives = ({place: n for place, n in enumerate(side) if n > 0} for side in sides)
            getattr(figures, part).add(negatives=negatives, positives=positives)
    for (kind, told_of, name), (first, second, third) in sorted(total.entries.items()):
        if kind == "group":
            getattr(figures, f"{told_of}_groups")[name].CopyFrom(pb.Hits(rows=first, right=second))
        elif kind == "noisy":
            getattr(figures.noisy, str(told_of)).append(floating(first))
        elif kind == "variance":
            figures.noisy.deviation = math.sqrt(floating(first))
        elif kind == "collapsed":
            figures.collapsed = 2 * second > first
        else:
            sites, places = divmod(third, 1 << 32)
            value = floating(second) / first if first else None
            metrics.append((places / sites, pb.Metric(name=str(name), value=value)))
    figures.metrics.extend(metric for _, metric in sorted(metrics, key=lambda pair: pair[0]))
    return figures


def _needed(reports: Iterable[str]) -> list[str]:
    """Return the reports that steer the rate or become columns of metrics.csv. The others only feed TensorBoard."""
    return sorted(name for name in reports if name in ("train_loss", *TOLD) or name.startswith(LOGGED))


def _unit_of(value: float) -> float:
    """Return the least power of two that is as large as a mean, which is about what one row adds to its total."""
    return 2.0 ** math.ceil(math.log2(abs(value))) if 1e-300 < abs(value) < 1e300 else 1.0


def _rounded(value: float, step: float) -> float:
    return value - math.remainder(value, step) if math.isfinite(value) else value
