import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedminimax import Config
from fedminimax.data.specs import SplitSpec
from fedminimax.data.splitting import TEST, TRAIN, VALIDATION, roles
from fedminimax.training.build import read_data


def as_set(samples):
    return {row.numpy().tobytes() for row in samples.values}


def test_validation_rows_come_from_the_training_rows_whatever_the_seed():
    plain, first, second = (
        read_data(Config(validation_share=s, seed=seed)) for s, seed in ((0, 0), (0.2, 0), (0.2, 1))
    )
    assert plain.validation is None
    assert torch.equal(first.test.values, plain.test.values)
    assert torch.equal(first.validation.values, second.validation.values)
    assert as_set(first.train) == as_set(plain.train) - as_set(first.validation)
    assert (first.validation.labels.bincount() - 0.2 * plain.train.labels.bincount()).abs().max() < 1


rows = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(0, 20)), min_size=1, max_size=200)


@given(rows, st.integers(2, 6), st.booleans())
def test_folds_test_every_row_once_and_never_part_a_group(rows, folds, grouped):
    labels, owners, groups = np.array(rows).T
    groups = groups if grouped else None
    configs = [Config(folds=folds, fold=fold + 1, validation_share=0.3) for fold in range(folds)]
    assigned = np.array([roles(SplitSpec.of(config), labels, owners, groups) for config in configs])
    assert ((assigned == TEST).sum(0) == 1).all()
    for fold in assigned:
        if grouped:
            assert all(len(set(fold[groups == group])) == 1 for group in groups)
            continue
        assert set(owners[fold == VALIDATION]) <= set(owners[fold == TRAIN])
        for label, owner, _ in rows:
            stratum = (labels == label) & (owners == owner)
            assert abs((fold[stratum] == TEST).sum() - stratum.sum() / folds) < 1


@given(rows)
def test_a_clients_split_depends_on_its_own_rows_alone(rows):
    labels, owners, _ = np.array(rows).T
    config, own = Config(validation_share=0.2), owners == owners[0]
    assert (
        roles(SplitSpec.of(config), labels, owners, None)[own]
        == roles(SplitSpec.of(config), labels[own], owners[own], None)
    ).all()


def test_clients_of_one_row_still_give_a_fifth():
    count = 20_000
    assigned = roles(SplitSpec.of(Config()), np.zeros(count, int), np.arange(count), None)
    assert abs((assigned == TEST).mean() - 0.2) < 4 * np.sqrt(0.16 / count)
