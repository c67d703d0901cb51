"""Noisy counts of groups that add up over sites, though each site names only the groups that are common at home.

A group stands for a fixed random vector of length 1, and a site tells the sum of its rows' vectors, with noise. Once
any site has named a group, the total shows that group's rows at every site. The sum itself holds no name.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence

import numpy as np

from fedminimax.data.noisy_labels import apportioned
from fedminimax.data.schema import RARE_GROUP
from fedminimax.privacy.mechanism import Floats, Mechanism

LENGTH = 512
# A sketch ends with the variance of its noise, which adds up too. It fills whole entries of a masked sum.
SIZE = LENGTH + 1
# The rows of unnamed groups are counted as a group if they are so many deviations of the noise.
SURE = 4


def sketch_of(rows: Mapping[str, float], mechanism: Mechanism) -> list[float]:
    exact = sum((count * _vector(name) for name, count in sorted(rows.items())), np.zeros(LENGTH))
    return [*mechanism.noisy("sketch of the groups", exact).tolist(), mechanism.deviation**2]


def can_be(sketch: Sequence[float], most_rows: int) -> bool:
    """Whether so many rows, and noise, can give this sketch."""
    return len(sketch) == SIZE and sketch[-1] > 0 and bool((np.abs(sketch) < most_rows**2).all())


def sizes_from(sketches: Sequence[Sequence[float]], told: Mapping[str, int]) -> dict[str, int]:
    """Return the rows of each named group, and of the rest. `told` has them by the sites that named each."""
    names, rows = sorted(told.keys() - {RARE_GROUP}), sum(told.values())
    if not names:
        return dict(told)
    total = np.sum(sketches, axis=0)
    sums, variance = total[:-1], total[-1]
    vectors, first = np.stack([_vector(name) for name in names]), np.array([told[name] for name in names])
    # The slight pull towards the told counts decides where there are more names than the sketch can tell apart.
    precision = vectors @ vectors.T + variance * (len(names) / rows) ** 2 * np.eye(len(names))
    counts = first + np.linalg.solve(precision, vectors @ (sums - first @ vectors))
    rest = rows - counts.sum()
    if rest > SURE * math.sqrt(variance * np.linalg.inv(precision).sum()):
        names, counts = [*names, RARE_GROUP], np.append(counts, rest)
    return {RARE_GROUP: 0} | dict(zip(names, apportioned(rows, counts).tolist(), strict=True))


def _vector(name: str) -> Floats:
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(name.encode()).digest(LENGTH // 8), np.uint8))
    signs: Floats = 2.0 * bits - 1
    return signs / math.sqrt(LENGTH)
