"""Sums of the sites' ratios, against a coordinator that searches for their terms."""

import itertools
from collections import Counter

import numpy as np
import pytest

from fedminimax.data.schema import Summary
from fedminimax.data.summaries.columns import ColumnSummary
from fedminimax.data.summaries.entries import entries_of, shares_of
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.figures import Figures
from fedminimax.sites.masks import answers
from fedminimax.sites.masks.figures import addend_of
from fedminimax.utils.entries import floating

ROWS = (23, 31, 41)


def sent_of(value, rows):
    figures = Figures({"test": rows, "validation": 0}, metrics={"own": value})
    return floating(addend_of(figures, ()).entries["metric", "", "own"][1])


def test_an_accuracy_is_sent_as_its_whole_count():
    for rows in ROWS:
        assert [sent_of(right / rows, rows) for right in range(rows + 1)] == list(range(rows + 1))


@pytest.mark.parametrize("scale", [1e-6, 1, 100])
def test_a_tasks_own_ratio_is_within_a_row_and_its_sum_fits_many_sets_of_terms(scale):
    positives, found = (7, 11, 13), (4, 8, 10)

    def total(hits):
        return sum(sent_of(scale * hit / count, rows) for hit, count, rows in zip(hits, positives, ROWS, strict=True))

    candidates = list(itertools.product(*(range(count + 1) for count in positives)))
    exact = np.divide(candidates, positives) @ ROWS
    assert np.isclose(exact, np.divide(found, positives) @ ROWS, rtol=1e-9).sum() == 1
    fitting = [hits for hits in candidates if total(hits) == total(found)]
    assert all(len({hits[site] for hits in fitting}) > 1 for site in range(3))
    assert total(found) == pytest.approx(scale * np.divide(found, positives) @ ROWS, abs=3 * scale)


def test_a_logged_share_of_a_batch_fits_many_sets_of_terms():
    sizes, right = np.array([1013, 2477, 5003]), (20, 25, 28)

    def sent(count, share):
        reply = pb.Reply(reports={"logged/accuracy": count / 32}, gradients=32)
        return floating(*answers.of_reply({}, reply, share, 3, {}).numbers)

    own = [[sent(count, share) for count in range(33)] for share in sizes / sizes.sum()]
    candidates = list(itertools.product(range(33), repeat=3))
    assert (np.dot(candidates, sizes) == np.dot(right, sizes)).sum() == 1
    total = sum(own[site][count] for site, count in enumerate(right))
    fitting = [each for each in candidates if sum(own[site][count] for site, count in enumerate(each)) == total]
    assert all(len({each[site] for each in fitting}) > 3 for site in range(3))
    assert total == pytest.approx(np.dot(right, sizes) / 32 / sizes.sum(), abs=0.5 / 32)


def test_the_labels_shares_are_unbiased_and_hide_the_one_site_of_another_size():
    """Of two equal sites and a third, the true sum of the shares and the pooled count would give the third's count."""
    sizes, positives, rng = (100, 100, 1000), (30, 50, 200), np.random.default_rng(0)

    def share(rows, count):
        summary = Summary(["no", "yes"], np.array([[rows - count, count], [0, 0], [1, 1]]))
        return shares_of(summary, 1000, rng)["share", "yes", 0][0] / 1000

    sums = np.array([sum(map(share, sizes, positives)) for _ in range(400)])
    solved = (sum(positives) / 100 - sums) / (1 / 100 - 1 / 1000)
    deviation = np.sqrt(0.3 * 0.7 / 100 + 0.5 * 0.5 / 100 + 0.2 * 0.8 / 1000) / (1 / 100 - 1 / 1000)
    assert solved.std() == pytest.approx(deviation, rel=0.15)
    assert solved.mean() == pytest.approx(200, abs=4 * deviation / 20)
    assert all(share(100, 1) > 0 for _ in range(20))


def test_a_columns_sums_are_the_same_however_its_rows_are_dealt():
    def summed(ones):
        total = Counter()
        for count, rows in zip(ones, ROWS, strict=True):
            values = np.arange(rows) < count
            column = ColumnSummary(rows, 0, moments=(values.mean(), values.std()), kind="number")
            summary = Summary(["no"], np.array([[rows], [0], [1]]), {"smokes": column})
            total.update(dict(enumerate(entries_of(summary)["moments", "smokes", 0])))
        return total

    assert summed((5, 10, 15)) == summed((6, 12, 12)) == summed((20, 1, 9))
