"""What both ends build a task on in place of the pooled rows, which neither has."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from fedminimax.config import Config
from fedminimax.data import Dataset, Partition, Samples
from fedminimax.data.tabular import description, encoding
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import PARTS, encoding_of
from fedminimax.utils.digest import digest
from fedminimax.utils.text import counted


class Blanks(Samples):
    """Rows of which only the labels are known. They all share one made-up row's memory."""

    def to(self, device: torch.device, *_: Any) -> Samples:
        return Blanks(self.values[:1].to(device).expand(self.values.shape), self.labels.to(device))


@dataclass(frozen=True)
class StandIn(Dataset):
    """Blank rows with the labels of all sites. A task that is built on them finds the pooled positive share."""

    mean_shares: tuple[float, ...] = ()

    @classmethod
    def of(cls, agreement: pb.Agreement, config: Config) -> Self:
        layout, classes, rule = agreement.survey.layout, agreement.plan.classes, encoding_of(agreement, config)
        shape = (sum(map(encoding.width, rule["columns"])),) if rule and "columns" in rule else tuple(layout.shape)
        row = torch.linspace(-1, 1, math.prod(shape)).view(shape)
        row = (127.5 * (row + 1)).byte() if layout.is_pixels else row
        train, validation, test = (
            Blanks(row.expand(sum(counts), *shape), torch.repeat_interleave(torch.tensor(counts)))
            for counts in ([getattr(label, part) for label in classes] for part in PARTS)
        )
        dataset = cls(train, test, tuple(label.name for label in classes), validation or None, encoding=rule)
        dataset = replace(dataset, mean_shares=tuple(agreement.plan.mean_shares))
        if not (rule and "columns" in rule):
            return dataset
        lines = {"table": description.describe_rows(counted(len(agreement.founders), "site"), dataset, 0, 0)}
        lines |= description.describe_columns(rule["columns"], dict(sorted(agreement.dropped.items())))
        lines |= description.describe_labels(rule["label"], dataset, config.positive)
        return replace(dataset, description=description.described(lines))

    def mean_class_shares(self, partition: Partition) -> NDArray[np.float64] | None:
        """A site does not know the others' rows, so the plan tells both ends."""
        return np.array(self.mean_shares) if self.mean_shares else None

    def digest(self) -> str:
        return digest(repr((self.classes, self.encoding, self.train.shape)), self.train.labels)


def partition_of(agreement: pb.Agreement) -> Partition:
    """Which of the stand-in's rows each site holds. One that was not there at the start has none, but the mean size."""
    sites = list(agreement.plan.sites)
    held = np.zeros((len(sites), len(agreement.plan.classes)), np.int64)
    for name, summary in agreement.founders.items():
        held[sites.index(name)] = [label.train for label in summary.labels]
    # The stand-in's rows are in the order of their classes.
    owners, sizes = np.repeat(np.tile(np.arange(len(sites)), held.shape[1]), held.T.flatten()), held.sum(1)
    starts = np.where(sizes, sizes.cumsum() - sizes, len(owners))
    sizes = np.where(sizes, sizes, len(owners) // len(agreement.founders))
    return Partition(np.argsort(owners, kind="stable"), starts, sizes, np.array(sites))
