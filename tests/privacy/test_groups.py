"""Groups and limits on their rates under privacy, in simulation."""

import json
import math
from pathlib import Path

import dp_accounting
import numpy as np
import polars as pl
import pytest
import torch

from fedminimax import Config, load, train
from fedminimax.cli import main
from fedminimax.compute.examples import ExampleClipper
from fedminimax.data.noisy_groups import noisy_sizes
from fedminimax.distributed.rank import Launch
from fedminimax.errors import InputError
from fedminimax.privacy.mechanism import Mechanism
from fedminimax.privacy.secret import Secret
from fedminimax.runs.logging.rendering import for_terminal
from fedminimax.runs.logging.summary import report_sections
from fedminimax.runs.storage.contents import FolderSpec
from fedminimax.runs.storage.folder import RunFolder
from fedminimax.runs.storage.private_part import released
from fedminimax.statistics.sums import NoisySums
from fedminimax.statistics.thresholds import GRID
from fedminimax.tasks import Batch
from fedminimax.tasks.evaluator import LocalRows, all_statistics
from tests.privacy.planted import WARD, facts_of, shareable, traces_in
from tests.support import build

# Each client's rows are one batch, so the accountant has little to compute.
PRIVATE = {"dataset": "people.csv", "label": "y", "split_column": "split", "model": "linear", "clients": 2}
PRIVATE |= {"dp": "example", "epsilon": 6, "privacy_seed": "known", "batch_size": 9000, "local_steps": 1, "rounds": 2}
PRIVATE |= {"out": "run", "charts": False}
LIMITED = PRIVATE | {"task": "constrained", "constraint": "demographic_parity", "protected": "ward"}
FAIR = PRIVATE | {"task": "fair", "fair_groups": "ward"}


def people(rows=3000, seed=0):
    """Synthetic rows. The smaller ward has more positives, and the first row has a ward of its own."""
    rng = np.random.default_rng(seed)
    is_north = rng.random(rows) < 0.3
    x, floor = rng.normal(size=rows) + is_north, rng.normal(0, 0.3, rows) + is_north
    wards = np.where(is_north, "North", "South").astype(object)
    wards[0] = WARD
    columns = {"x": x.round(4), "floor": floor.round(4), "ward": wards.tolist()}
    columns["split"] = np.resize(["train"] * 7 + ["validation", "test", "test"], rows)
    return pl.DataFrame(columns | {"y": (3 * x + rng.logistic(size=rows) > 1.5).astype(int)})


def report(folder="run"):
    return json.loads(Path(folder, "report.json").read_text())


def releases(folder="run"):
    return list(json.loads(Path(folder, "private/training-releases.json").read_text())["models"].values())


def gap_and_error(table, split):
    rows = table.filter(pl.col("split") == split, pl.col("ward") != WARD)
    called = load("run").predict(rows.drop("y"))["prediction"].cast(int).to_numpy()
    gaps = [abs(called[rows["ward"] == ward].mean() - called.mean()) for ward in ("North", "South")]
    return max(gaps), np.mean(called != rows["y"].to_numpy())


@pytest.mark.parametrize("settings", [LIMITED, FAIR], ids=["constrained", "fair"])
def test_a_rare_group_is_named_in_nothing_that_may_be_shared(settings, capsys):
    people().write_csv("people.csv")
    train(Config(**settings))
    assert f"the privacy noise hides '{WARD}'" in capsys.readouterr().err
    assert main(["card", "run", "--out", "card.html"]) == 0
    assert not traces_in([*shareable("run"), Path("card.html")])
    groups = report().get("groups") or report()["constraint"]["groups"]
    assert groups.keys() - {"(all)"} == {"north", "south"}
    assert ("counted with privacy noise" if settings is LIMITED else "privacy adds") in Path("card.html").read_text()


def test_a_named_groups_rare_label_is_counted_and_the_unnamed_rows_are_one_group():
    names = np.array(["a\tno"] * 500 + ["a\tyes"] * 3 + [f"{row}\tno" for row in range(100)])
    sizes = noisy_sizes(names, ["no", "yes"], np.ones(len(names)), Mechanism(Secret("1"), 0.5, threshold_delta=1e-9))
    assert sizes == pytest.approx({"a\tno": 500, "a\tyes": 3, "(rare)": 100}, abs=4)
    assert sum(sizes.values()) == len(names)


def test_the_statistics_and_every_correction_stay_within_their_part_of_epsilon(monkeypatch):
    people().write_csv("people.csv")
    deviations, noisy = {}, Mechanism.noisy
    monkeypatch.setattr(
        Mechanism, "noisy", lambda m, name, x: deviations.update({name: m.deviation}) or noisy(m, name, x)
    )
    settings = LIMITED | {"statistics_epsilon": 2}
    multiplier = build(**settings).server.budget.multiplier(0)
    # A column's sums and its words share a squared length of 2.
    precision = sum(2 / deviations[name] ** 2 for name in ("x", "floor"))
    precision += sum(each**-2 for name, each in deviations.items() if name.split()[0].endswith(("labels", "groups")))
    train(Config(**settings))
    train(Config(**settings | {"rounds": 3, "epsilon": 9}))
    first, second = (release[-1] for release in releases())
    assert second == pytest.approx(math.sqrt(2) * first)

    # The precisions of all the corrections that can ever follow add up to twice that of the first.
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    accountant.compose(dp_accounting.GaussianDpEvent((precision + 2 / first**2) ** -0.5))
    assert accountant.get_epsilon(9e-7) == pytest.approx(2, abs=0.01)
    accountant.compose(dp_accounting.GaussianDpEvent(multiplier), 2)
    assert accountant.get_epsilon(9e-7) == pytest.approx(6, abs=0.01)


def test_a_run_that_is_repeated_after_a_crash_gets_the_same_counts_and_pays_once(monkeypatch):
    people().write_csv("people.csv")
    settings = LIMITED | {"privacy_seed": "", "checkpoint_every": 1, "eval_every": 1}

    def crash(correction, ask):
        raise RuntimeError("power cut")

    with monkeypatch.context() as patch:
        patch.setattr("fedminimax.tasks.limits.correction.WithinLimits.apply", crash)
        with pytest.raises(RuntimeError, match="power cut"):
            train(Config(**settings))
    (before,) = releases()
    train(Config(**settings))
    assert releases() == [before]
    assert all(facts_of("run")["correction"]["noise"])


def test_a_stored_release_without_the_groups_stays_paid_for():
    people().write_csv("people.csv")
    train(Config(**FAIR))
    # The first release stored the scores alone, under the model's digest.
    path = Path("run/private/releases.json")
    ((name, (test, validation, deviation)),) = json.loads(path.read_text())["models"].items()
    earlier = {name.split()[0]: [test[:96], validation[:96], deviation]}
    folder = RunFolder(FolderSpec.of(Config(**FAIR), out="run/private"), Launch())
    folder.write(path.name, json.dumps({"format": 1, "models": earlier}).encode())
    task = build(**FAIR).task
    form = NoisySums(all_statistics(task))
    whole = Mechanism(Secret("1"), deviation / math.sqrt(2))
    sums = released(folder, name.split()[0], form, form.before_noise(LocalRows(task).held_out()), whole)
    folder.close()
    assert sums["variance"].item() == pytest.approx(2 * deviation**2)
    assert json.loads(path.read_text())["models"].items() > earlier.items()


@pytest.mark.parametrize("settings", [LIMITED, LIMITED | {"constraint": "false_positive_rate"}, FAIR])
def test_clipping_bounds_each_row_and_leaves_the_dual_field_whole(settings):
    people().write_csv("people.csv")
    parts = build(**settings)
    game, data, rows = parts.engine.game, parts.task.dataset.train, torch.arange(60)[:, None]
    z = game.read()[0][None].expand(len(rows), -1)
    batch = Batch.of(data, data.inputs(rows), rows, [0] * len(rows), 0, (0, "train", 0))
    plain = parts.engine.measure(z, batch, {}).field
    clipper = ExampleClipper(parts.engine, bound=0.1)
    clipped = clipper.clipped_sum(z, np.arange(len(rows)), batch, {})
    assert game.y(plain).norm(dim=1).max() > 1
    assert clipped.norm(dim=1).max() <= 0.1 * (1 + 1e-6)
    assert torch.allclose(game.y(clipper.restored(clipped)), game.y(plain), atol=1e-5)


def test_the_game_closes_the_gap_and_the_report_says_how_far_that_is_known():
    (table := people(12_000)).write_csv("people.csv")
    train(Config(**LIMITED | {"rounds": 120, "eval_every": 120, "batch_size": 200, "local_steps": 3, "slack": 0.05}))
    limits, (gap, error) = report()["constraint"], gap_and_error(table, "train")
    # The best classifier has a gap of 0.27 without the limit. One that calls no row has an error of 0.43.
    assert gap <= 0.05 + 3 * limits["training_noise"] < 0.08
    assert error < 0.27
    assert limits["training_gap"] == pytest.approx(gap, abs=4 * limits["training_noise"])
    assert limits["test_gap"] == pytest.approx(gap_and_error(table, "test")[0], abs=4 * limits["test_noise"])
    assert f"{limits['test_gap']:.3f} ± " in for_terminal(report_sections(report()))


@pytest.mark.parametrize(("noise", "allowed"), [(0, 0.1), (200, 0.08), (2000, 0.05)])
def test_a_budget_of_alerts_leaves_a_margin_for_the_noise(noise, allowed):
    people().write_csv("people.csv")
    task = build(**PRIVATE, task="constrained", constraint="false_positive_rate", max_fpr=0.1).task
    even = np.zeros((2, GRID.buckets), int)
    even[:, 12:52] = 250
    correction = task.correction
    correction.apply(
        lambda asked: {"calls": correction.statistics(asked)["calls"].from_running_sums(even.cumsum(1), noise)}
    )
    assert correction.found["calls"][1] / 10_000 == pytest.approx(allowed, abs=0.001)


def test_groups_that_the_noise_hides_are_refused_until_epsilon_is_raised():
    people(60).write_csv("people.csv")
    with pytest.raises(InputError, match="groups have enough training rows to show above the privacy noise"):
        build(**LIMITED)
    people(400).write_csv("people.csv")
    assert len(build(**LIMITED | {"epsilon": 30}).task.multipliers) == 2


def test_limits_are_refused_where_a_client_is_hidden_and_fair_groups_are_not():
    people().write_csv("people.csv")
    by_client = {"dp": "client", "clients": 1000, "clients_per_round": 1000, "epsilon": 30}
    with pytest.raises(InputError, match="noise that hides a client would hide the rate"):
        build(**LIMITED | by_client)
    assert build(**FAIR | by_client).task.groups.names == ["(rare)", "north", "south"]


def test_a_threshold_beyond_every_score_is_a_shortfall_and_no_collapse(monkeypatch):
    """The counts put a few negative rows into the open bucket at the top, so only the farthest cut calls none."""
    people().write_csv("people.csv")

    def with_negatives_on_top(statistic, total, deviation):
        counts = np.zeros_like(total, int).reshape(-1, GRID.buckets)
        counts[:, -1], counts[1, 0] = 1000, 50
        return statistic.from_running_sums(counts.cumsum(1), noise=1)

    monkeypatch.setattr("fedminimax.statistics.thresholds.CountsAbove.from_noisy_sum", with_negatives_on_top)
    train(Config(**LIMITED))
    assert facts_of("run")["correction"]["cut"] > 1e4
    assert "calls no training row positive" in facts_of("run")["shortfall"]
