import hashlib
import os
import pickle
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torchvision

from fedminimax import Config, InputError
from fedminimax.data.sources import cifar
from fedminimax.data.specs import DataSpec
from fedminimax.training.build import read_data

REFERENCES = {"cifar10": torchvision.datasets.CIFAR10, "cifar100": torchvision.datasets.CIFAR100}
BINARY_FOLDERS = {"cifar10": "cifar-10-batches-bin", "cifar100": "cifar-100-binary"}
BATCH = Path("data/cifar-10-batches-py/data_batch_2")
IMAGES = np.zeros((2, 3072), dtype=np.uint8)


def write(name, root="data", binary=False, protocol=2):
    """Synthetic batches of three images, the same in every format."""
    reference, rng = REFERENCES[name], np.random.default_rng(0)
    folder = Path(root, BINARY_FOLDERS[name] if binary else reference.base_folder)
    folder.mkdir(parents=True)
    for file, _ in reference.train_list + reference.test_list:
        images, labels = rng.integers(256, size=(3, 3072), dtype=np.uint8), rng.integers(int(name[5:]), size=3)
        columns = {"labels": labels} if name == "cifar10" else {"coarse_labels": labels // 5, "fine_labels": labels}
        if binary:
            np.column_stack([*columns.values(), images]).astype(np.uint8).tofile(folder / f"{file}.bin")
        else:
            batch = {"data": images} | {key: list(column) for key, column in columns.items()}
            (folder / file).write_bytes(pickle.dumps(batch, protocol))
    return folder


def pack(folder, archive):
    return Path(shutil.make_archive(archive.removesuffix(".tar.gz"), "gztar", folder.parent, folder.name))


def read(name="cifar10"):
    return read_data(Config(dataset=name))


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("place", ["subfolder", "data-dir", "named", "archive"])
def test_every_layout_gives_what_torchvision_reads(name, binary, place, monkeypatch):
    folder = write(name, "source", binary)
    if place == "archive":
        pack(folder, "data/" + REFERENCES[name].filename.replace("python", "binary" if binary else "python"))
    else:
        targets = {"subfolder": f"data/{folder.name}", "data-dir": "data", "named": f"data/{name}/{folder.name}"}
        shutil.copytree(folder, targets[place])
    dataset = read(name)

    write(name, "reference")
    monkeypatch.setattr(REFERENCES[name], "_check_integrity", lambda _: True)
    monkeypatch.setattr(REFERENCES[name], "_load_meta", lambda _: None)
    for part in (dataset.train, dataset.test):
        reference = REFERENCES[name]("reference", train=part is dataset.train)
        assert np.array_equal(part.values.permute(0, 2, 3, 1).numpy(), reference.data)
        assert part.labels.tolist() == reference.targets
    assert dataset.classes == tuple(map(str, range(int(name[5:]))))
    assert dataset.data_dir == str(Path("data").absolute())
    assert "not the published set" in dataset.warnings[0]


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("order", ["C", "F"])
def test_batches_that_were_pickled_again(protocol, order):
    write("cifar10", protocol=protocol)
    images = np.arange(2 * 3072).astype(np.uint8).reshape(2, -1)
    BATCH.write_bytes(pickle.dumps({b"data": images.copy(order), b"labels": np.array([7, 1], ">i4")}, protocol))
    train = read().train
    assert (train.values[3:5].flatten(1).tolist(), train.labels[3:5].tolist()) == (images.tolist(), [7, 1])


def test_python_2_pickles_as_published():
    write("cifar10")
    pixels = bytes(range(256)) * 12
    BATCH.write_bytes(
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01"
        b"M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89T" + struct.pack("<I", len(pixels)) + pixels + b"tbU\x06labels]K\x07au."
    )
    train = read().train
    assert (train.values[3].numpy().tobytes(), train.labels[3]) == (pixels, 7)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps({"data": MakesAFolder()}), r"asks to run \w+\.mkdir"),
        (pickle.dumps({"data": IMAGES.astype(object)}), "array of object"),
        (pickle.dumps({"data": IMAGES, "labels": [0, 1]})[:-50], "truncated"),
        (pickle.dumps({"data": IMAGES, "labels": [0]}), "for each label"),
        (pickle.dumps({"data": IMAGES.reshape(2, 32, 32, 3), "labels": [0, 1]}), "one row of 3072"),
        (pickle.dumps({"data": IMAGES, "labels": [0, 10]}), "from 0 to 9"),
    ],
    ids=["code", "objects", "cut", "count", "shape", "range"],
)
def test_a_wrong_batch_is_named_and_never_run(content, cause):
    write("cifar10")
    BATCH.write_bytes(content)
    with pytest.raises(InputError, match=f"data_batch_2 is not a whole batch.*{cause}"):
        read()
    assert not Path("made").exists()


def test_a_cut_binary_batch_is_named():
    os.truncate(write("cifar100", binary=True) / "test.bin", 5000)
    with pytest.raises(InputError, match=r"test\.bin is not a whole batch"):
        read("cifar100")


@pytest.mark.parametrize("damage", [lambda c: c[:-9000], lambda c: c[:9000] + bytes(4) + c[9004:], lambda _: b"<html>"])
def test_a_damaged_archive_is_named(damage):
    archive = pack(write("cifar10", "source", binary=True), "data/cifar-10-binary.tar.gz")
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(InputError, match=r"cannot read .*binary\.tar\.gz"):
        read()


def test_an_archive_that_lacks_a_batch_is_refused():
    folder = write("cifar10", "source")
    (folder / "data_batch_3").unlink()
    pack(folder, "data/cifar-10-python.tar.gz")
    with pytest.raises(InputError, match="lacks data_batch_3"):
        read()


@pytest.mark.parametrize("source", [cifar.CIFAR10, cifar.CIFAR100], ids=lambda source: source.name)
def test_only_the_published_archive_is_kept_from_a_download(source, monkeypatch):
    reference = REFERENCES[source.name]
    assert (f"{cifar.MIRROR}/{source.archives[0]}", source.md5) == (reference.url, reference.tgz_md5)
    archive = pack(write(source.name, "source"), f"mirror/{reference.filename}")
    monkeypatch.setenv("FEDMINIMAX_MIRROR", Path("mirror").absolute().as_uri())
    with pytest.raises(InputError, match=f"checksum.*Put {reference.filename} into {Path('data').absolute()}"):
        read(source.name)
    assert not list(Path("data").glob("cifar*"))

    source = replace(source, md5=hashlib.md5(archive.read_bytes()).hexdigest())
    assert len(cifar.read(source, DataSpec.of(Config())).test) == 3
    assert Path("data", reference.filename).read_bytes() == archive.read_bytes()
