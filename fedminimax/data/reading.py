"""From `--dataset` to its reader."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fedminimax.config import Config
from fedminimax.config.catalog import DATASETS
from fedminimax.data.cache import cached
from fedminimax.data.dataset import Dataset, Samples
from fedminimax.data.image_folder import read_image_folder
from fedminimax.data.images import resized, resized_blocks
from fedminimax.data.npz import read_npz
from fedminimax.errors import InputError


def read_dataset(config: Config) -> Dataset:
    dataset = _read(config)
    if not config.image_size:
        return dataset
    shape = dataset.train.shape
    # Floats are used as given, so they may have their channels last.
    if len(shape) != 3 or shape[2] <= 4 < shape[0]:
        raise InputError(
            f"--image-size needs images of shape (channels, height, width), and a row of {config.dataset} "
            f"has shape {shape}. Leave --image-size out."
        )
    train, test = (Samples(_at_image_size(part.values, config), part.labels) for part in (dataset.train, dataset.test))
    return replace(dataset, train=train, test=test)


def _read(config: Config) -> Dataset:
    if config.dataset in DATASETS:
        return DATASETS.load(config.dataset)(config)
    path = Path(config.dataset)
    if path.is_dir():
        return read_image_folder(path, config)
    if path.suffix.lower() != ".npz":
        raise InputError(
            f"--dataset {path} is not an .npz file or a folder of images. Save the data with "
            f"numpy.savez(path, x=inputs, y=labels), or choose from: {', '.join(DATASETS.names)}."
        )
    return read_npz(path, needs_labels=config.task != "gan")


def _at_image_size(images: Tensor, config: Config) -> Tensor:
    side = config.image_size
    if images.dtype != torch.uint8 or images.shape[2:] == (side, side):
        return resized(images, side)
    # Through the cache, or every rank would hold its own enlarged copy: 9 GB for CIFAR at 224.
    key = ["resized", side, images.shape, hashlib.sha256(images.contiguous().numpy().data).hexdigest()]
    blocks = (block.numpy() for block in resized_blocks(images, side))
    return cached(Path(config.cache_dir), key, lambda: (blocks, {}))[0]
