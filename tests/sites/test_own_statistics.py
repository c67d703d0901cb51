"""A user's own statistics and metrics give the same figures in a simulation, at masked sites and under privacy."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.special import xlogy
from sklearn.metrics import mean_poisson_deviance, recall_score, zero_one_loss

from fedminimax import Evaluation, InputError, Mean, load
from fedminimax.cli import main
from fedminimax.tasks import Classify
from tests.sites.support import NAMES, UNMASKED, invite, log, simulate, write_sites
from tests.support import CHECKOUT, build, metrics

COUNTS = ["--task", f"{CHECKOUT}/examples/counts.py:Counts"]
SPLIT = ["--split-column", "split", "--validation-share", 0]
SHORT = ["--model", "linear", "--local-steps", 2, "--rounds", 3, *SPLIT]

errors = Mean(lambda outputs, targets: outputs.argmax(1) != targets, direction="min", bounds=(0, 1))


def of_all_rows(outputs, targets):
    return outputs.median()


class Cautious(Classify):
    def evaluate(self, samples):
        found = super().evaluate(samples).metrics
        return Evaluation(found | {"accuracy": found["accuracy"] / 2})


class Unbounded(Classify):
    def metrics_from(self, values):
        return {"loss": values["test_loss"].mean}


def write_visits(rows):
    """Synthetic patients, whose sites differ in size and age. Return the test rows."""
    Path("data").mkdir()
    for number, site in enumerate(NAMES):
        rng, count = np.random.default_rng(number), rows * (number + 1)
        age = rng.normal(50 + 5 * number, 10, count).round(3)
        columns = {"age": age, "split": np.where(np.arange(count) % 2, "test", "train")}
        pl.DataFrame(columns | {"visits": rng.poisson(np.exp((age - 40) / 30))}).write_csv(f"data/{site}.csv")
    return pl.read_csv("data/*.csv").filter(pl.col("split") == "test")


def write_split_sites():
    write_sites()
    for path in Path("data").iterdir():
        table = pl.read_csv(path)
        table.insert_column(0, pl.Series("split", ["train", "test"] * (len(table) // 2))).write_csv(path)
    return pl.read_csv("data/*.csv").filter(pl.col("split") == "test")


def run_study(programs, words, at_sites):
    invite(*NAMES)
    programs.serve(*words)
    for site in NAMES:
        programs.join(site, *at_sites)
    programs.finish()


def reported(run):
    return json.loads(Path(run, "report.json").read_text())["figures"]


def expected_visits(run, rows):
    return np.exp(load(run).predict(rows).to_numpy()[:, -1].astype(float))


def test_a_task_of_counts_gets_its_report_and_card_in_a_simulation_and_at_masked_sites(programs):
    rows = write_visits(100)
    run_study(programs, [*COUNTS, *SHORT], COUNTS)
    simulate(*COUNTS, *SHORT)
    for run in ("simulated", "run"):
        rates, figures = expected_visits(run, rows), reported(run)["test"]
        assert figures == {
            "rows": len(rows),
            "deviance": pytest.approx(mean_poisson_deviance(rows["visits"], rates), rel=1e-4),
            "observed_to_expected": pytest.approx(rows["visits"].sum() / rates.sum(), rel=1e-4),
        }
        assert main(["card", run, "--out", f"{run}.html"]) == 0
        assert f"{figures['deviance']:.3f}" in Path(f"{run}.html").read_text()
    assert list(reported("simulated")["clients"]) == list(NAMES)
    assert not reported("run")["clients"]
    assert reported("runs/east")["test"]["rows"] == 50


@pytest.mark.parametrize("where", ["simulated", pytest.param("run", marks=pytest.mark.slow)])
def test_a_task_of_counts_shares_noisy_figures_under_privacy(where, programs):
    rows, words = write_visits(2000), [*COUNTS, *SHORT, "--dp", "example", "--epsilon", 8, "--privacy-seed", 1]
    if where == "run":
        run_study(programs, words, COUNTS)
    else:
        simulate(*words)
    visits, rates = rows["visits"].to_numpy(), expected_visits(where, rows)
    capped = (2 * (xlogy(visits, visits / rates) - visits + rates)).clip(max=20).mean()
    # Half of ε = 8 has a multiplier below 1. Three statistics share it, three sites add it, and the cap is 20.
    assert 1e-6 < abs(reported(where)["test"]["deviance"] - capped) < 5 * 20 * 3 / len(rows)
    assert main(["card", where]) == 0
    assert "only within these bounds: deviance from 0 to 20" in Path("card.html").read_text()


@pytest.mark.parametrize("words", [[], pytest.param(UNMASKED, marks=pytest.mark.slow)], ids=["masked", "unmasked"])
def test_an_added_mean_is_pooled_and_a_tasks_own_evaluation_has_the_last_word(words, programs):
    rows, own = write_split_sites(), ["--metrics", f"{__file__}:errors", "--task", f"{__file__}:Cautious"]
    run_study(programs, [*own, *SHORT, "--label", "ill", *words], own)
    wrong = zero_one_loss(rows["ill"] == "yes", load("run").predict(rows)["score"] > 0)
    assert metrics("run")[-1]["errors"] == pytest.approx(wrong)
    assert metrics("run")[-1]["accuracy"] == pytest.approx((1 - wrong) / 2, abs=1.5 / len(rows))


def test_a_site_runs_no_metric_that_it_has_not_named(programs):
    write_split_sites()
    invite(*NAMES)
    programs.serve("--metrics", f"{__file__}:errors", *SHORT)
    programs.join("east")
    assert programs.status("east") == 2
    assert "give join the same --metrics" in log("east")


def test_a_function_of_all_the_rows_is_refused_at_sites_before_any_waits(capsys):
    invite(*NAMES)
    assert main(["serve", "--metrics", f"{__file__}:of_all_rows", "--listen", "127.0.0.1:0"]) == 2
    assert "no sum over sites gives" in capsys.readouterr().err


def test_a_private_run_keeps_its_budget_of_false_alerts_and_its_exact_metrics_to_itself():
    rng = np.random.default_rng(0)
    dose = rng.normal(size=20_000)
    table = pl.DataFrame({"dose": dose, "ill": (dose + rng.normal(size=20_000) > 1).astype(int)})
    table.write_csv("rows.csv")
    words = ["--dp", "example", "--epsilon", 3, "--privacy-seed", 1, "--model", "linear", "--rounds", 20]
    added = f"{__file__}:of_all_rows,{__file__}:errors"
    simulate(*words, "--max-fpr", 0.1, "--validation-share", 0.3, "--metrics", added, dataset="rows.csv")
    called = load("simulated").predict(table)["prediction"].cast(int)
    # The 3,600 negative validation rows give a standard error of 0.005. The threshold is the edge of a bucket.
    assert 0.02 < 1 - recall_score(table["ill"], called, pos_label=0) < 0.1 + 4 * 0.005
    shared, exact = metrics("simulated")[-1], metrics("simulated/private")[-1]
    assert exact.keys() - shared.keys() >= {"of_all_rows", "test_loss"}
    assert 0 < abs(shared["errors"] - exact["errors"]) < 0.01


def test_a_metric_that_needs_a_mean_without_bounds_is_refused_before_a_private_run():
    with pytest.raises(InputError, match="reads test_loss, which has no bounds"):
        build(task=Unbounded, dp="example", epsilon=3)
