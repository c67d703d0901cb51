"""`--imratio`: making positives rare among the training rows, as benchmarks of imbalanced learning do."""

from dataclasses import replace

import numpy as np

from fedminimax.config import Config
from fedminimax.data import Dataset
from fedminimax.data.labels import affirmative
from fedminimax.data.splitting import kept_at_ratio
from fedminimax.errors import InputError
from fedminimax.tasks.scoring import default_positive, positive_classes


def thinned(dataset: Dataset, config: Config) -> Dataset:
    """Validation and test rows stay as they are."""
    if dataset.multilabel:
        raise InputError("--imratio thins one label's positives, and there are several labels. Leave it out.")
    if not config.positive and len(dataset.classes) != 2:
        raise InputError("--imratio thins the positive rows. Name their labels with --positive.")
    train = dataset.train
    positive = positive_classes(dataset, config.positive or default_positive(dataset))[train.labels].numpy()
    if not (config.positive or affirmative(dataset.classes)) and config.imratio >= 0.5:
        raise InputError("--imratio thins the rarer label unless --positive names one. Give it, or a share below 0.5.")
    kept = kept_at_ratio(config.imratio, train.labels.numpy(), train.owners, positive)
    line = f"{'imratio':<8} kept {positive[kept].sum():,} of the {positive.sum():,} positive training rows"
    description = "\n".join([*dataset.description.splitlines(), line])
    return replace(dataset, train=train.select(np.flatnonzero(kept)), description=description)
