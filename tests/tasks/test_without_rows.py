"""In a study of real sites, a task is built on the schema alone."""

import numpy as np
import pytest
import torch

from fedminimax import Config, InputError
from fedminimax.data.schema import RemoteSamples, Schema, SitePartition
from fedminimax.distributed.connect import connect
from fedminimax.tasks.classify import Classify
from fedminimax.training.build import assemble_dealt

TOLD = np.array([[500, 20], [400, 80]])
SCHEMA = Schema((1, 8, 8), True, ("0", "1"), np.array([TOLD.sum(0), [190, 30], [180, 20]]))


def built(**settings):
    sites = SitePartition(np.arange(0), np.zeros(2, int), TOLD.sum(1), np.array(["east", "west"]), told=TOLD)
    config = Config(dataset="npz-at-sites", clients=2, **settings)
    return assemble_dealt(config, connect("cpu"), SCHEMA.without_rows(), sites)


@pytest.mark.parametrize("task", ["auc", "classify", "robust", "fair", "gan"])
def test_no_built_in_task_asks_for_a_row(task, monkeypatch):
    monkeypatch.setattr(RemoteSamples, "labels", property(lambda _: pytest.fail("a label was asked for")))
    monkeypatch.setattr(type(SCHEMA.without_rows()), "digest", lambda _: "")
    parts = built(task=task)
    assert parts.task.dataset.class_sizes() == (900, 100)
    assert parts.task.can_choose()


def test_the_positive_share_is_the_pooled_one():
    assert built(task="auc").task.p == pytest.approx(0.1)


def test_an_own_task_may_count_the_pooled_labels_but_not_read_inputs():
    class Counting(Classify):
        def __init__(self, config, dataset):
            super().__init__(config, dataset)
            self.counts, self.shape = torch.bincount(dataset.train.labels), dataset.train.shape

    class Centring(Classify):
        def __init__(self, config, dataset):
            super().__init__(config, dataset)
            self.mean = dataset.train.inputs(slice(None)).mean()

    task = built(task=Counting).task
    assert (task.counts.tolist(), task.shape) == ([900, 100], (1, 8, 8))
    with pytest.raises(InputError, match="only in its losses and evaluation"):
        built(task=Centring)
