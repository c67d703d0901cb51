"""Labels that are real numbers, on synthetic rows: a task asks for them in one line."""

import numpy as np
import polars as pl
import pytest
import torch

from fedminimax import Evaluation, InputError, Losses, Task
from tests.support import build

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 2)).round(4)
VISITS = RNG.poisson(np.exp(1 + X[:, 0] / 2))


class Poisson(Task):
    label_kind = "number"

    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.model = self.classifier(outputs=1, are_logits=False)
        self.primal, self.dual = {"network": self.model}, {}

    def losses(self, point, batch):
        log_rates = point.run("network", batch.inputs).view(batch.targets.shape)
        return Losses(log_rates.exp() - batch.targets.to(log_rates.dtype) * log_rates)

    def evaluate(self, samples):
        errors = self.outputs(self.model, samples).flatten().exp() - samples.targets
        return Evaluation({"error": errors.abs().mean().item()})


@pytest.fixture(autouse=True)
def synthetic_files(own_folder_and_no_network):
    pl.DataFrame({"a": X[:, 0], "b": X[:, 1], "visits": VISITS}).write_csv("rows.csv")
    np.savez("rows.npz", x=X, y=VISITS)


def all_targets(dataset):
    return torch.cat([part.targets for part in (dataset.train, dataset.validation, dataset.test) if part])


@pytest.mark.parametrize("file", ["rows.csv", "rows.npz"])
def test_whole_numbers_reach_a_task_that_asks_for_numbers_as_targets(file):
    targets = all_targets(build(task=Poisson, dataset=file, model="linear").task.dataset)
    assert targets.is_floating_point()
    assert sorted(targets.tolist()) == sorted(VISITS)


def test_data_that_has_only_classes_is_refused():
    with pytest.raises(InputError, match="needs numbers to predict, and digits has classes"):
        build(task=Poisson, dataset="digits")


def test_an_unknown_kind_of_label_is_refused():
    with pytest.raises(InputError, match='Write "class" or "number"'):
        build(task=type("Counts", (Poisson,), {"label_kind": "count"}), dataset="rows.csv")
