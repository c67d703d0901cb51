"""What a private run may know of its labels: how common each class is, or the mean and deviation of a number."""

from dataclasses import replace

import numpy as np
import torch

from fedminimax.data.dataset import Dataset, Indices, Samples
from fedminimax.data.partition import Partition, deal
from fedminimax.data.specs import DataSpec
from fedminimax.data.splitting import Names
from fedminimax.privacy.mechanism import Floats, PrivacySpec


def row_weights(dp: str, partition: Partition) -> Floats:
    """Each training row's part in a count, such that a protected row or client counts as 1."""
    weights = np.ones(len(partition.rows))
    if dp == "client":
        weights[partition.rows] = np.repeat(1 / partition.sizes, partition.sizes)
    return weights


def weights_as_dealt(spec: DataSpec, labels: Indices, owners: Names = None, groups: Names = None) -> Floats:
    """For a reader, which needs `row_weights` before there is a dataset to deal."""
    if spec.privacy.dp != "client":
        return np.ones(len(labels))
    rows = Samples(torch.empty(len(labels), 0), torch.from_numpy(labels), owners, groups)
    return row_weights("client", deal(spec.deal, Dataset(rows, rows, ()))[1])


def with_noisy_labels(dataset: Dataset, partition: Partition, spec: PrivacySpec) -> Dataset:
    weights, rows = row_weights(spec.dp, partition), len(dataset.train)
    if dataset.has_targets:
        from fedminimax.data.summaries.targets import noisy_moments  # It imports polars.

        moments = noisy_moments(dataset.train.targets.numpy(), weights, spec.for_labels())
        return replace(dataset, noisy_counts=[[rows]], target_moments=moments)
    exact = dataset.counted(np.bincount(dataset.train.labels.numpy(), weights, len(dataset.classes)))
    noisy = spec.for_labels().part(1 / len(exact)).noisy("labels", exact)
    if dataset.multilabel:
        counts = np.rint(noisy * rows / weights.sum().round()).clip(min=1).astype(np.int64)
    else:
        counts = apportioned(rows, noisy[0])[None]
    return replace(dataset, noisy_counts=counts.tolist())


def apportioned(rows: int, counts: Floats) -> Indices:
    """Whole numbers that add up to `rows` in the proportions of noisy `counts`. None is 0 if there are enough rows."""
    least, shares = int(rows >= len(counts)), counts.clip(min=1e-9)
    ends = np.rint(shares.cumsum() / shares.sum() * (rows - least * len(counts))).astype(np.int64)
    return least + np.diff(ends, prepend=0)
