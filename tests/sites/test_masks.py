"""The arithmetic under the masks, against plain sums."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedminimax.data.schema import Summary
from fedminimax.data.summaries.columns import ColumnSummary
from fedminimax.data.summaries.entries import entries_of, outline_of, summary_of
from fedminimax.data.summaries.histogram import Histogram
from fedminimax.sites import masks
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.masks import sparse
from fedminimax.sites.masks.ring import BOUND_STEP_BITS, Addend, Packed
from fedminimax.utils.entries import fixed, floating

NUMBERS = st.integers(-(2**340), 2**340)


def added(addends, sum):
    total = Packed.zero(*addends[0].sizes(sum))
    for number, addend in enumerate(addends):
        own = Packed.of(addend, 1 / len(addends), sum)
        own.add_masks([(bytes([number]) * 16, 1), (bytes([(number + 1) % len(addends)]) * 16, -1)])
        total.add(Packed.read(own.tensors()))
    return total.opened(addends[0], sum)


@given(st.lists(st.tuples(NUMBERS, NUMBERS, st.dictionaries(st.text(max_size=30), NUMBERS, max_size=9)), min_size=2))
def test_numbers_and_entries_add_up_exactly_or_ask_for_more_room(sites):
    addends = [Addend({}, (a, b), {(key,): (value,) for key, value in own.items()}) for a, b, own in sites]
    expected, size = Counter(), pb.Sum(cells=8, key_numbers=1)
    for *_, own in sites:
        expected.update(own)
    while True:
        _, numbers, _, table = added(addends, size)
        try:
            entries = sparse.entries_in(table, size.cells, size.key_numbers)
            break
        except sparse.TooSmallError as error:
            setattr(size, error.args[0], 2 * getattr(size, error.args[0]))
    assert numbers == [sum(site[place] for site in sites) for place in (0, 1)]
    assert entries == {(key,): [value, 0, 0] for key, value in expected.items()}


@pytest.mark.parametrize("power", [-60, 0, 60])
def test_a_mean_of_floats_is_as_exact_as_a_float(power):
    rows = torch.rand(5, 70_000, generator=torch.Generator().manual_seed(0)).sub(0.5) * 2.0**power
    tensors, _, bounds, _ = added([Addend({"x": row}) for row in rows], pb.Sum(exponents=[power - 24]))
    assert (tensors["x"] - rows.double().mean(0)).abs().max() < 3 * 2.0 ** (power - 24)
    # Each site tells its part of the bound in whole steps, rounded up.
    step = 2.0 ** (power - 24 + BOUND_STEP_BITS)
    assert bounds["x"] == float((rows.double().abs().amax(1) / 5 / step).ceil().sum()) * step


@pytest.mark.parametrize("wild", [1e9, math.nan, math.inf])
def test_a_site_that_overflows_spoils_the_sum_and_does_not_leave_that_of_the_others(wild):
    rows = torch.ones(3, 5000)
    rows[0, 7] = wild
    addends = [Addend({"x": row}, [fixed(float(row.sum()))]) for row in rows]
    tensors, (total,), bounds, _ = added(addends, pb.Sum(exponents=[-23]))
    assert not bounds["x"] < 2**8
    assert not tensors["x"].std() < 100
    assert math.isnan(floating(total)) != math.isfinite(wild)


@given(st.integers(3, 1000))
def test_no_two_sets_that_differ_by_a_site_can_both_be_opened(members):
    assert masks.threshold(members) + masks.threshold(members + 1) > members + 1
    assert 2 * masks.threshold(members) > members + 1


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (1e12, 0.25), (0, 1e-40), (-3e90, 1e88)])
def test_pooled_histograms_are_those_that_the_single_ones_add_up_to(shift, scale):
    rng, summaries = np.random.default_rng(0), []
    for rows in (40, 90, 300):
        values = shift + scale * np.where(rng.random(rows) < 0.3, 0, rng.lognormal(size=rows))
        column = ColumnSummary(rows, 0, bins=Histogram.of(values, 5).bins(), kind="number")
        summaries.append(Summary(["no", "yes"], np.array([[rows - 9, 9], [0, 0], [2, 1]]), {"x": column}))
    total = {}
    for entries in map(entries_of, summaries):
        total |= {
            key: [a + b for a, b in zip(own, total.get(key, [0] * 3), strict=True)] for key, own in entries.items()
        }
    pooled = summary_of(total, outline_of(summaries[0], True), 3, True)
    expected = Histogram.added(each for summary in summaries for each in summary.columns["x"].bins)
    np.testing.assert_allclose(
        Histogram.added(pooled.columns["x"].bins).bins(), expected.bins(), rtol=1e-4 if shift else 1e-12
    )
    assert pooled.counts.tolist() == [[403, 27], [0, 0], [6, 3]]
