"""Labels that are numbers at real sites, on synthetic patients."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedminimax import Config, load
from fedminimax.runs.storage.saved import read_model_file
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import read_agreement
from fedminimax.sites.site.rows import OwnRows
from fedminimax.training.build import data_spec
from tests.sites.support import NAMES, UNMASKED, invite, simulate
from tests.support import TO_ROUNDING, gap, metrics, weights

FLAGS = ["--task", "regress", "--model", "linear", "--local-steps", 2, "--rounds", 3]
WILD = 987_654_321.0
OWN_TASK = """
import torch
from fedminimax import Evaluation, Losses, Task


class Mean(Task):
    label_kind = "number"

    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.model = torch.nn.Linear(dataset.train.shape[0], 1)
        self.primal, self.dual = {"network": self.model}, {}

    def losses(self, point, batch):
        estimates = point.run("network", 0 * batch.inputs)[..., 0]
        return Losses((estimates - batch.targets.float()).square() / 2)

    def evaluate(self, samples):
        return Evaluation({"error": (self.model.bias - samples.targets).abs().mean().item()})
"""


def write_costs(rows=150):
    """Each site has its own level of cost, so its deciles are not the pooled ones."""
    Path("data").mkdir()
    for number, site in enumerate(NAMES):
        rng = np.random.default_rng(number)
        age, dose = rng.normal(50 + 5 * number, 10, rows).round(6), rng.gamma(2, 2, rows).round(6)
        cost = (40 * age + 100 * dose + rng.normal(0, 50, rows)).round(2)
        pl.DataFrame({"age": age, "dose": dose, "cost": cost}).write_csv(f"data/{site}.csv")


def run_study(programs, *words, suffix="csv"):
    invite(*NAMES)
    programs.serve(*FLAGS, *words)
    for site in NAMES:
        programs.join(site, file=f"data/{site}.{suffix}")
    programs.finish()
    targets = read_agreement(Path("run")).plan.targets
    return [each.mean for each in targets], [each.deviation for each in targets]


def test_a_masked_study_equals_its_simulation(programs):
    write_costs()
    means, deviations = run_study(programs)
    simulated = simulate(*FLAGS)
    scaling = read_model_file(Path(simulated, "model.safetensors"))[1]["targets"]
    assert scaling == {"mean": pytest.approx(means, rel=1e-10), "deviation": pytest.approx(deviations, rel=1e-10)}
    assert gap(weights("run"), weights(simulated)) < TO_ROUNDING
    for name in ("rms_error", "absolute_error", "r2", "test_loss", "val_r2"):
        assert metrics("run")[-1][name] == pytest.approx(metrics(simulated)[-1][name], rel=1e-4)
    at_site, expected = (load(run).predict("data/east.csv")["estimate"] for run in ("runs/east", simulated))
    assert at_site.to_list() == pytest.approx(expected.to_list(), rel=1e-4)


@pytest.mark.parametrize("words", [[], pytest.param(UNMASKED, marks=pytest.mark.slow)], ids=["masked", "unmasked"])
def test_arrays_with_two_targets_are_scaled_by_all_the_training_rows(words, programs):
    Path("data").mkdir()
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 100, 2))
    y = x * [1, 1000] + [-5, 30_000] + np.arange(3)[:, None, None]
    for site, inputs, targets in zip(NAMES, x, y, strict=True):
        np.savez(f"data/{site}.npz", x=inputs[:80], y=targets[:80], x_test=inputs[80:], y_test=targets[80:])
    means, deviations = run_study(programs, "--validation-share", 0, *words, suffix="npz")
    assert means == pytest.approx(y[:, :80].mean((0, 1)), rel=1e-10)
    assert deviations == pytest.approx(y[:, :80].std((0, 1)), rel=1e-10)


def test_a_private_study_scales_by_noisy_counts(programs):
    write_costs(rows=2000)
    costs = pl.read_csv("data/*.csv")["cost"]
    (mean,), (deviation,) = run_study(programs, "--dp", "example", "--epsilon", 12, "--clip", 1)
    # The noise on the mean is below a twentieth of the deviation, and a spread that it could hide counts as there.
    assert abs(mean - costs.mean()) < costs.std() / 2
    assert costs.std() / 2 < deviation < 2 * costs.std()


@pytest.mark.slow
def test_a_users_task_gets_a_tables_numbers_at_masked_sites(programs):
    write_costs()
    Path("own.py").write_text(OWN_TASK)
    invite(*NAMES)
    one_step = ["--primal-lr", 1, "--local-steps", 1, "--batch-size", 500, "--rounds", 1, "--ema", 0]
    programs.serve("--task", "own.py:Mean", "--weighting", "samples", *one_step)
    for site in NAMES:
        programs.join(site, "--task", "own.py:Mean")
    programs.finish()
    # One step at a rate of 1 reaches the mean of all the sites' training rows.
    (target,) = read_agreement(Path("run")).plan.targets
    assert read_model_file(Path("run/model.safetensors"))[0]["bias"].item() == pytest.approx(target.mean, rel=1e-5)


def test_a_site_tells_nothing_of_a_single_wild_target():
    write_costs()
    table = pl.read_csv("data/east.csv").with_columns(split=pl.Series(["train"] * 120 + ["test"] * 30))
    told = []
    for wild in (WILD, 3 * WILD):
        table.with_columns(cost=table["cost"].scatter(0, wild)).write_csv("east.csv")
        config = Config(task="regress", dataset="east.csv", label="cost", split_column="split", validation_share=0)
        rows = OwnRows(data_spec(config), "east")
        told.append(rows.summary(pb.Survey(layout=rows.layout)))
    assert told[0] == told[1]
    assert min(each.rows for each in told[0].columns[-1].bins) >= config.fewest_rows
