from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor

from fedminimax import Config, InputError
from fedminimax.data.sources.image_folder import read_all_images
from fedminimax.data.specs import ImageSpec
from fedminimax.training.build import read_data
from tests.support import SHARED, execute, needs_shared


def write(*names):
    """Each image is filled with its place among `names`."""
    for shade, name in enumerate(names):
        Path("pets", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), shade).save(Path("pets", name), "PNG")


def read(**settings):
    return read_data(Config(dataset="pets", **settings))


def rows(dataset, part):
    samples = getattr(dataset, part)
    names = [dataset.classes[label] for label in samples.labels]
    return list(zip(samples.values[:, 0, 0, 0].tolist(), names, strict=True))


def test_a_fifth_of_each_class_is_held_out_and_images_keep_their_labels():
    write(*(f"cat/{n}.PNG" for n in range(10)), *(f"dog/litter{n % 2}/{n}.png" for n in range(5)))
    dataset = read()
    assert sorted(rows(dataset, "train") + rows(dataset, "test")) == list(enumerate(["cat"] * 10 + ["dog"] * 5))
    assert dataset.test.labels.tolist() == [0, 0, 1]
    assert dataset.warnings == ()


@pytest.mark.parametrize("test", ["test", "TEST", "val", "Valid", "validation"])
def test_a_test_folder_that_lacks_a_class_shares_the_training_labels(test):
    write("Train/cat/a.png", "Train/dog/a.png", f"{test}/dog/a.png")
    dataset = read()
    assert (rows(dataset, "train"), rows(dataset, "test")) == ([(0, "cat"), (1, "dog")], [(2, "dog")])
    assert dataset.warnings == ()


@pytest.mark.parametrize(
    ("names", "classes", "tested", "warning"),
    [
        ("a b", "image", 1, ""),
        ("train/a train/b test/a", "image", 1, ""),
        ("train/cat/a train/cat/b", "cat", 1, ""),
        ("train/cat/a test/cat/a val/cat/a val/cat/b", "cat", 1, "ignored val. Training on train, testing on test"),
        ("train/cat/a test/a val/cat/a val/cat/b", "cat", 2, "ignored test. Training on train, testing on val"),
        ("train/cat/a train/cat/b unlabelled/a", "cat", 1, "ignored unlabelled"),
        ("cat/a cat/b cover", "cat", 1, "in no class's folder: cover.png"),
        ("car/a car/b train/a train/b", "car train", 2, "train is read as images of a class"),
        ("seg_test/cat/a seg_train/cat/a seg_train/cat/b", "seg_test seg_train", 1, "If it is a split"),
        ("outer/cat/a outer/dog/a", "outer", 1, "point --dataset at it"),
    ],
)
def test_whatever_is_left_out_or_in_doubt_is_pointed_out(names, classes, tested, warning):
    write(*(f"{name}.png" for name in names.split()))
    dataset = read()
    assert (dataset.classes, len(dataset.test)) == (tuple(classes.split()), tested)
    assert [warning in line for line in dataset.warnings] == ([True] if warning else [])


def test_litter_is_passed_over_and_strays_and_empty_classes_are_named():
    write("cat/a.png", "cat/b.png", "cat/._a.png", "__MACOSX/cat/a.png", ".git/a.png", "cat/Thumbs.db", ".DS_Store")
    assert read().warnings == ()
    write("notes.txt", "dog/a.heic")
    dataset = read()
    assert (dataset.classes, len(dataset.train) + len(dataset.test)) == (("cat",), 2)
    empty, strays = dataset.warnings
    assert "without images: dog" in empty
    assert "2 in all: dog/a.heic, notes.txt" in strays


def test_links_are_followed_but_not_in_circles():
    write("cat/a.png", "cat/b.png")
    Path("pets/dog").symlink_to("cat")
    Path("pets/cat/up").symlink_to("..")
    assert read().train.labels.tolist() == [0, 1]
    Path("pets/cat/c.png").symlink_to("gone.png")
    with pytest.raises(InputError, match=r"cannot read .*c\.png"):
        read()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("rows.json", "holds no images, only rows.json"),
        ("cat/a.png dog/a.png", "too few images"),
        ("test/cat/a.png val/cat/a.png", "no train folder"),
        ("train/cat/a.png test/Cats/a.png", r"train lacks: Cats\. Did you mean cat\?"),
    ],
)
def test_a_wrong_folder_is_refused(names, message):
    write(*names.split())
    with pytest.raises(InputError, match=message):
        read()


def test_corrupt_images_are_counted_and_named_and_nothing_is_cached():
    write(*(f"{n:02}.png" for n in range(70)))
    Image.effect_noise((64, 64), 50).save("whole.jpg")
    Path("pets/00.jpg").write_bytes(Path("whole.jpg").read_bytes()[:-500])
    for n in range(66, 70):
        Path(f"pets/{n}.png").write_text("<html>" * (n % 2))
    with pytest.raises(InputError, match=r"5 of the 71 images: .*00\.jpg .*truncated.*66\.png .*67\.png .*2 more"):
        read_all_images(Path("pets"), ImageSpec.of(Config(cache_dir="cache")))
    assert [path.suffix for path in Path("cache").iterdir() if path.suffix != ".lock"] == []


@pytest.mark.parametrize(
    ("sizes", "image_size", "shape", "warning"),
    [
        ([(256, 9), (256, 9)], 0, (1, 9, 256), ""),
        ([(257, 9), (257, 9)], 0, (1, 64, 64), "a side above 256"),
        ([(8, 9), (9, 8)], 0, (1, 64, 64), "differ in size"),
        ([(8, 9), (300, 8)], 5, (1, 5, 5), ""),
    ],
)
def test_only_one_small_size_is_kept(sizes, image_size, shape, warning):
    Path("pets").mkdir()
    for number, size in enumerate(sizes):
        Image.new("L", size).save(f"pets/{number}.png")
    for dataset in (read(image_size=image_size), read(image_size=image_size)):  # Decoded, then from the cache.
        assert dataset.train.shape == dataset.test.shape == shape
        assert [warning in line for line in dataset.warnings] == ([True] if warning else [])


def test_all_images_are_read_whatever_the_layout():
    write("a.png", "test/cat/a.png", "train/a.png", "val/deep/er/a.png")
    images = read_all_images(Path("pets"), ImageSpec.of(Config()), (3, 2, 5))[0]
    assert torch.equal(images, torch.arange(4).byte().view(4, 1, 1, 1).expand(4, 3, 2, 5))
    assert read_all_images(Path("pets"), ImageSpec.of(Config()))[0].shape == (4, 1, 4, 4)
    with pytest.raises(InputError, match="4 channels"):
        read_all_images(Path("pets"), ImageSpec.of(Config()), (4, 2, 2))


@pytest.mark.slow
@needs_shared
def test_real_images_are_read_as_torchvision_reads_them():
    execute("tar", "xzf", SHARED / "cifar10-sample.tar.gz", check=True)
    dataset = read_data(Config(dataset="cifar10-sample"))
    reference = ImageFolder("cifar10-sample/test", pil_to_tensor)
    assert (list(dataset.classes), dataset.test.labels.tolist()) == (reference.classes, reference.targets)
    assert torch.equal(dataset.test.values, torch.stack([image for image, _ in reference]))
    assert np.bincount(dataset.train.labels).tolist() == [400] * 10
