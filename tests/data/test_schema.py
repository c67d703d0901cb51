from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedminimax.data.labels import combined
from fedminimax.data.schema import Summary, combinations_with
from fedminimax.data.summaries.plain import common_groups, without_small_sides

rows = st.lists(st.tuples(st.integers(0, 2), *[st.integers(-1, 1)] * 3), min_size=1, max_size=40)


def summary_of(rows):
    return Summary.of(combined("abc", np.array(rows)[:, 1:]), np.array(rows)[:, 0])


@given(rows)
def test_the_combinations_give_each_label_its_counts(rows):
    found = Counter()
    for marks, sizes in combinations_with(summary_of(rows).counts).items():
        for role, size in enumerate(sizes):
            found.update({(role, label, mark): size for label, mark in enumerate(marks)})
    assert found == Counter((role, label, mark) for role, *marks in rows for label, mark in enumerate(marks))


@given(rows)
def test_no_count_of_several_labels_is_small_not_even_by_difference(rows):
    told = without_small_sides(summary_of(rows).counts, 5)
    sizes = np.bincount([row[0] for row in rows], minlength=3)
    assert (told.sum(-1) == sizes[:, None]).all()
    assert not ((told > 0) & (told < 5))[sizes >= 5].any()
    assert not told[sizes < 5][..., :2].any()


def test_rare_groups_are_counted_together_or_with_the_commonest():
    assert common_groups(np.array([*"aaaabbbcd"]), 3) == {"a": 6, "b": 3}
    assert common_groups(np.array([*"aaaabbcd"]), 3) == {"a": 4, "(rare)": 4}
