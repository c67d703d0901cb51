import gzip
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from fedminimax import Config, InputError
from fedminimax.data.sources.mnist import FILES
from fedminimax.training.build import read_data
from tests.support import SHARED, needs_fashion, needs_shared

X, Y = np.arange(40.0).reshape(20, 2) / 7, np.arange(20) % 2


def read(**settings):
    return read_data(Config(**settings))


def read_arrays(**arrays):
    np.savez("data.npz", **arrays)
    return read(dataset="data.npz")


def test_digits_are_scikit_learns_scaled_and_split_by_class():
    dataset, reference = read(), load_digits()
    ours = [
        (*((row + 1) * 8).flatten().tolist(), label)
        for part in (dataset.train, dataset.test)
        for row, label in zip(part.values, part.labels.tolist(), strict=True)
    ]
    assert sorted(ours) == sorted(map(tuple, np.column_stack([reference.data, reference.target]).tolist()))
    assert dataset.test.labels.bincount().tolist() == np.rint(np.bincount(reference.target) / 5).tolist()


def test_the_seed_never_changes_the_test_set():
    assert torch.equal(read(seed=1).test.values, read(seed=2, partition_seed=3).test.values)


def test_the_split_leaves_every_client_a_row_and_tests_the_rare_class():
    dataset = read_arrays(x=X, y=[1, 1] + [0] * 18, client=[0] * 8 + list(range(1, 13)))
    assert set(dataset.train.owners) == set(range(13))
    assert dataset.test.labels.bincount().tolist() == [4, 1]


@pytest.mark.parametrize("x", [X, X.astype(">f8"), np.asfortranarray(X), X.astype(np.float32)])
def test_floats_are_used_as_given(x):
    assert torch.equal(read_arrays(x=x, y=Y, x_test=x, y_test=Y).train.inputs(slice(None)), torch.tensor(X).float())


@pytest.mark.parametrize(
    "y",
    [Y * 1.0, Y == 1, Y[:, None], 2 * Y - 1, np.eye(2)[Y], np.array(["a ", "b"])[Y], np.array([b"a", b"b"])[Y]],
    ids=["float", "bool", "column", "signs", "one-hot", "text", "bytes"],
)
def test_labels_in_every_usual_form(y):
    assert read_arrays(X_train=X, y_train=y, X_test=X, y_test=y).train.labels.tolist() == Y.tolist()


@pytest.mark.parametrize(
    ("stored", "expected"), [((5, 6), (1, 5, 6)), ((5, 6, 3), (3, 5, 6)), ((3, 5, 6), (3, 5, 6))], ids=str
)
def test_byte_images_become_channels_first_pixels(stored, expected):
    x = np.zeros((20, *stored), dtype=np.uint8)
    x[:, -1, -1] = 255
    train = read_arrays(x=x, y=Y).train
    assert train.shape == expected
    assert train.inputs(slice(None)).unique().tolist() == [-1, 1]
    assert train.inputs(slice(None))[0, -1, -1, -1] == 1


def test_a_table_of_bytes_is_not_taken_for_pixels():
    assert read_arrays(x=np.eye(20, dtype=np.uint8), y=Y).train.inputs(slice(None)).unique().tolist() == [0, 1]


def test_ignored_arrays_and_unscaled_inputs_are_pointed_out():
    (ignored,) = read_arrays(x=1000 * X, y=Y, site=Y).warnings
    _, unscaled = read(dataset="data.npz", recipe="published").warnings
    assert "ignored site" in ignored
    assert "Standardise" in unscaled


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": X, "arr_1": Y}, "no array named x or y, only: arr_0, arr_1"),
        ({"x": X, "y": Y[:5]}, "x has 20 rows and y has 5"),
        ({"x": X, "y": Y, "client": Y[:5]}, "x has 20 rows and client has 5"),
        ({"x": X, "y": Y, "x_test": X}, "go together"),
        ({"x": X, "y": Y, "x_test": X[:, :1], "y_test": Y}, r"x_test is float32 of shape \(20, 1\)"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y.astype(str)}, "text and the other numbers"),
        ({"x": np.where(X == 1, np.nan, X), "y": Y}, r"x\[3\] holds NaN"),
        ({"x": X, "y": np.where(Y, np.nan, 0)}, r"y\[1\] is missing"),
        ({"x": X, "y": np.array(["yes", None])[Y].astype(str)}, r"y\[1\] is missing \('None'\)"),
        ({"x": X, "y": np.array(["yes", "Yes"])[Y]}, "both 'Yes' and 'yes'"),
        ({"x": X, "y": Y, "client": np.array(["north", "North"])[Y]}, "client has both"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y + 1}, "only y has 0, and only y_test has 2"),
        ({"x": X, "y": np.zeros((20, 2), dtype=[("a", int)])}, "one number or name per row"),
        ({"x": X, "y": Y / 2}, r"y\[1\] is 0.5"),
        ({"x": X, "y": X}, "one number or name per row"),
        ({"x": X.astype(object), "y": Y}, "never unpickled"),
        ({"x": X.astype(str), "y": Y}, "must hold numbers"),
        ({"x": X[:0], "y": Y[:0]}, "must hold numbers"),
        ({"x": X[:2], "y": Y[:2]}, "too few rows"),
    ],
)
def test_a_wrong_archive_is_refused(arrays, message):
    with pytest.raises(InputError, match=rf"data\.npz: .*{message}"):
        read_arrays(**arrays)


def test_a_cut_archive_is_refused():
    np.savez("data.npz", x=X, y=Y)
    Path("data.npz").write_bytes(Path("data.npz").read_bytes()[:300])
    with pytest.raises(InputError, match="not a whole"):
        read(dataset="data.npz")


def write_idx(folder, pack=lambda content: content, suffix=""):
    images = bytes([0, 0, 8, 3, 0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 2, 0, 51, 204, 255])
    labels = bytes([0, 0, 8, 1, 0, 0, 0, 2, 7, 3])
    Path(folder).mkdir(parents=True)
    for name in FILES:
        Path(folder, name + suffix).write_bytes(pack(images if "images" in name else labels))


@pytest.mark.parametrize("folder", ["data", "data/MNIST/raw", "data/mnist"])
@pytest.mark.parametrize(("pack", "suffix"), [(bytes, ""), (gzip.compress, ".gz"), (bytes, ".gz")])
def test_idx_files_are_found_in_every_layout(folder, pack, suffix):
    write_idx(folder, pack, suffix)
    train = read(dataset="MNIST").train
    torch.testing.assert_close(train.inputs(slice(None)), torch.tensor([[[[-1, -0.6]]], [[[0.6, 1]]]]))
    assert train.labels.tolist() == [7, 3]


@pytest.mark.parametrize("pack", [lambda content: content[:-1], lambda content: gzip.compress(content)[:-9]])
def test_a_cut_idx_file_is_named(pack):
    write_idx("data", pack)
    with pytest.raises(InputError, match=r"train-\w+-idx.-ubyte.*download it again"):
        read(dataset="mnist")


@needs_shared
def test_mnist_has_its_published_class_counts_and_does_not_pass_for_fashion():
    counts = read(dataset="mnist", data_dir=SHARED / "mnist").test.labels.bincount().tolist()
    assert counts == [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
    Path("data").mkdir()
    for file in (SHARED / "mnist").iterdir():
        Path("data", file.name).symlink_to(file)
    with pytest.raises(InputError, match="fashion-mnist is not in"):
        read(dataset="fashion-mnist", data_dir="data")


@needs_fashion
def test_debians_fashion_mnist_is_found_without_a_flag():
    dataset = read(dataset="Fashion_MNIST")
    assert dataset.train.labels.bincount().tolist() == [6000] * 10
    assert dataset.data_dir == "/usr/share/datasets"
