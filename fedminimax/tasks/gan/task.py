"""The task of generating data. It leaves all that depends on the kind of data to a `Medium`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedminimax.config import Config
from fedminimax.config.settings import GAN_LOSSES
from fedminimax.data import Dataset, Samples, read_dataset
from fedminimax.data.needs import RowNeeds
from fedminimax.data.specs import DataSpec
from fedminimax.distributed.communicator import Communicator
from fedminimax.errors import InputError
from fedminimax.metrics.binary import Decision
from fedminimax.metrics.image_scores import FeatureSpec
from fedminimax.metrics.real_images import check_range
from fedminimax.statistics.statistic import Values
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.disclosure import Disclosure
from fedminimax.tasks.gan.images import ImageMedium
from fedminimax.tasks.gan.medium import Figures, Medium
from fedminimax.tasks.scoring import is_continuous
from fedminimax.tasks.task import LEARNING_SETTINGS, Evaluation, Inspection, Losses, LossScale, Point, Task


class Gan(Task):
    settings = (
        *(name for name in LEARNING_SETTINGS if name != "metrics"),
        *("dual_lr", "loss", "width", "latent_size", "conditional"),
        *("r1", "r2", "spectral_norm", "diff_augment"),
        *("feature_network", "inception_weights", "score_samples"),
    )
    label_kind = "class"
    loss_names = GAN_LOSSES
    higher_is_better, is_adversarial = False, True
    directions: Mapping[str, str] = {
        "fid": "min",
        "kid": "min",
        "inception_score": "max",
        "precision": "max",
        "recall": "max",
        "classes_covered": "max",
    }
    loss_scale = LossScale(constant=8)  # The discriminator's overshoot is only to guard against a runaway.

    @classmethod
    def row_needs(cls, config: Config) -> RowNeeds:
        # A generator is scored against all the images at once.
        return replace(super().row_needs(config), requires_labels=False, in_memory=True)

    @classmethod
    def disclosure(cls, config: Config) -> Disclosure:
        scores = "the generator's scores against the training and validation images here"
        return replace(super().disclosure(config), evaluation=scores)

    @classmethod
    def for_study(cls, config: Config, has_begun: bool) -> Config:
        """The sites' scores are averaged, so all of them must use one feature network."""
        spec = FeatureSpec.of(config)
        spec.check_published()
        if has_begun:
            return config
        if spec.feature_network == "classifier":
            raise InputError(
                "each site would train a classifier of its own, and their scores would not compare. Leave "
                "--feature-network out, or give inception or dinov2."
            )
        return config.replace(feature_network=spec.network_for_all())

    @staticmethod
    def read(spec: DataSpec) -> Dataset:
        dataset = read_dataset(spec)
        # `check_rows` comes after a site's folder is bound to its rows, and the folder would refuse the mended file.
        if len(dataset.train.shape) == 3:
            check_range(dataset.train.values, Path(spec.dataset).name)
        return dataset

    def __init__(self, config: Config, dataset: Dataset) -> None:
        if not is_continuous(dataset.train):
            raise InputError("--task gan needs one input of floats or pixels. Give x as such.")
        super().__init__(config, dataset)
        self.learns_labels = self.config.conditional
        self.medium: Medium = ImageMedium(self)
        self.model = self.medium.model
        self.primal = {"generator": self.model.get_submodule("generator")}
        self.dual = {"discriminator": self.model.get_submodule("discriminator")}

    def check_rows(self) -> None:
        self.medium.check_rows()

    def losses(self, point: Point, batch: Batch) -> Losses:
        return self.medium.losses(point, batch)

    def prepare(self, communicator: Communicator) -> None:
        super().prepare(communicator)
        self.medium.prepare()

    def evaluate(self, samples: Samples) -> Evaluation:
        return self.medium.evaluate(samples)

    def evaluation_of(self, metrics: dict[str, float], values: Values) -> Evaluation:
        return self.medium.completed(super().evaluation_of(metrics, values), values)

    def facts_of(self, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        return self.medium.facts()

    def inspect(self) -> Inspection:
        return self.medium.inspect()

    def relapse(self, history: Sequence[Figures]) -> str:
        return self.medium.relapse(history)

    def shortfall(self, first: Figures, final: Figures, report: Mapping[str, Any]) -> str:
        return super().shortfall(first, final, report) or self.medium.shortfall(final)
