"""The folds of the training rows, which an ensemble's members leave out. Those rows can then validate it too."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedminimax.config import Config
from fedminimax.data import Samples
from fedminimax.data.splitting import places_for_folds

# The field that says which fold's members leave a row out. It is the number of folds if none does.
FOLD = "fold of the row"
# With a single fold, the members leave out one of so many parts, from which the blend learns.
PARTS_FOR_ONE_FOLD = 10


def parts_for(folds: int) -> int:
    return folds if folds > 1 else PARTS_FOR_ONE_FOLD


def may_validate_out_of_fold(config: Config) -> bool:
    """Rows that the user has chosen, or the latest ones, stand for other data than the training rows do."""
    is_at_random = config.validation_share > 0 and not (config.split_column or config.time_column)
    return is_at_random and not config.init


def with_folds(train: Samples, folds: int) -> Samples:
    """A group's rows are in one fold, at whichever client they lie. Other rows are stratified by client and label."""
    parts = parts_for(folds)
    if train.group_names is None:
        own = (places_for_folds(train.labels.cpu().numpy(), train.owners, train.groups) * parts).astype(np.int64)
    else:
        own = train.group_names % parts
    return _in_folds(train, torch.from_numpy(own).clamp(max=folds))


def beside_held_out(train: Samples, validation: Samples | None, folds: int) -> Samples:
    """Return the training rows, which have their folds, followed by the validation rows."""
    if validation is None:
        return replace(train)  # A task knows its validation rows by their identity.
    return Samples.joined(train, _in_folds(validation, torch.full((len(validation),), folds)))


def out_of_fold(blends: Tensor, samples: Samples) -> Tensor:
    """From [rows, folds, outputs], return what the members that have not learnt each row make of it."""
    choices = torch.cat([blends, blends.mean(1, keepdim=True)], 1)
    return choices[torch.arange(len(samples), device=blends.device), samples.fields[FOLD]]


def _in_folds(samples: Samples, folds: Tensor) -> Samples:
    return replace(samples, fields={**samples.fields, FOLD: folds.to(samples.device)})
