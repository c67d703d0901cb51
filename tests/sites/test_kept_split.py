"""No row that a model has learnt from is a test row, in a run that starts from it or in its evaluation.

A row is followed by its `mark`, a column of distinct numbers whose order every scaling keeps.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedminimax import Config, InputError, train
from fedminimax.cli import main
from fedminimax.data.seen_rows import input_digests
from tests.sites.support import NAMES, invite, write_sites
from tests.support import CHECKOUT, build, metrics

QUICK = {"rounds": 1, "local_steps": 1, "clients": 2, "model": "linear", "device": "cpu", "charts": False}
STORED = CHECKOUT / "tests/sites"


def patients(count, first=0):
    """Synthetic visits, three to a patient."""
    rng, marks = np.random.default_rng(first), np.arange(first, first + count)
    dose = rng.normal(size=count).round(4)
    ill = np.where(dose + rng.normal(size=count) > 0, "yes", "no")
    return pl.DataFrame({"mark": marks + 0.5, "dose": dose, "person": marks // 3, "ill": ill})


def rows_of(dataset, table):
    """The marks of the training and validation rows, and those of the test rows."""
    parts = [part.values[:, 0].numpy() for part in (dataset.train, dataset.validation, dataset.test)]
    marks = np.sort(table["mark"].to_numpy())[np.concatenate(parts).argsort().argsort()]
    return set(marks[: -len(parts[2])]), set(marks[-len(parts[2]) :])


def table_settings(**settings):
    table = {"dataset": "rows.csv", "drop_columns": "person", "numeric": "mark", "scaling": "standard"}
    return QUICK | table | settings


def split_of(table, **settings):
    table.write_csv("rows.csv")
    return rows_of(build(**table_settings(**settings)).task.dataset, table)


def first_run(table, **settings):
    split = split_of(table, **settings)
    train(Config(**table_settings(**settings, out="first")))
    return split


def evaluated(*words):
    assert main(["evaluate", *words, "--resamples", "100"]) == 0
    return json.loads(Path("evaluation/evaluation.json").read_text())


def report(folder):
    return json.loads(Path(folder, "report.json").read_text())["test"]


def assert_site_keeps_its_test_rows(folder, file):
    """With no round played, the model scores the same rows as it did at the site."""
    assert main(["--dataset", str(file), "--init", folder, "--rounds", "0", "--out", "own", "--overwrite"]) == 0
    at_site, own = report(folder), report("own")
    assert (own["rows"], own["positives"]) == (at_site["rows"], at_site["positives"])
    assert own["auc"] == pytest.approx(at_site["auc"], abs=1e-9)
    judged = evaluated(folder, str(file))["figures"][0]
    assert (judged["rows"], judged["auc"]) == (at_site["rows"], pytest.approx(at_site["auc"], abs=1e-9))


def test_a_site_trains_on_with_the_split_that_it_had_in_the_study_though_its_file_is_sorted(programs, capsys):
    write_sites()
    invite(*NAMES)
    programs.serve("--rounds", 2, "--model", "linear")
    for site in NAMES:
        programs.join(site)
    programs.finish()
    pl.read_csv("data/west.csv").sort("dose").write_csv("sorted.csv")
    assert_site_keeps_its_test_rows("runs/west", "sorted.csv")
    assert "a study's sites" not in capsys.readouterr().err
    for folder in ("run", "runs/west"):  # Neither has a record of east's rows.
        assert "a study's sites" in " ".join(evaluated(folder, "data/east.csv")["warnings"])
        # A run that starts from the study records those rows, which tells nothing of what the sites did with them.
        train(Config(dataset="data/east.csv", init=folder, out="tuned", overwrite=True, **QUICK))
        assert "a study's sites" in capsys.readouterr().err
        assert json.loads(Path("tuned/report.json").read_text())["may_flatter"]
        assert "a study's sites" in " ".join(build(dataset="data/east.csv", init="tuned").task.warnings)
        judged = evaluated("tuned", "data/east.csv")
        assert "a study's sites" in " ".join(judged["warnings"])
        assert judged["rows"] == "those that are not known to have been trained on"
        capsys.readouterr()

    programs.serve("--rounds", 0, "--init", "run", out="second")
    for site in NAMES:
        programs.join(site, "--init", f"runs/{site}", file="sorted.csv" if site == "west" else None)
    programs.finish()
    assert report("runs/west-2")["auc"] == pytest.approx(report("runs/west")["auc"], abs=1e-9)


@pytest.mark.parametrize("stored", ["format-1", "format-2"])
def test_a_site_folder_without_a_record_is_split_again_or_says_that_it_cannot_be(stored, capsys):
    shutil.copytree(STORED / stored / "runs/east", "east")
    assert_site_keeps_its_test_rows("east", STORED / stored / "data/east.csv")
    pl.read_csv(STORED / stored / "data/east.csv").reverse().write_csv("reversed.csv")
    words = ["--dataset", "reversed.csv", "--init", "east", "--rounds", "0"]
    assert main(words) == 2
    assert "give --keep-split false" in capsys.readouterr().err
    assert main([*words, "--keep-split", "false"]) == 0


def test_a_stored_record_still_finds_its_rows():
    shutil.copytree(STORED / "format-2/runs/east", "east")
    shutil.copytree(STORED / "rows-1", ".", dirs_exist_ok=True)
    pl.read_csv(STORED / "format-2/data/east.csv").reverse().write_csv("reversed.csv")
    assert_site_keeps_its_test_rows("east", "reversed.csv")


def test_a_shared_folder_confirms_no_guessed_row_and_its_split_is_still_kept_elsewhere(monkeypatch):
    seen, _ = first_run(table := patients(300))
    digests = input_digests(build(**table_settings()).task.dataset.train.values)
    shared = b"".join(path.read_bytes() for path in Path("first").rglob("*") if path.is_file())
    assert not any(digest.tobytes() in shared for digest in digests)

    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another user").absolute()))
    Path("rows.csv").rename("moved.csv")
    _, tested = rows_of(build(**table_settings(dataset="moved.csv", init="first")).task.dataset, table)
    assert not tested & seen
    assert evaluated("first", "moved.csv")["figures"][0]["rows"] == len(tested)


def test_a_file_that_has_grown_and_been_shuffled_keeps_its_old_test_rows_and_gains_new_ones():
    seen, tested = first_run(patients(300))
    grown = pl.concat([patients(300), patients(150, first=300)]).sample(fraction=1, shuffle=True, seed=0)
    _, now_tested = split_of(grown, init="first", seed=1, validation_share=0.3)
    assert not now_tested & seen
    assert tested < now_tested


def test_a_later_visit_of_a_patient_who_was_trained_on_is_not_tested():
    table = patients(300)
    seen, first_tested = first_run(table.filter(pl.col("mark") % 3 > 1), group_column="person", drop_columns=())
    _, tested = split_of(table, init="first", group_column="person", drop_columns=())
    assert {mark // 3 for mark in first_tested} <= {mark // 3 for mark in tested}
    assert not {mark // 3 for mark in tested} & {mark // 3 for mark in seen}


def test_rows_are_remembered_through_a_run_on_other_rows():
    seen, tested = first_run(patients(300))
    patients(300, first=1000).write_csv("other.csv")
    train(Config(**table_settings(dataset="other.csv", init="first", out="second")))
    assert not split_of(patients(300).reverse(), init="second")[1] & seen
    assert evaluated("second", "rows.csv")["figures"][0]["rows"] == len(tested)


def test_a_simulation_without_a_record_is_split_again():
    seen, _ = first_run(patients(300), validation_share=0.2, group_column="person", drop_columns=())
    shutil.rmtree("first/private", ignore_errors=True)
    assert not split_of(patients(300), init="first")[1] & seen


def test_your_own_test_rows_lose_those_that_were_trained_on():
    seen, tested = first_run(table := patients(300))
    table.head(100).write_csv("test.csv")
    patients(300, first=1000).write_csv("other.csv")
    dataset = build(**table_settings(dataset="other.csv", test_data="test.csv", init="first")).task.dataset
    assert len(dataset.test) == sum(mark < 100 for mark in tested)
    table.filter(pl.col("mark").is_in(seen)).write_csv("test.csv")
    with pytest.raises(InputError, match="no other row is left"):
        build(**table_settings(dataset="other.csv", test_data="test.csv", init="first"))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"folds": 2}, "that --folds tests on"), ({"dp": "example", "epsilon": 8}, "a private run")],
)
def test_a_split_that_cannot_be_kept_is_refused(settings, reason):
    first_run(patients(300))
    patients(400).reverse().write_csv("grown.csv")
    with pytest.raises(InputError, match=reason):
        build(**table_settings(dataset="grown.csv", init="first", **settings))
    build(**table_settings(dataset="grown.csv", init="first", keep_split=False, **settings))


def test_the_test_rows_of_the_first_run_may_be_trained_on():
    _, tested = first_run(table := patients(300))
    assert len(split_of(table.filter(pl.col("mark").is_in(tested)), init="first")[0]) == pytest.approx(48, abs=1)


@pytest.mark.parametrize("kind", ["npz", "libsvm"])
def test_arrays_and_libsvm_files_keep_their_split_too(kind):
    def settings(table):
        x, y = table.select("mark", "dose").to_numpy(), (table["ill"] == "yes").to_numpy().astype(int)
        np.savez("rows.npz", x=x / 300, y=y)
        Path("rows.libsvm").write_text("".join(f"{label} 1:{a} 2:{b}\n" for label, (a, b) in zip(y, x, strict=True)))
        return QUICK | {"dataset": f"rows.{kind}", "validation_share": 0.1}

    table = patients(300)
    before = rows_of(build(**settings(table)).task.dataset, table)
    train(Config(**settings(table), out="first"))
    assert rows_of(build(**settings(table.reverse()), init="first").task.dataset, table) == before


def test_a_run_that_began_on_rows_that_were_trained_on_goes_on_and_says_so(capsys):
    first_run(patients(300))
    patients(300).reverse().write_csv("rows.csv")
    train(Config(**table_settings(init="first", keep_split=False, out="run")))
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace("keep_split = false\n", ""))  # As an earlier release stored it.
    capsys.readouterr()
    assert main(["--out", "run", "--rounds", "2"]) == 0
    assert metrics("run")[-1]["round"] == 2
    assert "test rows, so the figures on them flatter" in capsys.readouterr().err


def test_evaluate_leaves_out_the_rows_of_a_copy_that_were_trained_on(capsys):
    seen, tested = first_run(table := patients(300))
    pl.concat([patients(50, first=300), table.reverse()]).write_csv("copy.csv")
    assert evaluated("first", "copy.csv")["figures"][0]["rows"] == 50 + len(tested)
    table.filter(pl.col("mark").is_in(seen)).write_csv("seen.csv")
    assert main(["evaluate", "first", "seen.csv"]) == 2
    assert "--rows all" in capsys.readouterr().err
    warnings = evaluated("first", "seen.csv", "--rows", "all")["warnings"]
    assert f"first has learnt from {len(seen)} of these {len(seen)} rows, which flatter it." in warnings


@pytest.mark.parametrize("columns", [3, 9, 14])
def test_other_people_with_the_same_few_answers_are_not_taken_for_training_rows(columns):
    for seed, name in enumerate(("rows.csv", "others.csv")):
        answers = np.random.default_rng(seed).choice(["yes", "no"], (600, columns + 1))
        pl.DataFrame(answers).write_csv(name)
    train(Config(**QUICK, dataset="rows.csv", out="first"))
    assert evaluated("first", "others.csv")["figures"][0]["rows"] == 600
    judged = evaluated("first", "rows.csv")["figures"][0]
    assert (judged["rows"], judged["positives"]) == (report("first")["rows"], report("first")["positives"])
