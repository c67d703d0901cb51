"""MNIST (LeCun, Cortes, Burges) and Fashion-MNIST (Xiao, Rasul, Vollgraf), from their IDX files."""

import hashlib
import math
import struct
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from fedminimax.config.data_kinds import UNREADABLE, open_unpacked
from fedminimax.data.dataset import Dataset, Samples
from fedminimax.data.sources.download import download
from fedminimax.data.sources.unpacking import read_unpacked
from fedminimax.data.specs import DataSpec
from fedminimax.errors import InputError

FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
SYSTEM_DATA_DIR = Path("/usr/share/datasets")


@dataclass(frozen=True)
class IdxSource:
    name: str
    torchvision_folder: str
    mirror: str
    # SHA-256 of each of FILES once decompressed: distributors compress them differently.
    digests: tuple[str, str, str, str]


MNIST = IdxSource(
    "mnist",
    "MNIST/raw",
    "https://ossci-datasets.s3.amazonaws.com/mnist",
    (
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ),
)
FASHION_MNIST = IdxSource(
    "fashion-mnist",
    "FashionMNIST/raw",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    (
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
)


def read(source: IdxSource, spec: DataSpec) -> Dataset:
    data_dir = Path(spec.data_dir)
    paths = _find(source, data_dir)
    if not paths and "data_dir" not in spec.given and (paths := _find(source, SYSTEM_DATA_DIR)):
        data_dir = SYSTEM_DATA_DIR
    paths = paths or _download(source, data_dir)
    return Dataset(_samples(*paths[:2]), _samples(*paths[2:]), tuple("0123456789"), data_dir=str(data_dir))


read_mnist = partial(read, MNIST)
read_fashion_mnist = partial(read, FASHION_MNIST)


def _find(source: IdxSource, data_dir: Path) -> list[Path] | None:
    for folder in (data_dir / source.torchvision_folder, data_dir / source.name, data_dir):
        paths = [path for name in FILES if (path := _find_file(folder, name))]
        # The two datasets use the same file names, and taking one for the other would go unnoticed.
        if len(paths) == len(FILES) and not _belongs_to_other(source, _content(paths[1])):
            return paths
    return None


def _find_file(folder: Path, name: str) -> Path | None:
    spellings = (name, f"{name}.gz", name.replace("-idx", ".idx"))  # Some archivers unpack to the last.
    return next((folder / spelling for spelling in spellings if (folder / spelling).is_file()), None)


def _belongs_to_other(source: IdxSource, train_labels: bytes) -> bool:
    digest = hashlib.sha256(train_labels).hexdigest()
    return any(other.digests[1] == digest for other in (MNIST, FASHION_MNIST) if other is not source)


def _download(source: IdxSource, data_dir: Path) -> list[Path]:
    checks = {f"{name}.gz": partial(_matches, digest) for name, digest in zip(FILES, source.digests, strict=True)}
    return download(source.mirror, checks, data_dir / source.torchvision_folder, f"{source.name} is not in {data_dir}")


def _matches(digest: str, path: Path) -> bool:
    with open_unpacked(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == digest


def _content(path: Path) -> bytes:
    try:
        return read_unpacked(path, copies=2, fix="Delete it and download it again.")
    except UNREADABLE as error:
        raise InputError(f"cannot read {path} ({error}). Delete it and download it again.") from None


def _samples(images_path: Path, labels_path: Path) -> Samples:
    images, labels = _read_idx(images_path, dimensions=3), _read_idx(labels_path, dimensions=1)
    if len(images) != len(labels) or labels.max() > 9:
        raise InputError(f"{labels_path} does not hold a label from 0 to 9 for each of {images_path}. Replace both.")
    return Samples(images.unsqueeze(1), labels.long())


def _read_idx(path: Path, dimensions: int) -> Tensor:
    content, header = _content(path), 4 + 4 * dimensions
    if len(content) > header and content[:4] == bytes([0, 0, 8, dimensions]):
        shape = struct.unpack(f">{dimensions}I", content[4:header])
        if len(content) == header + math.prod(shape):
            return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header).view(shape)
    raise InputError(f"{path} is cut short or is not an IDX file. Delete it and download it again.")
