"""A site's own rows: what it tells of them, and the dataset that they become under the plan."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedminimax.config import Config
from fedminimax.config.data_kinds import AT_SITES, kind_of
from fedminimax.config.privacy import covers_statistics
from fedminimax.config.settings import adapted
from fedminimax.data import Dataset, Samples
from fedminimax.data.dataset import Indices
from fedminimax.data.noisy_labels import apportioned
from fedminimax.data.tabular.encoding import Encoding
from fedminimax.errors import InputError
from fedminimax.privacy.mechanism import Mechanism
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.common import classes_of
from fedminimax.sites.site.consent import RefusalError
from fedminimax.sites.terms import ONE_LABEL
from fedminimax.sites.wire import MalformedError
from fedminimax.training.build import read_data


def kind_at_site(own: Config) -> str:
    kind = kind_of(own.dataset)
    if own.dataset in AT_SITES or kind not in AT_SITES.values():
        raise InputError("a LIBSVM file's encoding is fitted to that one file, so sites cannot share it. Give a table.")
    if kind == "table" and Path(own.dataset).is_dir():
        raise InputError(f"{own.dataset} is a folder, whose tables would each be a site. Give this site's one file.")
    return kind


def check_size(train: int, test: int, config: Config) -> None:
    if train < config.fewest_rows or not test:
        raise InputError(
            f"the site has {train} training and {test} test rows. It needs a test row, and {config.fewest_rows} "
            "training rows (--fewest-rows) to hide each among. Add rows."
        )


def class_codes(labels: Sequence[str], classes: Sequence[str], is_table: bool) -> Indices:
    codes = classes_of(labels, classes, is_table)
    if None in codes:
        raise MalformedError("a plan that lacks one of this site's labels")
    return np.array(codes, np.int64)


def label_counts(names: Sequence[str], counts: Indices, config: Config) -> list[pb.Label]:
    """`counts` is [train, validation and test, labels]. In a private study, all three get the noisy training shares."""
    if covers_statistics(config):
        noisy = Mechanism.for_labels(config).noisy("labels", counts[0].astype(float))
        counts = np.stack([apportioned(rows, noisy) for rows in counts.sum(1).tolist()])
    rows = zip(names, *counts.tolist(), strict=True)
    return [pb.Label(name=name, train=a, validation=b, test=c) for name, a, b, c in rows]


class SampleRows:
    """Arrays, images and logs. They need no fitted encoding, so the site reads and splits them as any run would."""

    def __init__(self, config: Config, own: Config) -> None:
        self._config = config
        self._dataset = dataset = read_data(adapted(config, dataset=own.dataset))
        if dataset.multilabel:
            raise RefusalError(ONE_LABEL)
        check_size(len(dataset.train), len(dataset.test), config)
        self.layout = pb.Layout(shape=dataset.train.shape, is_pixels=dataset.train.values.dtype == torch.uint8)

    def summary(self, survey: pb.Survey) -> pb.Summary:
        if survey.layout != self.layout:
            raise MalformedError("a survey of other samples than this site's")
        data = self._dataset
        counts = [
            part.labels.bincount(minlength=len(data.classes)).tolist() if part else [0] * len(data.classes)
            for part in (data.train, data.validation, data.test)
        ]
        return pb.Summary(labels=label_counts(data.classes, np.array(counts), self._config))

    def dataset(self, classes: tuple[str, ...], encoding: Encoding | None) -> Dataset:
        data = self._dataset
        codes = torch.from_numpy(class_codes(data.classes, classes, is_table=False))
        train, test = (Samples(part.values, codes[part.labels]) for part in (data.train, data.test))
        validation = data.validation and Samples(data.validation.values, codes[data.validation.labels])
        return replace(data, train=train, validation=validation, test=test, classes=classes)
