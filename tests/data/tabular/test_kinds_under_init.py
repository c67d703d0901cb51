"""Under --init, the starting model settles the kind of a column whose cells leave it in doubt."""

import re
import shlex

import numpy as np
import pytest

from fedminimax import Config, InputError, train
from tests.data.tabular.support import kinds, parts, read, write


def rows(grades, seed):
    rng = np.random.default_rng(seed)
    return {"weight": rng.normal(70, 9, len(grades)).round(2), "grade": grades, "ill": np.arange(len(grades)) % 2}


def start_from(grades):
    train(Config(dataset=write(rows(grades, 0), "first.csv"), rounds=1, out="first", quiet=True, charts=False))
    return "first"


def test_grades_with_few_words_stay_categories():
    init = start_from(["1", "2", "3+"] * 60)
    path = write(rows(["1", "2"] * 99 + ["3+"], 1))
    with pytest.raises(InputError, match="is not a number"):
        read(path)
    dataset = read(path, init=init)
    assert kinds(dataset)["grade"] == "category"
    # The inputs are the weight and then the three grades.
    assert sum(part.values[:, 1:].sum(0) for part in parts(dataset)).tolist() == [99, 99, 1]


@pytest.mark.parametrize(
    "cells", [[f"{n / 7:.2f}" for n in range(180)], [f"2020-{n % 12 + 1:02}-{n % 28 + 1:02}" for n in range(180)]]
)
def test_a_stray_word_gets_only_advice_that_works(cells):
    init, path = start_from(cells), write(rows([*cells, "pending"], 1))
    with pytest.raises(InputError) as refusal:
        read(path, init=init)
    flag, value = shlex.split(re.fullmatch(r".* Correct it, or give (.*)\.", str(refusal.value))[1])
    assert flag == "--missing"
    assert sum(map(len, parts(read(path, init=init, missing=value)))) == 181
