"""A private run keeps its held-out rows apart from its training, and its noise apart from any other run's."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from fedminimax import Config, DivergedError, train
from tests.privacy.planted import patients
from tests.support import build, play, weights, write_clients

PRIVATE = {"dp": "example", "epsilon": 6, "rounds": 2, "local_steps": 2, "model": "linear"}


def test_training_never_sees_the_held_out_rows():
    """That is why their figures may have a whole ε of their own."""
    table, is_training = patients(planted=False), pl.col("part") == "train"
    other = table.with_columns(
        age=pl.when(is_training).then("age").otherwise(1e4),
        ward=pl.when(is_training).then("ward").otherwise(pl.lit("elsewhere")),
        ill=pl.when(is_training).then("ill").otherwise(pl.col("ill").reverse()),
    )
    models = []
    for rows in (table, other):
        rows.write_csv("patients.csv")
        parts = build(**PRIVATE, dataset="patients.csv", label="ill", split_column="part", clients=3, privacy_seed=1)
        models.append((parts.task.dataset.encoding, play(parts).z.tolist()))
    assert models[0] == models[1]


def test_a_run_that_fails_shares_no_model_and_no_figure():
    with pytest.raises(DivergedError):
        train(Config(**PRIVATE, dataset=write_clients(), primal_lr=1e30, server_lr=1e30, out="run"))
    assert {path.name for path in Path("run").glob("[!.]*")} == {"config.toml", "status.json", "private"}


def test_overwriting_a_run_draws_other_noise():
    config = Config(**PRIVATE, dataset=write_clients(), out="run", overwrite=True)
    train(config)
    first = weights("run")
    train(config)
    assert not torch.equal(weights("run"), first)


def test_the_statistics_take_a_third_of_epsilon_for_tables_and_a_tenth_otherwise():
    patients(10).write_csv("rows.csv")
    np.savez("rows.npz", x=np.zeros(4), y=np.arange(4) % 2)
    table, arrays = (Config(**PRIVATE, dataset=name) for name in ("rows.csv", "rows.npz"))
    assert (table.statistics_epsilon, arrays.statistics_epsilon) == (2, 0.6)
