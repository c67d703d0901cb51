"""Which label is positive where --positive does not say."""

import numpy as np
import pytest
import torch

from fedminimax import Config, load, train
from fedminimax.distributed.communicator import SingleProcess
from fedminimax.training.build import assemble
from tests.data.tabular.support import patients, write


def mostly(second, first):
    rows = patients(600)
    assert rows["ill"].mean() > 0.55
    return write(rows | {"ill": np.where(rows["ill"], second, first)})


def positive(**settings):
    return assemble(Config(**settings), SingleProcess(torch.device("cpu"))).config.positive


@pytest.mark.parametrize("task", ["auc", "classify"])
@pytest.mark.parametrize("pair", ["0/1", "-1/1", "No/Yes", "FALSE/TRUE", "n/y", "negative/Positive"])
def test_the_label_that_says_yes_is_positive_even_if_it_is_commoner(pair, task):
    no, yes = pair.split("/")
    assert positive(dataset=mostly(yes, no), task=task) == (yes,)


def test_of_other_labels_the_rarer_is():
    assert positive(dataset=mostly("stayed", "left")) == ("left",)
    assert positive(dataset=mostly("2", "1")) == ("1",)


def test_arrays_go_by_the_same_rule():
    np.savez("a.npz", x=np.random.default_rng(0).normal(size=(300, 2)), y=np.arange(300) % 4 > 0)
    assert positive(dataset="a.npz") == ("1",)


def test_a_stored_run_keeps_the_label_that_it_had():
    train(Config(dataset=(path := mostly("1", "0")), positive="0", rounds=10, out="run"))
    assert train(Config(dataset=path, rounds=11, out="run")).config.positive == ("0",)
    scores = load("run").predict(path)
    assert scores.filter(ill="0")["score"].mean() > scores.filter(ill="1")["score"].mean()
