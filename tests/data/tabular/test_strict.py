"""Tables that would give a wrong result under the defaults are refused, unless --strict is false."""

import re

import pytest

from fedminimax import Config, InputError, train
from fedminimax.cli import main
from tests.data.tabular.support import customers, patients, read, write
from tests.support import build


def labelled(labels):
    return write(customers() | {"churn": (labels.split() * 20)[:60]})


def visits(name="patient_id", **more):
    return write({name: [row // 4 for row in range(200)], **more} | patients())


@pytest.mark.parametrize("task", ["auc", "classify"])
def test_a_yes_beside_a_positive_1_is_refused_with_a_fix_that_works(task):
    table = labelled("0 1 no Yes")
    with pytest.raises(InputError, match=r"'1' would count as positive, but 'Yes' as negative.* --positive 1,Yes\."):
        build(task=task, dataset=table, positive="1")
    assert build(task=task, dataset=table, positive="1,Yes").task.is_positive.tolist() == [False, True, False, True]
    assert "as negative" in " ".join(build(task=task, dataset=table, positive="1", strict=False).warnings())


def test_one_answer_does_not_become_two_classes():
    with pytest.raises(InputError, match="would be different classes"):
        read(labelled("0 1 no yes"), task="classify")


@pytest.mark.parametrize(("labels", "positive"), [("1 y a b c", "1"), ("N F V", "F"), ("-1 1 unknown", "-1")])
def test_classes_that_only_look_like_answers_stay_apart(labels, positive):
    assert len(read(labelled(labels), positive=positive).classes) == len(labels.split())


@pytest.mark.parametrize("name", ["patient_id", "Subject ID", "MRN"])
def test_a_patient_in_two_splits_is_refused_even_if_the_column_is_dropped(name):
    for settings in ({}, {"drop_columns": [name]}):
        with pytest.raises(InputError, match=f"patients of '{name}'.* --group-column"):
            read(visits(name), **settings)
    # Each of the two classes rounds its own fifth.
    assert abs(len(read(visits(name), strict=False).test) - 40) <= 1
    dataset = read(visits(name), group_column=name)
    assert not set(dataset.train.groups) & set(dataset.test.groups)


def test_a_users_own_split_and_sites_that_number_alike_are_accepted():
    read(visits(part=["train", "train", "train", "test"] * 50), split_column="part")
    read(
        write({"patient": [row // 2 for row in range(200)], "site": ["a", "b"] * 100} | patients()),
        client_column="site",
    )


@pytest.mark.usefixtures("with_exact_statistics")
def test_a_run_from_before_these_refusals_goes_on():
    settings = {"dataset": visits(), "scaling": "exact", "out": "run"}
    file = train(Config(**settings, strict=False, rounds=1)).folder / "config.toml"
    file.write_text(re.sub(r"(?m)^(strict|scaling) = .*\n", "", file.read_text()))
    for rounds in ("2", "3"):
        assert main(["--out", "run", "--rounds", rounds]) == 0


def test_the_label_may_name_subjects():
    assert len(read(visits("subject"), label="subject", task="classify").classes) == 50
