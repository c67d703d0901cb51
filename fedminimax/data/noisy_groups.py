"""What a private run may know of its subgroups: which are too common to be one row's, and about how large they are."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from fedminimax.data.dataset import Dataset, Samples, Subgroup
from fedminimax.data.noisy_labels import apportioned, row_weights
from fedminimax.data.partition import Partition
from fedminimax.data.schema import RARE_GROUP
from fedminimax.privacy.mechanism import Floats, Mechanism, PrivacySpec
from fedminimax.utils.digest import digest
from fedminimax.utils.text import quoted, some

# The rows of unnamed groups are counted as a group if they are so many deviations of the noise.
SURE = 5


def rows_by_name(names: NDArray[np.str_], weights: Floats) -> dict[str, float]:
    distinct, places = np.unique(names, return_inverse=True)
    return dict(zip(distinct.tolist(), np.bincount(places, weights).tolist(), strict=True))


def common_subgroups(
    exact: Mapping[str, float], classes: Sequence[str], most_values: int, mechanism: Mechanism
) -> dict[str, float]:
    """Return the subgroups that may be named, each with an even part of its whole group's noisy count.

    A name may end in the row's label. A group is then named by all of its rows, and has a name for each of the
    `classes`, so that its rarer labels are not lost.
    """
    groups_named, of_groups = dict[str, tuple[str, ...]](), defaultdict[str, float](float)
    for name, rows in exact.items():
        whole_group = Subgroup.named(name)._replace(label=None)
        groups_named[whole_group.name] = whole_group.groups
        of_groups[whole_group.name] += rows
    common = mechanism.common("groups", of_groups, most_values)
    labels = [None] if Subgroup.named(next(iter(exact))).label is None else list[str | None](classes)
    return {
        Subgroup(groups_named[name], label).name: common[name] / len(labels)
        for name in sorted(common.keys() - {RARE_GROUP})
        for label in labels
    }


def noisy_sizes(names: NDArray[np.str_], classes: Sequence[str], weights: Floats, whole: Mechanism) -> dict[str, int]:
    """Return the rows of each subgroup that may be named, and of the rest. `names` are those of all training rows."""
    exact, half = rows_by_name(names, weights), whole.part(1 / 2)
    named = list(common_subgroups(exact, classes, round(1 / weights.min()), half))
    counts = [exact.pop(name, 0.0) for name in named]
    noisy = half.noisy(f"subgroups {digest(*named)}", np.array([*counts, sum(exact.values())], float))
    if noisy[-1] > SURE * half.deviation or not named:
        named.append(RARE_GROUP)
    sizes = apportioned(len(names), noisy[: len(named)])
    return {RARE_GROUP: 0} | dict(zip(named, sizes.tolist(), strict=True))


def with_noisy_groups(dataset: Dataset, partition: Partition, spec: PrivacySpec) -> Dataset:
    """Return the dataset with only those subgroups that a study of the same rows could name."""
    if dataset.train.subgroups is None:
        return dataset
    names, weights = np.array(dataset.subgroups), row_weights(spec.dp, partition)
    noisy = noisy_sizes(names[dataset.train.subgroups.numpy()], dataset.classes, weights, spec.for_groups())
    sizes = dict(sorted(noisy.items()))
    places = {name: place for place, name in enumerate(sizes)}
    new_places = torch.tensor([places.get(name, places[RARE_GROUP]) for name in dataset.subgroups])

    def renamed(part: Samples) -> Samples:
        assert part.subgroups is not None
        return replace(part, subgroups=new_places[part.subgroups], subgroup_names=names[part.subgroups.numpy()])

    return replace(
        dataset,
        train=renamed(dataset.train),
        validation=dataset.validation and renamed(dataset.validation),
        test=renamed(dataset.test),
        subgroups=list(sizes),
        noisy_subgroup_sizes=list(sizes.values()),
        warnings=(*dataset.warnings, *_hidden([name for name in dataset.subgroups if name not in sizes])),
    )


def _hidden(names: Sequence[str]) -> list[str]:
    """Return a warning for the rows' owner, who may know what the noise hides."""
    groups = dict.fromkeys(quoted(", ".join(Subgroup.named(name).groups)) for name in names)
    if not groups:
        return []
    return [
        f"the privacy noise hides {some(groups)}, which the run therefore does not treat as a group. "
        "Raise --statistics-epsilon, or join small groups."
    ]
