"""A table's generator, from training to its file of rows."""

import itertools
import json
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fedminimax import Config, InputError, load, train
from fedminimax.cli import main
from fedminimax.config.catalog import ALGORITHMS
from tests.generators.tables import QUICK, admissions, as_text, trained
from tests.support import TO_ROUNDING, assert_same_run, build, gap, play, torchrun, weights, without_repeats

GENERATED = ["age", "ward", "fee", "weight", "admitted", "at", "oxygen", "debt", "country", "outcome"]
OWN_PAIR = """
from torch import nn

def pair(input_shape, outputs, latent_size):
    (width,) = input_shape
    return nn.ModuleDict({"generator": nn.Linear(latent_size, width), "discriminator": nn.Linear(width, outputs)})
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A generator of clients that each have mostly one outcome."""
    folder = tmp_path_factory.mktemp("generator")
    admissions(1500).write_csv(folder / "rows.csv")
    settings = QUICK | {"rounds": 30, "eval_every": 15, "score_samples": 2000, "partition": "label", "charts": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder / "state"))
        train(Config(dataset=folder / "rows.csv", out=folder / "run", **settings))
    return str(folder / "run")


def sample(run, *words, out="synthetic.csv"):
    return main(["sample", run, "--out", out, *map(str, words)])


def test_rows_are_written_as_the_real_ones_without_identifiers_or_free_text(run):
    assert sample(run, "--count", 3000) == 0
    rows = as_text("synthetic.csv")
    assert (rows.columns, len(rows)) == (GENERATED, 3000)
    patterns = {"age": r"\d\d", "fee": r"\$\d+\.\d\d", "weight": r"\d\d\.\d kg|NA", "admitted": r"\d\d\.\d\d\.202[23]"}
    patterns |= {"at": r"[012]\d:[0-5]\d", "oxygen": r"\d\d%", "ward": "Surgery|ICU|Day Clinic", "country": "PT"}
    assert {name for name, pattern in patterns.items() if not rows[name].str.contains(f"^({pattern})$").all()} == set()
    assert (rows["weight"] == "NA").mean() == pytest.approx(0.078, abs=0.03)
    assert (rows["debt"] == "0").mean() == pytest.approx(0.7, abs=0.05)
    assert not any(b"P-0-0" in path.read_bytes() or b"doctor" in path.read_bytes() for path in Path(run).glob("*.*"))


def test_a_model_learns_as_much_from_the_rows_as_from_real_ones(run):
    def inputs(rows):
        return np.column_stack([rows["age"] / 10, rows["ward"] == "ICU"])

    made, fresh = load(run).sample(3000), admissions(3000, seed=1)
    model = LogisticRegression().fit(inputs(made), made["outcome"] == "Ill")
    best = roc_auc_score(fresh["outcome"] == "Ill", inputs(fresh) @ [10 / 8, 2])
    assert roc_auc_score(fresh["outcome"] == "Ill", model.decision_function(inputs(fresh))) > best - 0.01
    report = json.loads(Path(run, "report.json").read_text())
    assert report["figures"]["test"]["utility_auc"] > report["trees_on_real_rows"]["utility_auc"] - 0.03
    assert report["figures"]["test"]["copies"] == 0


def test_a_frame_a_parquet_file_and_a_csv_file_hold_the_same_rows(run):
    frame = load(run).sample(50, seed=3)
    assert sample(run, "--count", 50, "--seed", 3, out="rows.parquet") == sample(run, "--count", 50, "--seed", 3) == 0
    assert pl.read_parquet("rows.parquet").equals(frame)
    assert (frame["age"].dtype, frame["admitted"].dtype) == (pl.Int64, pl.Date)
    assert as_text("synthetic.csv")["admitted"].to_list() == frame["admitted"].dt.strftime("%d.%m.%Y").to_list()
    assert load(run).sample(6000, seed=3).head(50).equals(frame)
    assert not load(run).sample(50, seed=4).equals(frame)


def test_a_held_column_brings_the_others_that_go_with_it(run):
    free, ill = load(run).sample(20_000), load(run).sample(4000, hold={"outcome": "ill"})
    assert set(ill["outcome"]) == {"Ill"}
    assert ill["age"].mean() == pytest.approx(free.filter(outcome="Ill")["age"].mean(), abs=1)
    assert ill["age"].mean() > free["age"].mean() + 10
    held = load(run).sample(5, hold={"fee": 1234.56, "admitted": date(2022, 5, 17), "weight": None})
    assert held.select("fee", "admitted", "weight").unique().rows() == [("$1234.56", date(2022, 5, 17), None)]
    assert set(load(run).sample(5, hold={"at": free["at"][0]})["at"]) == {free["at"][0]}
    assert sample(run, "--hold", "ward=icu", "--hold", "oxygen=90%") == 0
    assert as_text("synthetic.csv").select("ward", "oxygen").unique().rows() == [("ICU", "90%")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--hold", "ward=Morgue"], "has no 'Morgue' in 'ward'. Hold it at one of: 'Day Clinic', 'ICU', 'Surgery'"),
        (["--hold", "age=140"], "Its values go from 18 to 89"),
        (["--hold", "age=40.5"], "has no '40.5' in 'age'"),
        (["--hold", "fee=€1234.56"], "has no '€1234.56' in 'fee'"),
        (["--hold", "age="], "leaves no cell of 'age' missing"),
        (["--hold", "patient_id=1"], "--hold patient_id is not a column"),
        (["--hold", "ward"], "write COLUMN=VALUE"),
        (["--hold", "age=18", "--hold", "outcome=Ill", "--count", 10**6], "Lower --count, or hold commoner values"),
        (["--out", "rows.png"], "go to a .csv or a .parquet file"),
    ],
)
def test_what_cannot_be_drawn_is_refused(run, words, message, capsys):
    assert sample(run, *words) == 2
    assert message in " ".join(capsys.readouterr().err.split())
    assert not Path("synthetic.csv").exists()


def test_only_a_file_that_sample_wrote_is_replaced(run):
    assert sample(run, "--count", 5) == sample(run, "--count", 7) == 0
    real = as_text("synthetic.csv").head(3)
    real.write_csv("synthetic.csv")
    assert sample(run) == 2
    assert as_text("synthetic.csv").equals(real)


def test_the_card_and_the_folder_show_real_rows_beside_generated_ones(run, capsys):
    assert {"columns.png", "pairs.png"} <= {path.name for path in Path(run).iterdir()}
    assert main(["card", run, "--out", "card.html"]) == 0
    page = Path("card.html").read_text()
    assert page.count("data:image/png") == 2
    assert all(words in page for words in ("synthetic rows of 10 columns", "utility_auc", "a perfect generator"))
    for command in (["predict", run, "x.csv"], ["export", run], ["score", run, "digits"]):
        assert main(command) == 2


def test_a_column_that_follows_from_another_does_so_in_the_synthetic_rows():
    rng = np.random.default_rng(0)
    minutes = rng.normal(200, 50, 2000).round(1)
    charges = pl.Series(0.17 * minutes).round(2).scatter(range(0, 2000, 10), None)
    trained(
        pl.DataFrame({"minutes": minutes, "charge": charges, "plan": rng.choice(["a", "b"], 2000)}),
        rounds=40,
        eval_every=40,
    )
    rows = load("run").sample(4000)
    assert (rows["charge"] - 0.17 * rows["minutes"]).std() < 0.15 * charges.std()
    assert rows["charge"].null_count() == pytest.approx(400, abs=100)


def test_the_chain_draws_each_row_as_often_as_its_likelihood_says():
    rng = np.random.default_rng(0)
    cells = {"a": ["x", "y", "z"], "b": ["x", "y", "z"], "c": ["1", "2", "9"]}
    pl.DataFrame({name: rng.choice(values, 300) for name, values in cells.items()}).write_csv("rows.csv")
    medium = build(task="gan", dataset="rows.csv", label="a").task.medium
    torch.manual_seed(0)
    for weight in medium.model.parameters():
        weight.data.normal_(std=0.15)
    rows = torch.tensor(list(itertools.product(range(3), repeat=3)))
    probabilities = (-3 * medium.held_out_losses(rows)).exp()
    drawn = (medium.sampler.codes(50_000, seed=0) @ torch.tensor([9, 3, 1])).bincount(minlength=27) / 50_000
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)
    assert probabilities.max() > 5 * probabilities.min()
    assert (drawn - probabilities).abs().max() < 0.006


@pytest.mark.parametrize("model", ["table-chain", "dense-gan"])
def test_every_algorithm_trains_it_at_an_automatic_rate(model):
    admissions(200).select("age", "ward", "outcome").write_csv("rows.csv")
    settings = {"task": "gan", "dataset": "rows.csv", "model": model, "clients": 3, "rounds": 2, "local_steps": 2}
    for algorithm in without_repeats([name for name in ALGORITHMS.names if name != "DRFA"], **settings):
        parts = build(algorithm=algorithm, **settings)
        start = parts.server.game.read()[0]
        assert 0 < (play(parts).z - start).norm() < np.inf, algorithm
        assert parts.server.auto_rate
        assert parts.engine.steps_together


def test_a_users_own_pair_plays_the_game_and_is_sampled():
    Path("own.py").write_text(OWN_PAIR)
    result = trained(admissions(), model="own.py:pair", loss="wgan_gp")
    assert "discriminator" in result.dual
    assert load("run").sample(10).columns == GENERATED


@pytest.mark.parametrize(
    ("label", "metric"), [("ward", "utility_accuracy"), ("fee", "utility_r2"), ("note", None), ("weight", "utility_r2")]
)
def test_any_column_may_be_the_label_and_no_row_is_left_out(label, metric):
    row = trained(admissions(), label=label, rounds=0).metrics[-1]
    assert [name for name in row if name.startswith("utility")] == [metric] * bool(metric)
    assert json.loads(Path("run/report.json").read_text())["figures"]["test"]["rows"] == pytest.approx(120, abs=3)


def test_identifiers_in_the_last_column_name_no_class():
    trained(admissions().with_columns(customer_id=pl.format("C-{}", pl.int_range(600) % 40)), rounds=0)
    assert b"C-17" not in Path("run/model.safetensors").read_bytes()


def test_a_table_of_categories_alone_trains_without_a_doubt_about_its_weights(capsys):
    trained(admissions().select("ward", "country", "outcome"))
    assert "trial batch" not in capsys.readouterr().err
    assert load("run").sample(5).columns == ["ward", "country", "outcome"]


def test_the_client_column_is_generated_and_a_group_column_is_not():
    trained(admissions(), client_column="ward", group_column="patient_id", clients=None, rounds=0)
    assert load("run").sample(5).columns == GENERATED


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"conditional": True}, "give sample --hold"),
        ({"model": "small-gan"}, "cannot generate tables. Leave it out, or give table-chain or dense-gan"),
        ({"label": "ward,outcome"}, "judged by one label"),
    ],
)
def test_settings_that_do_not_suit_a_table_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        trained(admissions(), **settings)


def test_too_many_columns_are_refused():
    with pytest.raises(InputError, match="at most 200 columns, and the table has 201"):
        trained(pl.DataFrame(np.random.default_rng(0).integers(5, size=(50, 201))))


def test_a_run_goes_on_as_if_it_had_never_stopped_and_another_starts_from_it():
    rows = admissions(300)
    trained(rows, "whole", rounds=8)
    trained(rows, "run", rounds=4)
    trained(rows, "run", rounds=8)
    assert_same_run("run", "whole")
    trained(admissions(300, seed=1), "later", init="run", rounds=0)
    assert load("later").sample(20).equals(load("run").sample(20))


@pytest.mark.slow
def test_two_ranks_train_the_generator_that_one_does():
    trained(admissions(300))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in QUICK.items()]
    result = torchrun(2, "-m", "fedminimax", "--dataset", "rows.csv", "--out", "ranks", *flags)
    assert result.returncode == 0, result.stderr
    assert gap(weights("ranks"), weights("run")) < TO_ROUNDING
