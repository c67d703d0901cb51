"""Scoring one source of images against another. A source is a run, a folder or a dataset."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedminimax.communication import Communicator
from fedminimax.config import Config
from fedminimax.config.catalog import DATASETS
from fedminimax.data import Dataset, read_dataset
from fedminimax.data.image_folder import read_all_images
from fedminimax.errors import InputError
from fedminimax.metrics.image_scores import FeatureNetwork, Images, Scorer, Scores, uses_classifier
from fedminimax.metrics.real_images import check_images, real_images
from fedminimax.runs.folder import holds_a_run
from fedminimax.runs.saved import SavedGan, open_gan

KID_SUBSETS = 100
# A run lends these, so that scoring it against its dataset repeats the run's own scores.
LENT_SETTINGS = ("data_dir", "image_size", "label", "feature_network", "inception_weights", "score_samples")


@dataclass(frozen=True)
class Source:
    name: str
    part: str  # "train", "test" or nothing
    gan: SavedGan | None

    @property
    def is_folder(self) -> bool:
        return not (self.gan or self.part or self.name in DATASETS) and Path(self.name).is_dir()

    def dataset(self, settings: Mapping[str, Any]) -> Dataset:
        """The data that it is, or that it was trained on."""
        return read_dataset(Config(**settings, dataset=self.gan.settings["dataset"] if self.gan else self.name))


def compare(scored: str, reference: str, given: Mapping[str, Any], communicator: Communicator) -> Scores:
    with communicator.failing_together():
        sources = [_source(word, communicator.device) for word in (scored, reference)]
        run = next((source.gan.settings for source in sources if source.gan), {})
        settings = {name: run[name] for name in LENT_SETTINGS if name in run} | dict(given)
        config = Config(**settings)
        labelled = _labelled(sources, settings) if uses_classifier(config, has_labels=True) else None
        uses_classifier(config, has_labels=labelled is not None)  # Refuses a classifier that has nothing to learn.
        shape = labelled.train.shape if labelled else None
        first, second = (_images(source, config, settings, shape, seed) for seed, source in enumerate(sources))
    network = FeatureNetwork(config, labelled, communicator)
    return Scorer(network, second, config.cache_dir, communicator).score(Images.of(first), KID_SUBSETS)


def _source(word: str, device: torch.device) -> Source:
    name, _, part = word.rpartition(":")
    if part in ("train", "test") and name:
        return Source(name, part, None)
    return Source(word, "", open_gan(Path(word), device) if holds_a_run(Path(word)) else None)


def _labelled(sources: list[Source], settings: Mapping[str, Any]) -> Dataset | None:
    """The data that trains the classifier: the reference's if it has classes, else the other's."""
    for source in reversed(sources):
        if source.is_folder and not any(entry.is_dir() for entry in Path(source.name).iterdir()):
            continue
        if len((dataset := source.dataset(settings)).classes) > 1:
            check_images(dataset.train.values, source.name)
            return dataset
    return None


def _images(source: Source, config: Config, settings: Mapping[str, Any], shape: Any, seed: int) -> Tensor:
    if source.gan:
        sampler = source.gan.sampler
        values = torch.cat(list(sampler.pieces(sampler.as_in_the_data(config.score_samples), seed)))
    elif source.is_folder:
        side = config.image_size
        values = read_all_images(
            Path(source.name), Path(config.cache_dir), shape or ((3, side, side) if side else None)
        )
    else:
        dataset = source.dataset(settings)
        parts = [source.part] if source.part else ["train"] if source.name in DATASETS else ["train", "test"]
        values = torch.cat([getattr(dataset, part).values for part in parts])
    check_images(values, f"scoring {source.name}")
    if shape and values.shape[1:] != shape:
        raise InputError(
            f"{source.name} has images of shape {tuple(values.shape[1:])}, and the classifier takes {shape}. "
            "Give --image-size, or --feature-network inception."
        )
    return real_images(values, config.score_samples)
