"""The sums by which a model is held to its limits show no training row. All rows are synthetic."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

from fedminimax.data import Samples
from fedminimax.distributed.communicator import SingleProcess
from fedminimax.tasks.limits.counting import TrainingRows
from fedminimax.tasks.limits.features import LastLayer, products_that_hide_rows
from fedminimax.tasks.limits.rates import ALL, Cell, Limits
from tests.support import build, play

FEWEST_ROWS = 5
BOTH_GROUPS = [Cell((group,), side) for group in ("a", "b") for side in (False, True)]


def training_rows(network, layer, inputs, cells, places):
    config = SimpleNamespace(constraint="demographic_parity", slack=0.02, max_fpr=0, fewest_rows=FEWEST_ROWS)
    limits = Limits.of(config, [ALL, "a", "b"], cells, np.bincount(places))
    samples, alone = Samples(inputs, torch.zeros(len(inputs), dtype=torch.int64)), SingleProcess(torch.device("cpu"))
    return TrainingRows(network, LastLayer(layer), samples, (cells, places), limits, FEWEST_ROWS, alone)


def nearest_row(sums, rows):
    """Return how near any sum, or difference of two, comes to a row. A sum's last entry is its weight."""
    combined = torch.cat([sums, (sums[:, None] - sums).flatten(0, 1)])
    combined = combined[combined[:, -1].abs() > 1e-9 * sums[:, -1].abs().max()]
    assert len(combined)
    return torch.cdist(combined[:, :-1] / combined[:, -1:], rows.double(), p=np.inf).min()


def test_no_answer_to_an_honest_correction_shows_a_row_of_a_rare_category():
    rng, count = np.random.default_rng(0), 1500
    group, x = rng.integers(2, size=count), rng.normal(size=(count, 6))
    columns = {f"x{place}": x[:, place] + group for place in range(6)}
    columns |= {"ward": [f"w{each}" for each in rng.integers(35, size=count)], "group": [f"g{each}" for each in group]}
    pl.DataFrame(columns | {"y": (x[:, 0] + group > 0.5).astype(int)}).write_csv("table.csv")
    limits = {"task": "constrained", "constraint": "demographic_parity", "protected": "group", "slack": 0}
    parts = build(dataset="table.csv", model="linear", rounds=2, **limits)
    play(parts)
    told = []

    def overheard(question):
        values = parts.task.correction.values_here(question)
        told.extend(torch.from_numpy(values[name]) for name in values if name not in ("rows", "calls"))
        return values

    parts.task.correction.apply(overheard)
    assert len(told) > 10
    assert min(nearest_row(sums, parts.task.dataset.train.values) for sums in told) > 0.01


class WideAndDeep(nn.Module):
    """Its last layer takes the inputs themselves, beside some learnt features."""

    def __init__(self, learns):
        super().__init__()
        self.deep, self.last = nn.Linear(4, 2).requires_grad_(learns), nn.Linear(6, 1)

    def forward(self, x):
        return self.last(torch.cat([x, self.deep(x).tanh()], -1))


@pytest.mark.parametrize(("learns", "has_category"), [(False, False), (True, True), (True, False)])
def test_the_products_of_inputs_that_stay_as_they_are_do_not_change_with_the_scores(learns, has_category):
    """Sums over the same few rows under many weightings could be solved for those rows."""
    inputs = torch.from_numpy(np.random.default_rng(0).uniform(size=(400, 4))).float()
    if has_category:
        inputs[:, 0] = torch.arange(400) % 20 == 0
    network = WideAndDeep(learns)
    rows = training_rows(network, network.last, inputs, BOTH_GROUPS, np.arange(400) % 4)
    narrow, wide = (rows.products(rows.scored(), directions=6, neighbourhood=each) for each in (0.1, 10))
    assert np.array_equal(narrow, wide) == (has_category or not learns)


@pytest.mark.parametrize("rare", range(1, FEWEST_ROWS))
@pytest.mark.parametrize("size", [1, 1e-9])
def test_the_products_leave_out_the_few_rows_in_which_two_features_differ(rare, size):
    rng = np.random.default_rng(0)
    common = torch.from_numpy(np.c_[rng.uniform(size=(300, 3)), np.ones(300)])
    differing = torch.cat([common[:, :1] * size, common], 1)
    differing[:rare, 0] += size
    others = differing[rare:]
    torch.testing.assert_close(products_that_hide_rows(differing, FEWEST_ROWS), others.T @ others)


def test_there_are_no_products_of_fewer_rows_than_features():
    assert not products_that_hide_rows(torch.eye(8, dtype=torch.float64)[:6] + 1, FEWEST_ROWS).any()


@pytest.mark.parametrize("width", [1e-6, 0.1, 10])
def test_the_gradient_of_all_less_those_of_the_groups_is_not_the_one_row_that_has_no_group(width):
    inputs = torch.from_numpy(np.random.default_rng(0).normal(size=(201, 4))).float()
    layer = nn.Linear(4, 1).requires_grad_(False)
    layer.weight[:], layer.bias[:] = 1, -inputs[-1].sum()
    cells, places = [*BOTH_GROUPS, Cell(("alone",), True)], np.append(np.arange(200) % 4, 4)
    rows = training_rows(layer, layer, inputs, cells, places)
    *by_side, of_all, of_a, of_b = torch.from_numpy(rows.gradients(rows.scored(), width))
    assert nearest_row(torch.stack([of_all, of_a, of_b]), inputs) > 0.01
    torch.testing.assert_close(of_all, of_a + of_b)
    assert not torch.stack(by_side).any()
