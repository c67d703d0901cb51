"""The bounds on which masked sites agree."""

import math
from collections import Counter
from datetime import UTC, datetime

import numpy as np
import pytest

from fedminimax.data.summaries.bounds import bounds_told, common_bounds


def agreed(kind, *ranges):
    told = [bounds_told(np.linspace(*ends, 100 + 9 * site), kind, 5) for site, ends in enumerate(ranges)]
    words = Counter(word for each in told for word in each.drop_nulls())
    assert set(words.values()) <= {5 * (sites + 1) for sites in range(len(ranges))}
    return common_bounds(words)


@pytest.mark.parametrize(
    ("ranges", "bounds"),
    [
        ([(1, 365), (1, 365)], (1, 365)),
        ([(-12.3, 361), (-12.9, 368)], (-13, 370)),
        ([(0, 360), (0, 364)], (0, 370)),
        ([(18, 90), (18, 90), (2, 17)], (-math.inf, math.inf)),
    ],
)
def test_a_bound_is_the_tightest_that_every_site_tells(ranges, bounds):
    assert agreed("number", *ranges) == bounds


def test_dates_are_bounded_by_years_months_or_days():
    def at(*moment):
        return datetime(*moment, tzinfo=UTC).timestamp()

    ranges = (at(1931, 3, 4), at(2024, 2, 11)), (at(1931, 9, 9), at(2024, 1, 20))
    assert agreed("date", *ranges) == (at(1931, 1, 1), at(2024, 2, 29, 23, 59, 59))
