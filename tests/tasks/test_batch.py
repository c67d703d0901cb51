"""Selecting, joining and doubling rows keeps every column with its row."""

import numpy as np
import torch

from fedminimax import Batch, Samples
from fedminimax.tasks.batch import Padding

ROWS = torch.arange(6)
# Each column is the row's number times a factor of its own. A field may be named like another column.
SAMPLES = Samples(
    ROWS[:, None] * 1.0,
    2 * ROWS,
    owners=3 * ROWS.numpy(),
    subgroups=4 * ROWS,
    fields={"labels": 5 * ROWS, "weight": 6.0 * ROWS},
    deciles=7 * ROWS.numpy(),
)


def batch_of(rows, **more):
    return Batch.of(SAMPLES, SAMPLES.inputs(rows), rows, [8, 9], 0, (0, "", 0), **more)


def assert_holds(batch, rows):
    columns = {1: batch.inputs[..., 0], 2: batch.labels, 4: batch.subgroups, 5: batch.fields["labels"]}
    for factor, column in columns.items():
        assert column.tolist() == (factor * torch.tensor(rows)).tolist()


def test_selected_and_joined_rows_keep_their_columns():
    rows = Samples.joined(SAMPLES.select(np.array([4, 1])), SAMPLES.select(np.array([3])))
    columns = [rows.places, rows.labels, rows.owners, rows.subgroups, *rows.fields.values(), rows.strata]
    assert [column.tolist() for column in columns] == [[4 * k, k, 3 * k] for k in range(1, 8)]


def test_rows_without_a_weight_join_with_a_weight_of_1():
    rows = Samples.joined(SAMPLES.select(np.array([2])), Samples(SAMPLES.values[:1], ROWS[:1]))
    assert rows.fields["weight"].tolist() == [12, 1]


def test_one_clients_part_of_a_batch():
    part = batch_of(torch.tensor([[0, 5], [2, 3]])).of_client(1)
    assert_holds(part, [[2, 3]])
    assert part.clients == [9]


def test_a_doubled_batch_keeps_its_padding():
    padding = Padding(torch.tensor([[1.0, 1], [2, 0]]), samples=3)
    doubled = batch_of(torch.tensor([[0, 5], [2, 2]]), padding=padding).twice()
    assert_holds(doubled, 2 * [[0, 5], [2, 2]])
    assert (doubled.clients, doubled.samples) == ([8, 9, 8, 9], 6)
    assert doubled.padding.weights.tolist() == 2 * [[1, 1], [2, 0]]
