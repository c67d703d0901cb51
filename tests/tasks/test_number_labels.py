"""Labels that are real numbers, on synthetic rows: a task asks for them in one line."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from fedminimax import Config, Evaluation, InputError, Losses, Task, train
from fedminimax.config import migrations
from fedminimax.data.schema import Survey
from fedminimax.data.source import Site
from fedminimax.data.sources.own_code import CodeSource
from fedminimax.runs.storage.saved import read_model_file
from fedminimax.training.build import data_spec, read_data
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


class Unsaid(Poisson):
    label_kind = "any"


@pytest.fixture(autouse=True)
def synthetic_files(own_folder_and_no_network):
    pl.DataFrame({"a": X[:, 0], "b": X[:, 1], "visits": VISITS}).write_csv("rows.csv")
    np.savez("rows.npz", x=X, y=VISITS)
    Path("rows.libsvm").write_text("".join(f"{y} 1:{a} 2:{b}\n" for y, (a, b) in zip(VISITS, X, strict=True)))


def all_targets(dataset):
    return torch.cat([part.targets for part in (dataset.train, dataset.validation, dataset.test) if part])


@pytest.mark.parametrize("file", ["rows.csv", "rows.npz", "rows.libsvm"])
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


def test_numbers_have_one_class_and_are_dealt_by_their_deciles():
    parts = build(task="regress", dataset=(X, X[:, 0]), partition="label", similarity=0, clients=10, validation_share=0)
    rows = parts.task.dataset.train
    assert not rows.labels.any()
    highest = [rows.targets[parts.partition[client]].max() for client in range(9)]
    lowest = [rows.targets[parts.partition[client]].min() for client in range(1, 10)]
    assert all(high < low for high, low in zip(highest, lowest, strict=True))


def test_the_scaling_leaves_out_rows_without_a_label():
    dataset = build(task=Unsaid, dataset={"train": (X, [None, *X[1:, 0]]), "test": (X, X[:, 0])}).task.dataset
    mean, deviation = dataset.target_scaling()
    assert (mean.item(), deviation.item()) == pytest.approx((X[1:, 0].mean(), X[1:, 0].std()))


def test_a_site_refuses_numbers_that_its_task_has_not_asked_for():
    def site(task):
        return CodeSource(data_spec(Config(dataset=(X, X[:, 0]), task=task)), Site("east", (), CodeSource.read))

    with pytest.raises(InputError, match='Give the task label_kind = "number"'):
        site(Unsaid)
    assert "y" in site(Poisson).summarise(Survey()).columns


def test_medmnists_held_out_rows_keep_their_targets():
    images = np.zeros((20, 4, 4), np.uint8)
    parts = {"train": np.arange(20), "val": np.arange(20, 40), "test": np.arange(40, 60)}
    arrays = {f"{part}_labels": y[:, None] for part, y in parts.items()} | {f"{x}_images": images for x in parts}
    np.savez("scans.npz", **arrays)
    assert all_targets(read_data(Config(task="regress", dataset="scans.npz"))).flatten().tolist() == [*range(60)]


@pytest.mark.parametrize("dp", ["example", "client"])
def test_a_private_run_saves_a_noisy_scaling_and_nothing_exact_of_its_targets(dp):
    x = np.random.default_rng(1).normal(size=(4000, 1))
    y = 1000 * x[:, 0]
    pl.DataFrame({"x": x[:, 0], "y": y}).write_csv("many.csv")
    settings = {
        "task": "regress",
        "dataset": "many.csv",
        "model": "linear",
        "clients": 2000,
        "rounds": 1,
        "charts": False,
    }
    config = Config(**settings, dp=dp, epsilon=12, clip=1, privacy_seed="a seed for this test alone")
    train(config.replace(out="run"))
    facts = read_model_file(Path("run/model.safetensors"))[1]
    (mean,), (deviation,) = facts["targets"]["mean"], facts["targets"]["deviation"]
    exact = read_data(config).train.targets.numpy()
    assert 1e-6 < abs(mean - exact.mean()) < 500
    assert 1e-6 < abs(deviation - exact.std()) < 500
    assert facts["classes"] == ["(number)"]


def test_a_wild_target_is_named_until_its_cell_is_blank():
    def warnings_with(target):
        pl.DataFrame({"a": X[:, 0], "y": pl.Series(X[:, 1]).scatter(3, target)}).write_csv("wild.csv")
        return read_data(Config(task="regress", dataset="wild.csv")).warnings

    (warning,) = warnings_with(1e6)
    assert "line 5" in warning
    assert "lies far from the other labels" in warning
    assert not warnings_with(None)


def test_targets_that_the_noise_hides_are_refused():
    with pytest.raises(InputError, match="raise --statistics-epsilon"):
        build(task="regress", dataset="rows.npz", dp="example", epsilon=0.5, clip=1)
    whole_clients = {"task": "regress", "dataset": "rows.npz", "dp": "client", "epsilon": 3, "clip": 1}
    with pytest.raises(InputError, match="add clients, or give --statistics-epsilon 0"):
        build(**whole_clients, privacy_seed="1")
    build(**whole_clients, statistics_epsilon=0)


def test_a_stored_regression_on_a_folder_keeps_its_split_and_its_scaling():
    Path("sites").mkdir()
    for site, shift in (("east", 0), ("west", 3)):
        pl.DataFrame({"a": X[:, 0], "y": X[:, 1] + shift}).write_csv(f"sites/{site}.csv")
    stored = migrations.completed({"task": "regress", "dataset": "sites"})
    dataset = read_data(Config(**stored))
    # Of each pooled decile, every site has a fifth of its rows among the test rows.
    parts = [dataset.train, dataset.validation, dataset.test]
    owners, deciles = (np.concatenate([getattr(part, name) for part in parts]) for name in ("owners", "deciles"))
    for site in ("east", "west"):
        tested = np.bincount(dataset.test.deciles[dataset.test.owners == site], minlength=10)
        assert np.abs(tested - np.bincount(deciles[owners == site], minlength=10) / 5).max() < 1
    assert dataset.target_scaling().mean.item() == dataset.train.targets[:, None].mean(0).item()
    assert dataset.digest() != read_data(Config(task="regress", dataset="sites")).digest()
