import shutil
from pathlib import Path

import pytest
import torch
import torchvision
from PIL import Image
from torchvision.transforms import CenterCrop, Compose, PILToTensor, Resize

from fedminimax import Config, InputError
from fedminimax.training.build import deal_data, read_data

ROOT = Path("data/celeba")
NAMES = [f"{number:06}.jpg" for number in range(1, 13)]
ATTRIBUTES = ["5_o_Clock_Shadow", "Male", "Smiling"]
FLAGS = [[1 if row >> bit & 1 else -1 for bit in range(3)] for row in range(12)]
SPLITS = [0] * 8 + [1] + [2] * 3
IDENTITIES = [30, 4, 30, 100, 4, 4, 100, 30, 7, 8, 8, 9]


def write(root=ROOT, kaggle=False):
    """Synthetic faces, each of one shade, with lists in the published formats."""
    images = Path(root, *["img_align_celeba"] * (1 + kaggle))
    images.mkdir(parents=True)
    for row, name in enumerate(NAMES):
        Image.new("RGB", (178, 218), (20 * row,) * 3).save(images / name)

    def write_list(stem, header, rows):
        cells = (",{}" if kaggle else " {:2}") * len(rows[0])
        lines = header + [name + cells.format(*row) for name, row in zip(NAMES, rows, strict=True)]
        Path(root, stem + (".csv" if kaggle else ".txt")).write_text("\r\n".join(lines) + "\r\n")

    header = [",".join(["image_id", *ATTRIBUTES])] if kaggle else ["12", " ".join(ATTRIBUTES) + " "]
    write_list("list_attr_celeba", header, FLAGS)
    write_list("list_eval_partition", ["image_id,partition"] * kaggle, [[split] for split in SPLITS])
    if not kaggle:
        write_list("identity_CelebA", [], [[identity] for identity in IDENTITIES])


def read(**settings):
    return read_data(Config(dataset="celeba", **settings))


def rows(samples):
    return (samples.values[:, 0, 0, 0] // 20).tolist()


@pytest.mark.parametrize("root", ["data", "data/celeba"])
@pytest.mark.parametrize("kaggle", [False, True])
@pytest.mark.parametrize(("label", "column"), [("", 1), ("smiling", 2), ("5-o-clock-shadow", 0)])
def test_both_layouts_give_what_torchvision_reads(root, kaggle, label, column, monkeypatch):
    write(root, kaggle)
    dataset = read(label=label)
    write("reference/celeba")
    for unused in ("list_bbox_celeba.txt", "list_landmarks_align_celeba.txt"):
        shutil.copy("reference/celeba/list_attr_celeba.txt", f"reference/celeba/{unused}")
    monkeypatch.setattr(torchvision.datasets.CelebA, "_check_integrity", lambda _: True)
    transform = Compose([Resize(64), CenterCrop(64), PILToTensor()])
    for split in ("train", "test"):
        reference, part = torchvision.datasets.CelebA("reference", split, transform=transform), getattr(dataset, split)
        assert torch.equal(part.values, torch.stack([image for image, _ in reference]))
        assert torch.equal(part.labels, reference.attr[:, column])
    assert (dataset.classes, dataset.warnings, dataset.data_dir) == (("0", "1"), (), str(Path("data").absolute()))


def test_the_identity_can_be_the_label():
    write()
    dataset = read(label="Identity")
    assert [int(dataset.classes[label]) for label in dataset.train.labels] == IDENTITIES[:8]


@pytest.mark.parametrize("settings", [{}, {"partition": "natural", "label": "Smiling"}])
def test_each_identity_is_a_client(settings):
    write()
    _, partition = deal_data(Config(dataset="celeba", **settings), read(**settings))
    held = {partition.name(client): partition[client].tolist() for client in range(len(partition))}
    assert held == {"4": [1, 4, 5], "30": [0, 2, 7], "100": [3, 6]}


@pytest.mark.parametrize("settings", [{"clients": 2}, {"partition": "iid"}, {"label": "Male"}])
def test_asking_for_another_split_sets_the_identities_aside(settings):
    write()
    assert read(**settings).train.owners is None


def test_a_subset_keeps_its_labels_and_identities():
    write()
    for row in (0, 3, 10):
        (ROOT / "img_align_celeba" / NAMES[row]).unlink()
    dataset = read(image_size=8)
    assert (rows(dataset.train), rows(dataset.test), dataset.test.shape) == ([1, 2, 4, 5, 6, 7], [9, 11], (3, 8, 8))
    assert (dataset.train.labels.tolist(), dataset.train.owners.tolist()) == (
        [0, 1, 0, 0, 1, 1],
        [4, 30, 4, 4, 100, 30],
    )
    assert "9 of the 12" in dataset.warnings[0]


def test_a_subset_without_test_images_holds_some_out():
    write()
    for name in NAMES[8:]:
        (ROOT / "img_align_celeba" / name).unlink()
    dataset = read()
    assert sorted(rows(dataset.train) + rows(dataset.test)) == list(range(8))
    assert dataset.train.owners.tolist() == [IDENTITIES[row] for row in rows(dataset.train)]
    assert "held out" in dataset.warnings[1]


def test_missing_files_are_named_with_their_place():
    with pytest.raises(InputError, match=rf"img_align_celeba/.*list_attr.*list_eval.* into {ROOT.absolute()}, "):
        read()
    write("data", kaggle=True)
    with pytest.raises(InputError, match=r"natural needs identity_CelebA\.txt"):
        read(partition="natural")
    with pytest.raises(InputError, match=r"Did you mean Smiling\?"):
        read(label="smilng")
    Path("data/list_eval_partition.csv").unlink()
    with pytest.raises(InputError, match=rf"Put list_eval_partition\.txt into {Path('data').absolute()}, "):
        read()


@pytest.mark.parametrize(
    ("stem", "old", "new", "message"),
    [
        ("list_attr_celeba", "000002.jpg  1", "000002.jpg", "line 4 of"),
        ("list_attr_celeba", " ".join(ATTRIBUTES), "", "no line that names the attributes"),
        ("list_eval_partition", "000002.jpg  0", "000002.jpg  3", "line 2 of"),
        ("list_eval_partition", "000002", "000001", "repeats an image"),
        ("list_eval_partition", "  0", "  1", "too few images"),
        ("identity_CelebA", "000012.jpg  9", "", "no line for 000012.jpg"),
    ],
)
def test_a_damaged_list_is_named(stem, old, new, message):
    write()
    path = ROOT / f"{stem}.txt"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message) as refusal:
        read()
    assert path.name in str(refusal.value)


def test_several_attributes_are_several_labels():
    write()
    dataset = read(label="Smiling,Male")
    for name, column in (("Smiling", 2), ("Male", 1)):
        marks = [dataset.multilabel[name][label] for label in dataset.train.labels]
        assert marks == [int(FLAGS[row][column] == 1) for row in rows(dataset.train)]
