"""Generative adversarial networks: x is the generator and y the discriminator. One forward pass serves both.

    non-saturating   D: BCE(D(real), 1) + BCE(D(fake), 0)             G: BCE(D(fake), 1)
    relativistic     D: softplus(D(fake) − D(real))                   G: softplus(D(real) − D(fake))
    hinge            D: relu(1 − D(real)) + relu(1 + D(fake))         G: −D(fake)
    WGAN-GP          D: D(fake) − D(real) + 10·(‖∇D(mix)‖ − 1)²       G: −D(fake)

R1 and R2 add γ/2·‖∇D‖² at the real and at the fake samples to D's loss (Mescheder, Geiger, Nowozin, ICML 2018).

A conditional discriminator has an output for each class and is read at the sample's own. Fakes take the labels of the
real batch: were they of classes that the client lacks, its discriminator would learn that those classes are fake.

A table's chain has no discriminator. It descends the mean over the columns of −log p(cell | the cells before it).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedminimax.config import Config
from fedminimax.config.catalog import GANS, GENERATED_BY
from fedminimax.config.data_kinds import kind_of
from fedminimax.config.settings import GAN_LOSSES
from fedminimax.data import Dataset, Samples, read_dataset
from fedminimax.data.needs import RowNeeds
from fedminimax.data.specs import DataSpec
from fedminimax.distributed.communicator import Communicator
from fedminimax.errors import InputError
from fedminimax.metrics.binary import Decision
from fedminimax.metrics.image_scores import FeatureSpec
from fedminimax.metrics.real_images import check_range
from fedminimax.models.chain import TableChain
from fedminimax.statistics.statistic import HeldOut, LocalValues, Statistics, Values
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.disclosure import Disclosure
from fedminimax.tasks.gan import counted
from fedminimax.tasks.gan.arrays import ArrayMedium
from fedminimax.tasks.gan.images import ImageMedium
from fedminimax.tasks.gan.medium import Figures, Medium
from fedminimax.tasks.scoring import is_continuous
from fedminimax.tasks.task import LEARNING_SETTINGS, Clipping, Evaluation, Inspection, Losses, LossScale, Point, Task

# A chain starts from zeros, so it has far to go. The more rows there are, the less of a round's move is noise.
ROWS_FOR_A_PACE, FASTEST_PACE = 300, 10
OF_IMAGES = ("diff_augment", "feature_network", "inception_weights")
OF_A_DISCRIMINATOR = ("dual_lr", "loss", "width", "latent_size", "conditional", "r1", "r2", "spectral_norm")


class Gan(Task):
    settings = (
        *(name for name in LEARNING_SETTINGS if name != "metrics"),
        *OF_A_DISCRIMINATOR,
        *OF_IMAGES,
        "score_samples",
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
        **counted.DIRECTIONS,
    }
    loss_scale = LossScale(constant=8)  # The discriminator's overshoot is only to guard against a runaway.

    @classmethod
    def row_needs(cls, config: Config) -> RowNeeds:
        # A generator is scored against all the images at once.
        needs = replace(super().row_needs(config), requires_labels=False, in_memory=True)
        return replace(needs, generates=not config.image_column)

    @classmethod
    def disclosure(cls, config: Config) -> Disclosure:
        """Only the rows will show whether arrays are images."""
        of_images, counts = "the generator's scores against the training and validation images here", counted.KINDS
        told = Disclosure(held_out=counts, model="a generator, from which any holder can draw data like the sites' own")
        if _makes_a_table(config):
            return replace(told, model=f"{told.model}, but for identifiers and free text")
        if kind_of(config.dataset) not in ("npz", "code"):
            return replace(super().disclosure(config), evaluation=of_images, model=told.model)
        of_arrays = "; ".join(kind.describe(config.fewest_rows) for kind in counts)
        return replace(told, evaluation=f"{of_images}; or, of points and signals, {of_arrays}")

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
        _check_model(self.config, dataset)
        self.medium = _medium_for(dataset)(self)
        self.model = self.medium.model
        generator, unused = self.model.get_submodule("generator"), _unused_by(self.medium)
        if dataset.train.is_remote:  # A study names its network before it knows that it needs none.
            unused -= {"feature_network"}
        self.settings = tuple(name for name in self.settings if name not in unused)
        if isinstance(self.model, TableChain):
            self.primal = {"generator": generator, **dict(self.model.named_parameters(recurse=False))}
            self.dual = {}
            self.is_adversarial, self.loss_scale = False, LossScale()
        else:
            self.primal = {"generator": generator}
            self.dual = {"discriminator": self.model.get_submodule("discriminator")}

    def defaults(self, config: Config, dataset: Dataset) -> dict[str, Any]:
        own = _medium_for(dataset).defaults(config, dataset).items()
        return super().defaults(config, dataset) | {name: value for name, value in own if name not in config.given}

    def check_rows(self) -> None:
        self.medium.check_rows()

    def losses(self, point: Point, batch: Batch) -> Losses:
        return self.medium.losses(point, batch)

    def under_clipping(self) -> Clipping:
        if self.is_adversarial:
            return Clipping()
        return Clipping(pace=min(math.sqrt(len(self.dataset.train) / ROWS_FOR_A_PACE), FASTEST_PACE))

    def prepare(self, communicator: Communicator) -> None:
        super().prepare(communicator)
        self.medium.prepare()

    def held_out_statistics(self) -> Statistics:
        return self.medium.statistics()

    def values_on(self, samples: Samples, statistics: Statistics) -> LocalValues:
        return LocalValues(statistics, lambda: self.medium.scored(samples))

    def metrics_from(self, values: Values) -> dict[str, float]:
        return self.medium.metrics_from(values)

    def report_of(self, held_out: HeldOut, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        return self.medium.report(held_out)

    def merit(self, evaluation: Evaluation) -> float:
        return super().merit(evaluation) if self.medium.may_be_chosen(evaluation.metrics) else math.nan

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
        if not self.medium.may_be_chosen(final):  # That it copies matters more than whether it has learnt.
            return self.medium.shortfall(final)
        return super().shortfall(first, final, report) or self.medium.shortfall(final)


def _makes_a_table(config: Config) -> bool:
    return kind_of(config.dataset) == "table" and not config.image_column


def _made_of(dataset: Dataset) -> str:
    if (dataset.encoding or {}).get("kind") == "table":
        return "tables"
    return {1: "points", 2: "signals"}.get(len(dataset.train.shape), "images")


def _medium_for(dataset: Dataset) -> type[Medium]:
    if _made_of(dataset) == "tables":
        from fedminimax.tasks.gan.tables import TableMedium  # It imports polars.

        return TableMedium
    if (dataset.encoding or {}).get("kind") == "libsvm":
        raise InputError("a generator cannot write a LIBSVM file's rows. Save them as a CSV file, or as x in an .npz.")
    return ImageMedium if _made_of(dataset) == "images" else ArrayMedium


def _check_model(config: Config, dataset: Dataset) -> None:
    """A dense GAN for images ends in Tanh, and would fail on other data without a word."""
    wanted = _made_of(dataset)
    fitting = [name for name in GANS.names if wanted in GENERATED_BY.get(name, ["images"])]
    if config.model in GANS and config.model not in fitting:
        raise InputError(
            f"--model {config.model} cannot generate {wanted}. Leave it out, or give {' or '.join(fitting)}."
        )


def _unused_by(medium: Medium) -> set[str]:
    if isinstance(medium, ImageMedium):
        return set()
    return {*OF_IMAGES, *OF_A_DISCRIMINATOR} if isinstance(medium.model, TableChain) else {*OF_IMAGES}
