"""Scoring one source of images against another. A source is a run, a folder or a dataset."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedminimax.config.catalog import DATASETS
from fedminimax.config.settings import SETTINGS
from fedminimax.config.specs import Spec
from fedminimax.data import Dataset, read_dataset
from fedminimax.data.images.cache import concatenated
from fedminimax.data.sources.image_folder import read_all_images
from fedminimax.data.specs import DataSpec, ImageSpec
from fedminimax.distributed.communicator import Communicator
from fedminimax.errors import InputError
from fedminimax.metrics.image_scores import FeatureNetwork, FeatureSpec, Images, ImageScores, Scorer
from fedminimax.metrics.real_images import check_images, real_images
from fedminimax.runs.storage.folder import holds_a_run
from fedminimax.runs.storage.saved import SavedGan, names_a_run, open_gan
from fedminimax.utils.meter import warn

KID_SUBSETS = 100
INCEPTION_SIDE = 299
# A run lends these, so that scoring it against its dataset repeats the run's own scores.
LENT_SETTINGS = ("image_size", "pixel_range", "whole_files", "label", "feature_network", "score_samples")
LENT_PATHS = ("data_dir", "inception_weights")
DEFAULTS: dict[str, Any] = {"task": "gan", "score_samples": SETTINGS["score_samples"].default}

Shape = tuple[int, ...]
Read = Callable[[str], Dataset]


@dataclass(frozen=True, kw_only=True)
class ComparisonSpec(Spec):
    score_samples: int
    features: FeatureSpec
    images: ImageSpec


@dataclass(frozen=True)
class ImageSource:
    name: str
    part: str  # "train", "test" or nothing
    gan: SavedGan | None

    @property
    def word(self) -> str:
        return f"{self.name}:{self.part}" if self.part else self.name

    @property
    def dataset(self) -> str:
        """The data that it is, or that it was trained on."""
        return self.gan.settings["dataset"] if self.gan else self.name

    @property
    def is_folder(self) -> bool:
        return not (self.gan or self.part or self.name in DATASETS) and Path(self.name).is_dir()


def lent_settings(sources: Sequence[ImageSource]) -> dict[str, Any]:
    """The defaults of a comparison."""
    run = next((source.gan.settings for source in sources if source.gan), {})
    lent = DEFAULTS | {name: run[name] for name in LENT_SETTINGS if name in run}
    return lent | {name: run[name] for name in LENT_PATHS if run.get(name) and Path(run[name]).exists()}


def compare(
    sources: Sequence[ImageSource], spec: ComparisonSpec, data: Callable[[str], DataSpec], communicator: Communicator
) -> ImageScores:
    """The first source against the second. `data` says how to read the dataset of a name."""
    with communicator.failing_together():
        read = functools.cache(lambda name: read_dataset(data(name)))
        name, labelled = _feature_data(sources, spec.features, read)
        shape = labelled.train.shape if labelled else None
        loaded = [_images(source, spec, read, shape, seed) for seed, source in enumerate(sources)]
        images, warnings = zip(*loaded, strict=True)
    if communicator.is_leader:
        for warning in dict.fromkeys(warnings[0] + warnings[1]):
            warn(warning)
    network = FeatureNetwork(replace(spec.features, dataset=name), labelled, communicator)
    network.announce(sum(map(len, images)), "both sets")
    scorer = Scorer(network, images[1], Path(sources[1].word).name, spec.images.cache_dir, communicator)
    return scorer.score(Images.of(images[0]), KID_SUBSETS)


def open_source(word: str, device: torch.device) -> ImageSource:
    name, _, part = word.rpartition(":")
    name, part = (name, part) if name and part in ("train", "test") else (word, "")
    if name in DATASETS:
        return ImageSource(name, part, None)
    path = Path(name)
    if names_a_run(path) and not part:
        return ImageSource(name, "", open_gan(path, device))
    if not path.exists():
        raise InputError(f"{name} does not exist. Give a run, a folder, an .npz, or: {', '.join(DATASETS.names)}.")
    if not (path.is_dir() or path.suffix.lower() == ".npz"):
        raise InputError(f"{name} is a single file, and a score needs many images. Give a folder or an .npz.")
    if path.is_dir() and any(holds_a_run(status.parent) for status in path.rglob("status.json")):
        raise InputError(f"{name} holds a run's own pictures. Give one run's folder, with nothing after it.")
    return ImageSource(name, part, None)


def _feature_data(sources: Sequence[ImageSource], spec: FeatureSpec, read: Read) -> tuple[str, Dataset | None]:
    """What the classifier is trained on, if it is used: the reference's data, or else the other source's."""
    if not spec.uses_classifier(has_labels=True):
        return "", None
    for source in reversed(sources):
        if source.is_folder and not any(entry.is_dir() for entry in Path(source.name).iterdir()):
            continue
        dataset = read(source.dataset)
        if len(dataset.classes) > 1:
            check_images(dataset.train.values, source.name)
            return source.dataset, dataset
    spec.uses_classifier(has_labels=False)  # Refuses a classifier that has nothing to learn from.
    return "", None


def _images(
    source: ImageSource, spec: ComparisonSpec, read: Read, shape: Shape | None, seed: int
) -> tuple[Tensor, list[str]]:
    """The images as bytes, and any warnings."""
    warnings: tuple[str, ...] = ()
    if source.gan:
        sampler = source.gan.sampler
        values = torch.cat(list(sampler.pieces(sampler.as_in_the_data(spec.score_samples), seed)))
    elif source.is_folder:
        wanted = (shape[0], shape[1], shape[2]) if shape else spec.images.image_size
        values, warnings = read_all_images(Path(source.name), spec.images, wanted, INCEPTION_SIDE)
    else:
        dataset = read(source.name)
        parts = [source.part] if source.part else ["train"] if source.name in DATASETS else ["train", "test"]
        values = functools.reduce(concatenated, (getattr(dataset, part).values for part in parts))
        warnings = dataset.warnings
    warnings += tuple(check_images(values, source.name))
    if shape and values.shape[1:] != shape:
        raise InputError(
            f"{source.name} has images of shape {tuple(values.shape[1:])}, and the classifier takes {shape}. "
            "Make --image-size fit both, or use --feature-network inception."
        )
    return real_images(values, spec.score_samples), list(warnings)
