"""What the guides to data and images promise of rows, where no test of one reader shows it. All rows are synthetic."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from fedminimax import Config, InputError, load, train
from fedminimax.data.source import Site
from fedminimax.data.sources.own_code import CodeSource
from fedminimax.training.build import data_spec, read_data
from tests.data.test_dicom import read as read_scan
from tests.data.test_dicom import write_dicom
from tests.datasets import rows
from tests.inference.runs import write_customers
from tests.support import build

pytestmark = pytest.mark.filterwarnings("ignore:.*falls short")

X, Y = rows(40)
ONE_STEP = {"rounds": 1, "local_steps": 1, "algorithm": "FedAvg", "partition": "iid", "clients": 2}


class Summing(torch.nn.Linear):
    def forward(self, left, right):
        return super().forward(left + right)


def test_a_volumes_slices_are_channels_and_a_gan_needs_no_labels():
    volumes = np.random.default_rng(0).integers(256, size=(10, 6, 8, 8), dtype=np.uint8)
    labels = np.arange(10)[:, None] % 2
    for_each_split = {"images": volumes, "labels": labels}
    np.savez("volumes.npz", **{f"{s}_{key}": x for s in ("train", "val", "test") for key, x in for_each_split.items()})
    assert np.array_equal(read_data(Config(dataset="volumes.npz")).train.values, volumes)
    np.savez("bare.npz", x=volumes[:, 0])
    assert read_data(Config(dataset="bare.npz", task="gan")).train.shape == (1, 8, 8)


def test_export_refuses_several_inputs():
    train(Config(dataset=({"left": X, "right": X}, Y), model=Summing(4, 1), out="run", **ONE_STEP))
    with pytest.raises(InputError, match="several inputs"):
        load("run", model=Summing(4, 1)).export("model.onnx")


@pytest.mark.parametrize(
    "given",
    [
        TensorDataset(X.long(), Y),
        ({"left": X, "right": X}, Y),
        {"x": X, "y": Y, "weight": 1 + Y},
        {"x": X, "y": Y, "age": X[:, 0]},
        {"a": (X, Y), "b": (X,)},
    ],
    ids=["integers", "several inputs", "weights", "fields", "no label"],
)
def test_a_site_refuses_rows_that_only_a_simulation_takes(given):
    config = Config(dataset=given, model=Summing(4, 1), task="tests.data.test_objects:Looking")
    with pytest.raises(InputError, match="sites agree on rows of floats or pixels"):
        CodeSource(data_spec(config), Site("east", (), CodeSource.read))


def test_a_runs_folder_holds_no_row_that_was_given():
    train(Config(dataset=(X, Y), model=torch.nn.Linear(4, 1), out="run", **ONE_STEP))
    stored = b"".join(file.read_bytes() for file in Path("run").rglob("*") if file.is_file())
    assert not [row for row in X if row.numpy().tobytes() in stored or f"{row[0]:.6f}".encode() in stored]


def test_a_function_may_change_if_it_gives_the_same_rows():
    source = "import torch\ndef rows():\n    x = torch.arange(40.0)[:, None] / 40\n    return x, x[:, 0] > 0.5\n"
    for rounds, text in enumerate((source, source.replace("40.0", "0.0, 40")), 1):
        Path("own.py").write_text(text)
        assert train(Config(dataset="own.py:rows", out="run", **ONE_STEP | {"rounds": rounds})).config.rounds == rounds
    Path("own.py").write_text(source.replace("/ 40", "/ 41.0"))
    with pytest.raises(InputError, match="the data has changed"):
        train(Config(out="run", rounds=3))


def test_a_table_takes_its_models_encoding_where_its_own_would_differ():
    train(Config(dataset=write_customers("all.csv", 200, 0), out="source", **ONE_STEP))
    lines = Path(write_customers("some.csv", 200, 1)).read_text().splitlines()
    Path("some.csv").write_text("\n".join(line for line in lines if ",c," not in line))
    alone, lent = (build(dataset="some.csv", init=init).task.dataset.train.shape for init in ("", "source"))
    assert alone != lent == build(dataset="all.csv").task.dataset.train.shape


def write_images(sizes):
    Path("images").mkdir()
    for number, side in enumerate(sizes):
        Image.new("L", (side, side), number).save(f"images/{number}.bmp")


def test_images_of_mixed_sizes_get_timms_side_for_its_models():
    write_images([4, 5, 6, 7, 8])
    assert read_data(Config(dataset="images", model="timm/resnet18.a1_in1k")).train.shape == (1, 224, 224)


def test_a_dicom_window_clips_the_values_outside_it():
    scan = write_dicom("ct.dcm", np.array([[0, 1024 + 40, 3000]], np.int16), RescaleSlope=1, RescaleIntercept=-1024)
    assert read_scan(scan, levels=(-60, 140)).flatten().tolist() == pytest.approx([0, 127.5, 255], abs=0.5)


@pytest.mark.parametrize("change", ["name", "size", "time"])
def test_a_changed_name_size_or_time_is_decoded_anew_and_nothing_is_deleted(change):
    write_images([4] * 5)
    read_data(Config(dataset="images", cache_dir="kept"))
    (first,) = Path("kept").glob("*.images")
    file, then = Path("images/0.bmp"), Path("images/0.bmp").stat().st_mtime_ns
    if change == "name":
        file = file.rename("images/00.bmp")
    elif change == "size":
        file.write_bytes(file.read_bytes() + b"\0")
    os.utime(file, ns=(then, then + 10**9 * (change == "time")))
    read_data(Config(dataset="images", cache_dir="kept"))
    assert first.exists()
    assert len(list(Path("kept").glob("*.images"))) == 2
