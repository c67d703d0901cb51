"""From `--dataset`, or a file of new rows, to the source that reads it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from fedminimax.config.catalog import DATASETS, SOURCES, TABULAR
from fedminimax.config.data_kinds import AT_SITES, holds_frames, kind_by_suffix, kind_of
from fedminimax.data.dataset import Dataset, Samples
from fedminimax.data.images.cache import Notes, Pixels, cached, check_room, fits
from fedminimax.data.images.decoding import resized, resized_blocks
from fedminimax.data.images.files import is_image
from fedminimax.data.kept_split import with_kept_split
from fedminimax.data.source import ArraySource, Encoding, Inputs, NewRows, Source
from fedminimax.data.specs import DataSpec, ImageSpec
from fedminimax.data.splitting import check_parts, resplit
from fedminimax.errors import InputError
from fedminimax.utils.capacity import check_memory
from fedminimax.utils.digest import digest
from fedminimax.utils.meter import metered


class NamedSource(ArraySource):
    @classmethod
    def read(cls, spec: DataSpec) -> Dataset:
        return DATASETS.load(spec.dataset)(spec)


def read_dataset(spec: DataSpec) -> Dataset:
    if spec.dataset in AT_SITES:
        raise InputError("this run's rows lie at its sites. Go on with `fedminimax serve`, or give a --dataset.")
    kind = kind_of(spec.dataset)
    source: type[Source] = SOURCES.load(kind)
    dataset = _at_image_size(source.read(spec), spec)
    if spec.columns.needs.label == "number" and not dataset.has_targets:
        raise InputError(
            f"--task {Path(spec.columns.task).name} needs numbers to predict, and {Path(spec.dataset).name} has "
            "classes. Give arrays, a Dataset or a table that has some."
        )
    if not source.splits_itself:
        dataset = with_kept_split(resplit(dataset, spec.split), spec)
    check_parts(dataset, spec.split)
    return dataset


def with_input_scaling(dataset: Dataset, spec: DataSpec) -> Dataset:
    """For a simulation. At real sites, the scale comes with the study's schema."""
    dtype = dataset.train.dtype
    if not (spec.fits_scale and (dtype.is_floating_point or dtype == torch.uint8)):
        return dataset
    from fedminimax.data.summaries.inputs import simulated_scales  # It imports polars.

    return replace(dataset, input_scaling=simulated_scales(dataset.train, spec))


def read_new_rows(new: NewRows) -> Inputs:
    """A model of plain arrays or images takes them in any form, and any other only what it was trained on."""
    if new.objects is not None:
        return _read_given(new)
    if not new.path.exists():
        raise InputError(f"{new.path} does not exist. Give the file or folder of the rows to predict on.")
    check_encoding(new.encoding)
    if new.encoding and new.encoding["kind"] != "images":
        kind = new.encoding["kind"]
    elif new.path.is_dir() or is_image(new.path):
        kind = "images"
    elif (kind := kind_by_suffix(new.path) or "table") in TABULAR:
        kind = "table"  # It may list images.
    return SOURCES.load(kind).new_rows(new)


def _read_given(new: NewRows) -> Inputs:
    check_encoding(new.encoding)
    has_columns = bool(new.encoding and (new.encoding["kind"] == "table" or "image" in new.encoding))
    if holds_frames(new.objects) and has_columns:
        return SOURCES.load("table").new_rows(new)
    if new.encoding and new.encoding["kind"] != "images":
        wanted = "a data frame with its columns" if has_columns else "a file of that kind"
        raise InputError(f"the model was trained on data of the kind {new.encoding['kind']}. Give {wanted}.")
    return SOURCES.load("code").new_rows(new)


def check_encoding(encoding: Encoding | None) -> None:
    if encoding and (encoding["kind"] not in SOURCES or encoding["format"] > SOURCES.load(encoding["kind"]).format):
        raise InputError(
            f"the model's encoding is {encoding['kind']} in format {encoding['format']}, which this release does not "
            "read. Upgrade fedminimax."
        )


def _at_image_size(dataset: Dataset, spec: DataSpec) -> Dataset:
    if not spec.images.image_size or spec.columns.image_column:
        return dataset
    shape = dataset.train.shape
    # Floats are read as they come, so they may have their channels last.
    if dataset.train.is_lazy:
        raise InputError("--image-size would load all of the Dataset. Resize in its own transform, and leave it out.")
    if len(shape) != 3 or shape[2] <= 4 < shape[0] or dataset.encoding:
        raise InputError(
            f"--image-size needs images of shape (channels, height, width), and a row of {spec.dataset} "
            f"has shape {shape}. Leave --image-size out."
        )
    # The room for all that follows is checked with the first part, and not an hour into the work.
    train_rows, held_out_rows = len(dataset.train), len(dataset.test) + len(dataset.validation or ())
    is_split_again = spec.split.folds or (spec.split.validation_share and not dataset.validation)
    is_streamed = not fits(train_rows * shape[0] * spec.images.image_size**2, dataset.train.values.device)
    further_rows = held_out_rows + (train_rows if is_split_again and is_streamed else 0)
    train, test = _resized(dataset.train, spec.images, further_rows), _resized(dataset.test, spec.images)
    validation = dataset.validation and _resized(dataset.validation, spec.images)
    return replace(dataset, train=train, validation=validation, test=test)


def _resized(part: Samples, spec: ImageSpec, further_rows: int = 0) -> Samples:
    images, side, cache_dir = part.values, spec.image_size, Path(spec.cache_dir)
    if images.shape[2:] == (side, side):
        return part
    image_bytes = images.shape[1] * side**2 * images.element_size()
    if images.dtype != torch.uint8:
        fix = "Lower --image-size, or save the images as uint8, which need not fit in memory."
        check_memory(f"scaling {len(images):,} images to {side}×{side}", 2 * len(images) * image_bytes, fix)
        return replace(part, values=resized(images, side))

    def scale() -> tuple[Iterator[Pixels], Notes]:
        check_room(cache_dir, (len(images) + further_rows) * image_bytes)
        return metered((block.numpy() for block in resized_blocks(images, side)), "Scaling images", len(images)), {}

    # Through the cache, or every rank would hold its own enlarged copy: 9 GB for CIFAR at 224.
    return replace(part, values=cached(cache_dir, ["resized", side, digest(images)], scale)[0])
