"""CIFAR-10 and CIFAR-100 (Krizhevsky), from pickled or binary batches, unpacked or in their archive."""

import hashlib
import io
import pickle
import tarfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedminimax.config.data_kinds import UNREADABLE
from fedminimax.data.dataset import Dataset, Samples
from fedminimax.data.images.cache import Notes, Pixels, cached, stamps
from fedminimax.data.sources.download import download
from fedminimax.data.sources.unpacking import BLOCK_BYTES, open_if_it_fits
from fedminimax.data.specs import DataSpec
from fedminimax.errors import InputError, describe
from fedminimax.utils.capacity import check_memory

MIRROR = "https://www.cs.toronto.edu/~kriz"
SHAPE = (3, 32, 32)
IMAGE_BYTES = 3 * 32 * 32
PUBLISHED_ROWS = (50_000, 10_000)
FIX = "Delete it and download it again."


@dataclass(frozen=True)
class CifarSource:
    name: str
    classes: int
    # The test batch is last. Binary batches add ".bin".
    batches: tuple[str, ...]
    label_key: str
    # A binary record is these bytes, of which the last is the label, and then the image.
    label_bytes: int
    folders: tuple[str, str]
    # The first is the one downloaded.
    archives: tuple[str, str]
    md5: str


CIFAR10 = CifarSource(
    name="cifar10",
    classes=10,
    batches=(*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"),
    label_key="labels",
    label_bytes=1,
    folders=("cifar-10-batches-py", "cifar-10-batches-bin"),
    archives=("cifar-10-python.tar.gz", "cifar-10-binary.tar.gz"),
    md5="c58f30108f718f92721af3b95e74349a",
)
CIFAR100 = CifarSource(
    name="cifar100",
    classes=100,
    batches=("train", "test"),
    label_key="fine_labels",
    label_bytes=2,
    folders=("cifar-100-python", "cifar-100-binary"),
    archives=("cifar-100-python.tar.gz", "cifar-100-binary.tar.gz"),
    md5="eb9058c3a382ffc7106e4002c42a8d85",
)


def read(source: CifarSource, spec: DataSpec) -> Dataset:
    data_dir = Path(spec.data_dir)
    checks = {source.archives[0]: partial(_matches, source.md5)}
    paths = _find(source, data_dir) or download(MIRROR, checks, data_dir, f"{source.name} is not in {data_dir}")
    values, notes = cached(Path(spec.images.cache_dir), [source.name, stamps(paths)], partial(_decode, source, paths))
    labels, count = torch.tensor(notes["labels"]), notes["train_rows"]
    train, test = Samples(values[:count], labels[:count]), Samples(values[count:], labels[count:])
    warning = f"{source.name} in {data_dir} is not the published set: {count:,} training and {len(test):,} test images."
    warnings = () if (count, len(test)) == PUBLISHED_ROWS else (warning,)
    return Dataset(train, test, tuple(map(str, range(source.classes))), warnings=warnings, data_dir=str(data_dir))


read_cifar10 = partial(read, CIFAR10)
read_cifar100 = partial(read, CIFAR100)


def _find(source: CifarSource, data_dir: Path) -> list[Path] | None:
    """All the batches, or else one archive."""
    roots = (data_dir, data_dir / source.name)
    folders = [root / folder for root in roots for folder in (*source.folders, ".")]
    choices = [[folder / (name + suffix) for name in source.batches] for folder in folders for suffix in ("", ".bin")]
    choices += [[root / archive] for root in roots for archive in source.archives]
    return next((paths for paths in choices if all(path.is_file() for path in paths)), None)


def _matches(md5: str, path: Path) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, partial(hashlib.md5, usedforsecurity=False)).hexdigest() == md5


def _decode(source: CifarSource, paths: list[Path]) -> tuple[list[Pixels], Notes]:
    try:
        contents = _members(source, paths[0]) if len(paths) == 1 else {path: path.read_bytes() for path in paths}
    except (*UNREADABLE, tarfile.TarError) as error:
        culprit = getattr(error, "filename", None) or paths[0]
        raise InputError(f"cannot read {culprit} ({describe(error)}). {FIX}") from None
    images, labels = zip(*(_batch(source, path, content) for path, content in contents.items()), strict=True)
    return list(images), {"labels": np.concatenate(labels).tolist(), "train_rows": sum(map(len, labels[:-1]))}


def _members(source: CifarSource, path: Path) -> dict[Path, bytes]:
    found = {}
    with open_if_it_fits(path, copies=1, fix=FIX) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name.removesuffix(".bin") in source.batches and member.isfile():
                check_memory(f"reading {name} from {path}", 2 * member.size, FIX)
                file = archive.extractfile(member)
                assert file is not None
                found[name] = file.read()
        while stream.read(BLOCK_BYTES):  # gzip verifies its checksum only on reaching the end.
            pass
    suffix = ".bin" if any(name.endswith(".bin") for name in found) else ""
    names = [name + suffix for name in source.batches]
    if missing := [name for name in names if name not in found]:
        raise InputError(f"{path} lacks {', '.join(missing)}. {FIX}")
    return {path / name: found[name] for name in names}


def _batch(source: CifarSource, path: Path, content: bytes) -> tuple[Pixels, NDArray[Any]]:
    try:
        if path.suffix == ".bin":
            records = np.frombuffer(content, np.uint8).reshape(-1, source.label_bytes + IMAGE_BYTES)
            images, labels = records[:, source.label_bytes :], records[:, source.label_bytes - 1]
        else:
            batch = load_dictionary(content)
            images, labels = batch["data"], np.asarray(batch[source.label_key])
        if not len(labels) or images.dtype != np.uint8 or images.shape != (*labels.shape, IMAGE_BYTES):
            raise ValueError(f"it needs one row of {IMAGE_BYTES} bytes for each label")
        if labels.dtype.kind not in "iu" or not 0 <= labels.min() <= labels.max() < source.classes:
            raise ValueError(f"its labels are not from 0 to {source.classes - 1}")
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{path} is not a whole batch of {source.name} ({describe(error)}). {FIX}") from None
    return images.reshape(-1, *SHAPE), labels


def load_dictionary(content: bytes) -> dict[str, Any]:
    """A pickled dictionary of integer arrays, read without running anything that the file names."""
    stored = _Unpickler(io.BytesIO(content), encoding="bytes").load()
    return {_text(key): value.array if isinstance(value, _Array) else value for key, value in stored.items()}


def _text(word: str | bytes) -> str:
    """Python 2's strings arrive as bytes."""
    return word.decode() if isinstance(word, bytes) else word


class _Dtype:
    def __init__(self, code: str | bytes, *_: object) -> None:
        self.dtype = np.dtype(_text(code))
        if self.dtype.kind not in "iu":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = np.dtype(_text(state[1]) + self.dtype.str[1:])  # The byte order.


class _Array:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, content = state
        self.array = _from_buffer(content, dtype, shape, "F" if fortran else "C")


def _from_buffer(content: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    return np.frombuffer(content, dtype.dtype).reshape(shape, order=order)


# NumPy's own constructors would let a file forge an array of pointers, so they are never reached.
STAND_INS = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, content: _from_buffer(content, dtype, (), "C").item(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda text, _: text.encode("latin1"),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if stand_in := STAND_INS.get(f"{module.replace('._core', '.core')}.{name}"):
            return stand_in
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
