"""Replies and figures as addends, and back from their sums."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedminimax.federation.messages import Replies
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.figures import BUCKETS, dense
from fedminimax.sites.masks.ring import Addend, fixed, floating
from fedminimax.sites.masks.sparse import Key
from fedminimax.sites.wire import out_of, under

HELD_OUT = ("test", "validation")


def of_reply(tensors: Mapping[str, Tensor], reports: Mapping[str, float], share: float) -> Addend:
    """`tensors` are decoded, and have one row. Counters are averaged like any other buffer."""
    rows = {name: each[0] if each.is_floating_point() else each[0].float() for name, each in tensors.items()}
    if report_names(tensors, reports) != sorted(reports):
        reports = {**reports, "squared_update": float(rows["vectors/update"].norm()) ** 2}
    return Addend(rows, [fixed(share * reports[name]) for name in sorted(reports)])


def report_names(tensors: Mapping[str, Tensor], reports: Mapping[str, object]) -> list[str]:
    """With the mean square of the updates, from which the drift follows."""
    return sorted([*reports, *["squared_update"] * ("train_loss" in reports and "vectors/update" in tensors)])


def like_reply(blank: Replies, dtype: torch.dtype) -> tuple[Addend, list[str]]:
    """What a reply's addend looks like, and the names of its numbers."""
    shapes = under("vectors", {name: torch.empty(shape, device="meta") for name, shape in blank.shapes.items()})
    for name, rows in under("buffers", blank.buffer_changes).items():
        shapes[name] = torch.empty(rows.shape[1:], device="meta")
    names = report_names(shapes, blank.reports)
    return Addend({name: each.to(dtype) for name, each in shapes.items()}, [0] * len(names)), names


def reply_in(total: Addend, names: Sequence[str], like: Tensor) -> tuple[dict[str, Tensor], ...]:
    """The mean vectors, changes of buffers and reports."""
    tensors = {name: tensor.to(like.device) for name, tensor in total.tensors.items()}
    reports = {name: like.new_tensor(floating(number)) for name, number in zip(names, total.numbers, strict=True)}
    return out_of("vectors", tensors), out_of("buffers", tensors), reports


def like_figures(labels: int) -> Addend:
    return Addend({"buckets": torch.zeros(len(HELD_OUT), labels, 2, BUCKETS, dtype=torch.int32)}, [0] * len(HELD_OUT))


def of_figures(figures: pb.Figures, labels: int, rows: Sequence[int]) -> Addend:
    """`rows` are the counts of the held-out ones, by which metrics are weighed."""
    addend, entries = like_figures(labels), dict[Key, Sequence[int]]()
    for part, counts in zip(HELD_OUT, addend.tensors["buckets"].numpy(), strict=True):
        for buckets, sides in zip(getattr(figures, part), counts, strict=False):
            sides[:] = dense(buckets)
        entries |= {("group", part, name): (x.rows, x.right) for name, x in getattr(figures, f"{part}_groups").items()}
        entries |= {("noisy", part, n): (fixed(count),) for n, count in enumerate(getattr(figures.noisy, part))}
    if figures.HasField("noisy"):
        entries["variance", "", ""] = (fixed(figures.noisy.deviation**2),)
    for place, metric in enumerate(figures.metrics):
        weight = rows[metric.name.startswith("val_")] * metric.HasField("value")
        entries["metric", "", metric.name] = (weight, fixed(weight * metric.value), (1 << 32) + place)
    if figures.metrics and figures.metrics[0].HasField("value"):
        entries["collapsed", "", ""] = (1, figures.collapsed)
    return Addend(addend.tensors, rows, entries)


def figures_in(total: Addend) -> pb.Figures:
    """Those of one site that had the rows of all, but with each metric as the mean of theirs."""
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
