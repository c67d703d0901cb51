"""Images listed in a table, MedMNIST's archives, and images too many for memory."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

from fedminimax import Config, InputError, load, train
from fedminimax.data.images import cache
from fedminimax.data.images.cache import file_of
from fedminimax.training.build import read_data
from tests.scans import LISTED, QUICK, marks, write_rows, write_scans
from tests.support import assert_same_run, build


def read(**settings):
    return read_data(Config(**LISTED | settings))


def test_each_row_has_its_image_label_client_and_split():
    rows = write_scans()
    dataset = read(client_column="site", group_column="patient", split_column="split")
    tested = [row for row in rows if row["split"] == "test"]
    assert np.array_equal(dataset.test.values[:, 0], [np.asarray(Image.open(row["path"])) for row in tested])
    assert dataset.test.labels.tolist() == [row["mass"] for row in tested]
    assert dataset.test.owners.tolist() == [row["site"] for row in tested]
    assert not set(dataset.train.groups) & set(dataset.validation.groups)
    assert dataset.warnings == ()
    assert "--group-column patient" in read().warnings[0]


def test_paths_start_at_the_table_or_the_root_however_they_are_written():
    rows = write_scans(30)
    expected = read().train.values
    Path("lists").mkdir()
    forms = {
        "../": lambda path: f"../{path}".replace("/", "\\"),
        "absolute": lambda path: str(Path(path).absolute()),
        "images": lambda path: Path(path).stem,
    }
    for root, written in forms.items():
        write_rows("lists/scans.csv", [row | {"path": written(row["path"])} for row in rows])
        found = read(dataset="lists/scans.csv", image_root=root if root == "images" else None)
        assert torch.equal(found.train.values, expected)
    with pytest.raises(InputError, match=r"30 images of the 30 in 'path' cannot be found.*--image-root"):
        read(dataset="lists/scans.csv")


def test_missing_and_unreadable_files_are_listed_together_with_their_lines():
    write_scans(80)
    Path("images/3.png").write_text("not a picture")
    for index in range(10, 35):
        Path(f"images/{index}.png").unlink()
    with pytest.raises(InputError, match="cannot read 26 of the 80") as refusal:
        read(cache_dir="cache")
    assert "line 5: images/3.png (not an image)\n  scans.csv, line 12: images/10.png (no such file)" in str(
        refusal.value
    )
    assert len(Path("cache/unreadable.fedminimax.txt").read_text().splitlines()) == 26


def test_forgetting_the_image_column_is_pointed_out():
    write_scans(60)
    assert any("--image-column path" in warning for warning in read(image_column=None).warnings)
    with pytest.raises(InputError, match="--image-column path"):
        read(image_column=None, drop_columns="patient,site,age,split,fluid level")


def test_one_finding_sets_its_unknown_rows_aside_unless_they_are_called_positive():
    known = marks(write_scans(), "fluid level") != -1
    dataset = read(label="fluid level", validation_share=0)
    assert (dataset.classes, len(dataset.train) + len(dataset.test)) == (("0", "1"), known.sum())
    assert read(label="fluid level", positive="1,-1").classes == ("-1", "0", "1")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label": "mass,site"}, "line 2, column 'site': 'east' is not 1, 0"),
        ({"label": "mass,mass"}, "names 'mass' twice"),
        ({"label": "mass,fluid levl"}, "Did you mean fluid level"),
        ({"label": "mass,fluid level", "imratio": 0.1}, "there are several labels"),
        ({"label": "mass,fluid level", "positive": "0,1"}, "no training row is negative for the label 'mass'"),
        ({"label": "mass,fluid level", "model_args": {"outputs": 3}}, "3 outputs for 2 labels"),
        ({"folds": "clients"}, "needs data that names 2 to"),
        ({"folds": "clients", "client_column": "site", "fold": 4}, "more than the 3 clients"),
        ({"folds": "clients", "client_column": "site", "group_column": "split"}, "is also at east"),
        ({"dataset": "images"}, "needs the table that lists"),
    ],
)
def test_mistakes_are_named(settings, message):
    write_scans(40)
    with pytest.raises(InputError, match=message):
        build(**LISTED | settings)


def test_each_fold_tests_at_a_client_whose_patients_it_never_saw():
    rows = write_scans()
    rows[2]["patient"] = rows[0]["patient"]  # Seen at east and at north.
    write_rows("scans.csv", rows)
    settings = {"client_column": "site", "group_column": "patient", "folds": "clients"}
    dataset = read(**settings, fold=1)
    assert dataset.test.owners.tolist() == ["east"] * 40
    assert set(dataset.train.owners) | set(dataset.validation.owners) == {"north", "west"}
    assert len(dataset.train) + len(dataset.validation) == 79
    result = train(Config(**LISTED | settings, out="run"))
    lines = [line.split(",") for line in Path("run/folds.csv").read_text().splitlines()]
    assert [line[1] for line in lines[:4]] == ["held_out", "east", "north", "west"]
    scores = load("run/fold-3").predict("scans.csv").filter(site="west")
    assert result.metrics[2]["auc"] == pytest.approx(roc_auc_score(scores["mass"].cast(int), scores["score"]))


def test_a_client_that_is_left_out_lends_no_validation_rows():
    rows = write_scans(48)
    write_rows("scans.csv", [row | {"split": row["split"].replace("test", "val")} for row in rows])
    dataset = read(client_column="site", split_column="split", folds="clients", fold=1, validation_share=0)
    assert dataset.test.owners.tolist() == ["east"] * 16
    assert sorted(dataset.validation.owners) == ["north"] * 4 + ["west"] * 4


def test_a_positive_in_other_words_or_in_a_list_is_not_taken_for_a_negative():
    rows = write_scans(40)
    settings = {"label": "mass,fluid level", "positive": "1,-1"}
    expected = read(**settings)
    words = {"1.0": "yes", "0.0": "no", "-1.0": "uncertain", "": ""}
    write_rows("scans.csv", rows[:20] + [row | {"fluid level": words[row["fluid level"]]} for row in rows[20:]])
    assert torch.equal(read(**settings).train.labels, expected.train.labels)
    write_rows("scans.csv", [row | {"mass": ("Mass", "Edema|Mass", "Edema")[row["age"] % 3]} for row in rows])
    with pytest.raises(InputError, match=r"'Edema\|Mass' would count as negative"):
        read(positive="Mass")
    assert read(positive="Mass,Edema|Mass").classes == ("Edema", "Edema|Mass", "Mass")


def test_patients_in_the_paths_are_pointed_out():
    rows = write_scans(40, folder="train/patient007")
    write_rows("scans.csv", [{"path": row["path"], "visit": row["age"], "mass": int(row["age"] > 25)} for row in rows])
    (patients,) = read().warnings
    assert "such as 'patient007'" in patients
    assert read(group_column="visit").warnings == ()


def test_a_split_that_parts_the_patients_in_the_paths_is_refused():
    rows = write_scans(30, folder="patient007") + write_scans(30, folder="patient008")
    write_rows("scans.csv", [{"path": row["path"], "mass": row["mass"]} for row in rows])
    with pytest.raises(InputError, match="2 patients whom the paths name, as in 'patient007'"):
        read(strict=True)
    assert abs(len(read().test) - 12) <= 1  # Each of the two classes rounds its own fifth.


@pytest.mark.parametrize(("labels", "image"), [(1, (6, 6)), (1, (6, 6, 3)), (5, (6, 6))])
def test_medmnists_layout_is_read_with_its_own_splits(labels, image):
    rng, arrays = np.random.default_rng(0), {}  # Synthetic arrays under MedMNIST's names.
    for part, count in (("train", 40), ("val", 12), ("test", 17)):
        arrays[f"{part}_images"] = rng.integers(256, size=(count, *image), dtype=np.uint8)
        arrays[f"{part}_labels"] = rng.integers(2, size=(count, labels), dtype=np.uint8)
    np.savez_compressed("chestmnist.npz", **arrays)
    dataset = read_data(Config(dataset="chestmnist.npz", validation_share=0.3))
    table = np.array(list(dataset.multilabel.values())).T if labels > 1 else np.array([[0], [1]])
    for name, part in (("train", dataset.train), ("val", dataset.validation), ("test", dataset.test)):
        assert np.array_equal(part.values.permute(0, 2, 3, 1).squeeze(-1), arrays[f"{name}_images"])
        assert np.array_equal(table[part.labels], arrays[f"{name}_labels"])
    result = train(Config(dataset="chestmnist.npz", model="linear", positive=1, image_size=4, out="run", **QUICK))
    scores = load("run").predict("chestmnist.npz").select("^score.*$").to_numpy()
    assert result.metrics[-1]["auc"] == pytest.approx(roc_auc_score(arrays["test_labels"], scores))


def test_images_too_many_for_memory_stay_in_the_cache_and_train_the_same(monkeypatch):
    rows = write_scans()
    for row in rows:
        Path(f"classes/{row['mass']}").mkdir(parents=True, exist_ok=True)
        Path(f"classes/{row['mass']}", Path(row["path"]).name).hardlink_to(row["path"])
    runs = [LISTED | {"imratio": 0.2}, QUICK | {"dataset": "classes", "model": "linear", "folds": 3, "fold": 2}]
    for number, settings in enumerate(runs):
        assert not file_of(build(**settings).task.dataset.train.values)
        train(Config(**settings, out=f"held-{number}"))
    monkeypatch.setattr(cache, "memory_of", lambda device: 1000)
    for number, settings in enumerate(runs):
        dataset = build(**settings).task.dataset
        assert file_of(dataset.train.values)
        assert file_of(dataset.test.values)
        train(Config(**settings, out=f"streamed-{number}"))
        assert_same_run(f"streamed-{number}", f"held-{number}")
