"""The scores of generated rows, against closed forms and planted generators."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from fedminimax.metrics.near_rows import excess_of_copies
from fedminimax.statistics.cells import CellCounts, Tables
from fedminimax.tasks.gan.likeness import Axis, Binned, Likeness
from fedminimax.tasks.gan.tables import TableMedium
from tests.generators.tables import admissions, trained
from tests.support import status


def tables_of(likeness, rows):
    return likeness.of_generated(Binned(np.array(rows), np.array(rows)))


def test_distances_are_total_variations():
    likeness = Likeness(2, None)
    equal, opposite = tables_of(likeness, [[0, 0], [1, 1]]), tables_of(likeness, [[0, 1], [1, 0]])
    assert likeness.distances(equal, lambda: opposite) == {"column_distance": 0, "pair_distance": 1}
    skewed = tables_of(likeness, [[0, 0], [0, 1], [0, 0], [1, 1]])
    assert likeness.distances(equal, lambda: skewed) == {"column_distance": 0.125, "pair_distance": 0.25}


def test_a_perfect_generator_is_as_far_as_chance_is_said_to_put_it():
    rng, likeness = np.random.default_rng(0), Likeness(20, None)
    real, generated = (tables_of(likeness, rng.integers(6, size=(rows, 20))) for rows in (500, 4000))
    report = likeness.report(real, generated, [Axis("x", "abcdef", "abcdef")] * 20)
    assert likeness.distances(real, lambda: generated) == pytest.approx(report["by_chance"], rel=0.12)


def test_a_site_tells_no_count_of_few_rows_and_none_by_difference():
    told = CellCounts([5], None, is_for_noise=False).without_few_rows(Tables([np.array([0, 1, 4, 6, 23.0])]), 5)
    assert told.counts[0].tolist() == [0, 0, 0, 5, 25]


@pytest.mark.parametrize("columns", [3, 12], ids=["rows that repeat", "rows that differ"])
def test_fresh_rows_are_no_copies_however_many_equal_a_training_row(columns):
    generated, train, held_out = torch.randint(4, (3400, columns), generator=torch.manual_seed(0)).split(
        [2000, 1100, 300]
    )
    share, variance = excess_of_copies(generated, train, held_out, radius=0.1 * columns, p=0)
    assert abs(share) <= 3 * variance**0.5 < 0.15


def test_held_out_rows_that_get_no_vote_by_luck_show_no_copies():
    """Of 20 rows that fall evenly among 1,000, all miss the 100 held-out ones 12% of the time."""
    train, held_out = torch.arange(1000)[:, None].split([900, 100])
    share, variance = excess_of_copies(train[:20], train, held_out, radius=0, p=0)
    assert share == pytest.approx(1)
    assert share < 3 * variance**0.5


def test_copies_are_counted_where_their_rows_lie_and_add_up():
    rows = torch.randint(9, (3000, 20), generator=torch.manual_seed(0))
    fresh, east, west, held_out = rows.split([600, 1000, 1000, 400])
    generated = torch.cat([fresh, east[:100], west[:1].expand(300, -1)]).clone()
    generated[:, 0] = 99
    shares = [excess_of_copies(generated, train, held_out, radius=2, p=0)[0] for train in (east, west)]
    assert shares == pytest.approx([0.1, 0.3])


@pytest.mark.parametrize("different", [400, 8, 1])
def test_a_generator_that_replays_rows_is_flagged_and_never_chosen(different, monkeypatch, capsys):
    def replay(self, count, seed):
        codes, labels = self.read(self.task.dataset.train)
        chosen = np.arange(count) % different
        return codes[chosen], labels[chosen]

    monkeypatch.setattr(TableMedium, "draw", replay)
    trained(admissions())
    assert "nearly copy a training row, so it must not be shared" in status("run")["shortfall"]
    assert status("run")["best_round"] is None
    assert json.loads(Path("run/report.json").read_text())["figures"]["test"]["copies"] > 0.9


def test_test_rows_of_a_later_time_make_no_copies_of_fresh_rows():
    result = trained(admissions(2000).select("admitted", "ward", "outcome"), time_column="admitted", rounds=0)
    assert result.metrics[0]["copies"] == 0


def test_validation_chooses_the_generator_before_it_learns_its_rows_by_heart():
    rng = np.random.default_rng(0)
    rows = pl.DataFrame(rng.integers(10, size=(700, 8))).cast(pl.String).select(pl.all() + "x")
    result = trained(rows.with_columns(twin="column_0"), rounds=40, eval_every=10, l2=0, score_samples=1000)
    best = min(result.metrics, key=lambda row: row["val_mismatch"])
    assert 0 < status("run")["best_round"] == best["round"] < 40
    assert status("run")["model"] == "best.safetensors"
