"""What a private run leaves outside private/."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedminimax import Config, InputError, train
from fedminimax.cli import main
from fedminimax.privacy.mechanism import Mechanism
from fedminimax.runs.storage.contents import NOTICE, ROW_RECORD
from tests.privacy import planted
from tests.privacy.planted import FLAGS, facts_of, patients, shareable, traces_in, traces_in_encoding
from tests.support import NETWORKS, build, metrics, status, weights, write_clients

PRIVATE = {"dp": "example", "epsilon": 6, "rounds": 2, "local_steps": 2}


def run(*words, out="run", **table):
    patients(**table).write_csv("patients.csv")
    assert main(["--dataset", "patients.csv", "--clients", "3", *FLAGS, *words, "--out", out]) == 0


@pytest.mark.charts
@pytest.mark.parametrize("words", [[], ["--scaling", "standard"], ["--dp", "client", "--clients", "700"]], ids=str)
def test_one_patients_values_are_in_no_file_that_may_be_shared(words):
    run(*words)
    assert not traces_in(shareable("run"))
    assert not traces_in_encoding(facts_of("run")["encoding"])
    names = {path.name.partition(".tfevents")[0] for path in shareable("run") if not path.name.startswith(".")}
    assert names == {"config.toml", "status.json", "model.safetensors", "metrics.csv", "report.json", "events.out"}
    events = EventAccumulator("run").Reload()
    assert not events.Tags()["images"]
    assert {event.step for tag in events.Tags()["scalars"] for event in events.Scalars(tag)} == {4}
    assert "Do not share" in Path("run/private/DO-NOT-SHARE.txt").read_text()
    assert Path("run/private").stat().st_mode & 0o777 == 0o700
    assert main(["predict", "run", "patients.csv", "--out", "scores.csv"]) == 0


@pytest.mark.usefixtures("with_exact_statistics")
def test_the_search_finds_them_where_the_statistics_are_declared_public(capsys):
    run("--statistics-epsilon", "0", "--scaling", "exact")
    assert traces_in(shareable("run"))
    assert traces_in_encoding(facts_of("run")["encoding"]) == pytest.approx(
        [planted.ASSAY] * 2 + [104, planted.DOSE], rel=0.1
    )
    assert "ε covers the weights alone" in capsys.readouterr().err


@pytest.mark.parametrize("task", ["auc", "classify", "robust", "fair"])
def test_all_that_has_no_noise_is_the_same_with_and_without_a_row(task, monkeypatch):
    """With every noisy release made a constant, nothing is left that could differ."""

    def constant(self, purpose, exact):
        return np.full(exact.shape, 20 * self.deviation) if purpose == "labels" or "test" in purpose else 0 * exact

    monkeypatch.setattr(Mechanism, "noisy", constant)
    monkeypatch.setattr("fedminimax.federation.noise.Noise.added", lambda self, rows, deviations: 0 * rows + 0.1)
    table = patients()
    # In place of the row stands another, so that the sizes are the same.
    for out, rows in (
        ("with", table),
        ("without", pl.concat([table[1].with_columns(part=pl.lit("train")), table[1:]])),
    ):
        rows.write_csv("patients.csv")
        assert main(["--dataset", "patients.csv", "--clients", "3", "--task", task, *FLAGS, "--out", out]) == 0
    for name in ("config.toml", "status.json", "metrics.csv", "report.json"):
        assert Path("with", name).read_text() == Path("without", name).read_text()
    assert facts_of("with") == facts_of("without")
    assert torch.equal(weights("with"), weights("without"))
    assert Path("with/private/metrics.csv").read_text() != Path("without/private/metrics.csv").read_text()


@pytest.mark.parametrize("kind", ["csv", "npz"])
def test_one_rows_label_moves_no_row_between_the_splits(kind):
    def splits(first_label):
        x, y = (
            np.random.default_rng(0).normal(size=200),
            np.append([first_label] * 9, np.arange(191) % 4 == 0).astype(int),
        )
        np.savez("rows.npz", x=x, y=y)
        pl.DataFrame({"x": x, "y": y}).write_csv("rows.csv")
        data = build(**PRIVATE, dataset=f"rows.{kind}", validation_share=0.2, privacy_seed="1").task.dataset
        return [part.values[:, 0].argsort().tolist() for part in (data.train, data.validation, data.test)]

    assert splits(0) == splits(1)


def test_no_pass_over_real_rows_leaves_its_tokens_in_the_model():
    tokens = np.random.default_rng(0).integers(2, 20, (200, 4))
    tokens[0, 0], held_out = 41, np.arange(80).reshape(20, 4) % 7 + 42
    np.savez("tokens.npz", x=tokens, y=np.arange(200) % 2, x_test=held_out, y_test=np.arange(20) % 2)
    settings = PRIVATE | {"dataset": "tokens.npz", "model": f"{NETWORKS}:Tokens", "rounds": 1, "primal_lr": 1e-4}
    train(Config(**settings, out="run"))
    lengths = load_file("run/model.safetensors")["embedding.weight"].norm(dim=1)
    assert lengths[2:].min() > 0.6  # A rescaled one has 0.5.
    with pytest.raises(InputError, match=r"rewrites the frozen weight network\.embedding\.weight"):
        build(**settings, model_args={"frozen": True})


def test_a_rare_feature_of_a_libsvm_file_is_not_named():
    rng = np.random.default_rng(0)
    lines = [f"{int(x > 50)} 1:{x:.2f} 3:{rng.integers(2)}" for x in rng.normal(50, 5, 3000)]
    Path("rows.libsvm").write_text("\n".join([*(f"{line} 7777:1" for line in lines[:3]), *lines[3:]]))
    train(Config(**PRIVATE, privacy_seed="1", dataset="rows.libsvm", out="run"))
    encoding = facts_of("run")["encoding"]
    assert (encoding["indices"], encoding["last"]) == ([1, 3], 3)
    assert (encoding["mean"][0], encoding["scale"][0]) == pytest.approx((50, 5), abs=1.5)


def test_a_rare_combination_of_labels_is_not_named():
    table = patients(planted=False).with_columns(old=pl.col("age") > 60, odd=pl.col("age") < 40)
    table[0, "old"] = table[0, "odd"] = True
    table.select("age", "ward", "old", "odd").write_csv("patients.csv")
    settings = PRIVATE | {"rounds": 10, "privacy_seed": "1"}
    result = train(Config(**settings, dataset="patients.csv", label="old,odd", clients=2, out="run"))
    assert facts_of("run")["classes"] == ["old", "odd"]
    assert metrics("run")[0]["auc"] == pytest.approx(result.metrics[-1]["auc"], abs=0.15)
    assert main(["predict", "run", "patients.csv", "--out", "scores.csv"]) == 0


def test_a_generator_draws_its_classes_by_noisy_sizes():
    settings = PRIVATE | {"task": "gan", "batch_norm": "group", "conditional": True, "score_samples": 20}
    exact = build(**settings, statistics_epsilon=0).task.dataset.class_sizes()
    train(Config(**settings, out="run"))
    noisy = facts_of("run")["class_sizes"]
    assert sum(noisy) == sum(exact)
    assert 0 < np.abs(np.subtract(noisy, exact)).max() < 50
    assert not any("fid" in name for name in metrics("run")[0])
    assert main(["sample", "run", "--out", "grid.png"]) == 0


def test_a_client_whose_rows_test_too_tells_nothing_of_them():
    np.savez(
        "rows.npz", x=np.random.default_rng(0).normal(size=(90, 2)), y=np.arange(90) % 2, client=np.arange(90) // 9
    )
    train(Config(**PRIVATE | {"dp": "client"}, dataset="rows.npz", out="run"))
    assert "auc" in metrics("run/private")[0]
    assert "auc" not in metrics("run")[0]


def test_held_out_rows_are_told_of_once_for_each_model_and_each_time_for_half_as_much():
    run()
    first = Path("run/metrics.csv").read_text()
    assert main(["--out", "run"]) == 0
    assert Path("run/metrics.csv").read_text() == first
    assert main(["--out", "run", "--rounds", "5", "--epsilon", "6.5"]) == 0
    assert [row["round"] for row in metrics("run")] == [5]
    deviations = [each[-1] for each in json.loads(Path("run/private/releases.json").read_text())["models"].values()]
    # By the classical bound, ε = 6 and 6.5 take multipliers below 0.89 and 0.82, and the exact ones are a little less.
    assert deviations == pytest.approx([0.86 * 2**0.5, 0.8 * 2], rel=0.05)


def test_the_shared_files_are_a_whole_run_and_the_private_part_is_not_carried_on(capsys):
    run("--rounds", "20", rows=6000)
    (shown,) = EventAccumulator("run").Reload().Scalars("test/auc")
    assert shown.value == pytest.approx(noisy := metrics("run")[0]["auc"])
    assert 0 < abs(noisy - metrics("run/private")[-1]["auc"]) < 0.05
    shutil.copytree("run", "shared", ignore=shutil.ignore_patterns("private"))
    assert main(["predict", "shared", "patients.csv", "--out", "scores.csv"]) == 0
    assert "probability" in pl.read_csv("scores.csv").columns
    assert main(["report", "shared", "--out", "report"]) == 0
    assert main(["--out", "run/private"]) == 2
    assert "Give that run's folder" in capsys.readouterr().err
    before = weights("shared")
    assert main(["--out", "shared", "--rounds", "29"]) == 2
    assert torch.equal(weights("shared"), before)


@pytest.mark.parametrize("damage", [lambda path: path.write_text(path.read_text()[:20]), Path.unlink])
@pytest.mark.parametrize(("folder", "more"), [("run/private", {}), ("run", {"statistics_epsilon": 0})])
def test_a_run_does_not_go_on_with_other_noise(damage, folder, more):
    config = Config(**PRIVATE, **more, dataset=write_clients(), out="run")
    train(config)
    damage(Path(folder, "checkpoint/privacy.secret"))
    with pytest.raises(InputError, match="damaged or gone"):
        train(config)
    assert status("run")["state"] == "finished"
    train(config.replace(overwrite=True))


@pytest.mark.parametrize("more", [["--epsilon", "2"], ["--dp", "none", "--epsilon", "0"]], ids=["private", "exact"])
def test_training_goes_on_from_a_private_model_under_its_encoding(more):
    run(out="first")
    run("--init", "first", "--baselines", "false", *more)
    assert facts_of("run")["encoding"]["columns"] == facts_of("first")["encoding"]["columns"]


def test_a_private_run_does_not_start_from_an_exact_model_of_its_rows():
    train(Config(dataset=write_clients(), rounds=1, out="exact"))
    with pytest.raises(InputError, match="has learnt from these very rows"):
        Config(**PRIVATE, dataset="clients.npz", init="exact")


def test_a_users_rows_are_not_dealt_by_their_labels():
    np.savez("rows.npz", x=np.zeros((40, 2)), y=np.arange(40) % 2)
    assert Config(**PRIVATE, dataset="rows.npz").partition == "iid"
    with pytest.raises(InputError, match="lets one row's label move other rows"):
        train(Config(**PRIVATE, dataset="rows.npz", partition="dirichlet"))


def test_a_users_own_folder_of_that_name_loses_nothing():
    Path("run/private").mkdir(parents=True)
    Path("run/private/metrics.csv").write_text("mine")
    config = Config(**PRIVATE, dataset=write_clients(), out="run", overwrite=True)
    with pytest.raises(InputError, match=r"private/metrics\.csv would be replaced"):
        train(config)
    Path("run/private/metrics.csv").rename("run/private/notes.txt")
    train(config)
    train(config.replace(dp="none", epsilon=0))
    assert {path.name for path in Path("run/private").glob("[!.]*")} == {"notes.txt", NOTICE, ROW_RECORD}


@pytest.mark.slow
def test_a_sweep_keeps_each_runs_log_apart_and_reports_the_noisy_figures():
    patients().write_csv("patients.csv")
    Path("sweep.toml").write_text(
        'dataset = "patients.csv"\nlabel = "ill"\ndrop_columns = ["part"]\ndp = "example"\nrounds = 2\nclients = 2\n'
        "[compare]\nepsilon = [4, 8]\n"
    )
    assert main(["sweep", "sweep.toml", "--out", "sweep", "--jobs", "1"]) == 0
    assert [path.parent.name for path in Path("sweep").rglob("log.txt")] == ["private"] * 2
    assert not traces_in(shareable("sweep"))
