"""Generative adversarial networks: x is the generator and y the discriminator. One forward pass serves both.

    non-saturating   D: BCE(D(real), 1) + BCE(D(fake), 0)             G: BCE(D(fake), 1)
    relativistic     D: softplus(D(fake) − D(real))                   G: softplus(D(real) − D(fake))
    hinge            D: relu(1 − D(real)) + relu(1 + D(fake))         G: −D(fake)
    WGAN-GP          D: D(fake) − D(real) + 10·(‖∇D(mix)‖ − 1)²       G: −D(fake)

R1 and R2 add γ/2·‖∇D‖² at the real and at the fake images to D's loss (Mescheder, Geiger, Nowozin, ICML 2018).

A conditional discriminator has an output for each class and is read at the sample's own. Fakes take the labels of the
real batch: were they of classes that the client lacks, its discriminator would learn that those classes are fake.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import relu, softplus

from fedminimax.config import Config
from fedminimax.config.settings import GAN_LOSSES
from fedminimax.data import Dataset, Samples, read_dataset
from fedminimax.data.needs import RowNeeds
from fedminimax.data.specs import DataSpec
from fedminimax.distributed.communicator import Communicator
from fedminimax.errors import InputError
from fedminimax.metrics.binary import Decision
from fedminimax.metrics.image_scores import FeatureNetwork, FeatureSpec, Images, Scorer
from fedminimax.metrics.memorisation import FEWEST_HELD_OUT, copying, memorisation
from fedminimax.metrics.real_images import check_range, check_shape, real_images
from fedminimax.models.building import ModelSpec, batch_norms, build_gan, may_give_probabilities
from fedminimax.models.outputs import stays_in_unit_interval
from fedminimax.models.sampler import Sampler, generator_input
from fedminimax.statistics.statistic import Values
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.diff_augment import DRAWS, diff_augment
from fedminimax.tasks.disclosure import Disclosure
from fedminimax.tasks.scoring import as_rows, constant_outputs, is_continuous
from fedminimax.tasks.task import LEARNING_SETTINGS, Evaluation, Inspection, Losses, LossScale, Point, Task

LOGISTIC = ("non_saturating", "relativistic")
PENALTY_WEIGHT = 10
GRID_IMAGES = 100
KID_SUBSETS = 10  # A tenth of the usual, which would take longer than all the rest of an evaluation.
MOST_SEARCHED = 2000  # Of the generated and of the held-out images, for their nearest training images.
# Below this recall, a generator's images are all alike, or all unlike the real ones.
LEAST_RECALL = 0.01
# At this loss of the generator's, the discriminator gives its images a chance of about e⁻¹⁰.
HOPELESS_LOSS = 10
EVALUATION_SEED = 0  # Every run is scored and drawn on the same noise.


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
        config = self.config
        check_shape(dataset.train.shape, len(dataset.train), Path(config.dataset).name)
        if validation := dataset.validation:
            check_shape(validation.shape, len(validation), f"--validation-share {config.validation_share:g}")
        class_sizes = dataset.class_sizes() if config.conditional else ()
        self.classes, self.learns_labels = len(class_sizes), config.conditional
        self.uses_classifier = FeatureSpec.of(config).uses_classifier(has_labels=len(dataset.classes) > 1)
        self.model = build_gan(ModelSpec.of(config), dataset.train.shape, self.classes)
        generator, discriminator = (self.model.get_submodule(name) for name in ("generator", "discriminator"))
        latent, is_own = (config.latent_size + self.classes,), may_give_probabilities(ModelSpec.of(config))
        self._lacks_dark = is_own and stays_in_unit_interval(generator, latent)
        self.primal, self.dual = {"generator": generator}, {"discriminator": discriminator}
        self.sampler = Sampler(generator, config.latent_size, class_sizes)
        if self.classes and config.batch_norm == "train" and batch_norms(self.model):
            self.warnings.append("BatchNorm erases the condition on a client that holds one class. Use GroupNorm.")
        conditioning = f", conditional on {self.classes} classes" if self.classes else ""
        self.summary = f"{config.loss.replace('_', '-')} loss{conditioning}"

    def check_rows(self) -> None:
        values = self.dataset.train.values
        self.warnings += check_range(values, Path(self.config.dataset).name)
        if len(self.dataset.test) < FEWEST_HELD_OUT:
            self.warnings.append(
                f"with fewer than {FEWEST_HELD_OUT} held-out images, the generator cannot be checked for copies of the "
                "training images. Treat it as private as they are."
            )
        if self._lacks_dark and (not values.is_floating_point() or values.min() < 0):
            raise InputError("the generator gives values from 0 to 1, and black is −1. End it with Tanh, not Sigmoid.")

    def losses(self, point: Point, batch: Batch) -> Losses:
        config = self.config
        draws = batch.uniform("diff_augment", DRAWS) if config.diff_augment else None

        def judge(images: Tensor) -> Tensor:
            seen = images if draws is None else diff_augment(images, draws)
            logits = as_rows(point.run("discriminator", seen), batch.labels)
            return (logits.gather(-1, batch.labels.unsqueeze(-1)) if self.classes else logits).squeeze(-1)

        noise = 2 * batch.uniform("latent", config.latent_size) - 1
        fakes = point.run("generator", generator_input(noise, batch.labels, self.classes))
        reals = batch.inputs.detach().requires_grad_(bool(config.r1))
        real, fake = judge(reals), judge(fakes)
        generator, discriminator = _adversarial(config.loss, real, fake)
        if config.loss == "wgan_gp":
            mix = torch.lerp(batch.inputs, fakes.detach(), batch.uniform("mix", 1, 1, 1)).requires_grad_()
            discriminator = discriminator + PENALTY_WEIGHT * (_gradients(judge(mix), mix).norm(dim=-1) - 1).square()
        for gamma, logits, images in ((config.r1, real, reals), (config.r2, fake, fakes)):
            if gamma:
                discriminator = discriminator + gamma / 2 * _gradients(logits, images).square().sum(-1)
        return Losses(generator, discriminator)

    def prepare(self, communicator: Communicator) -> None:
        super().prepare(communicator)
        dataset = self.dataset
        labelled = dataset if self.uses_classifier else None
        self._network = FeatureNetwork(FeatureSpec.of(self.config), labelled, communicator)
        # The usual FID is against the training images, so those take the test set's place.
        self.scorer = self._scorer(self._network, dataset.train, "training")
        validation = dataset.validation
        self.validation_scorer = self._scorer(self._network, validation, "validation") if validation else None

    def _scorer(self, network: FeatureNetwork, samples: Samples, part: str) -> Scorer:
        real = real_images(samples.values, self.config.score_samples)
        return Scorer(network, real, f"the {part} images", self.config.cache_dir, self.communicator)

    def evaluate(self, samples: Samples) -> Evaluation:
        sampler, count = self.sampler, self.config.score_samples
        generated = Images(count, sampler.images(sampler.as_in_the_data(count), EVALUATION_SEED))
        if self.validation_scorer and samples is self.dataset.validation:
            return Evaluation({"fid": self.validation_scorer.fid(generated)})
        scores = self.scorer.score(generated, KID_SUBSETS)
        grid, columns = self.sample_grid()
        return Evaluation(
            scores.metrics,
            collapse=constant_outputs(grid.float()) or _saturation(grid),
            samples=(grid, columns),
            class_shares=scores.class_shares,
            method=scores.method,
        )

    def evaluation_of(self, metrics: dict[str, float], values: Values) -> Evaluation:
        """Only a study's coordinator gets here, whose metrics are the means of its sites' own."""
        method = self._method_at_sites() if metrics else ""
        return replace(super().evaluation_of(metrics, values), samples=self.sample_grid(), method=method)

    def _method_at_sites(self) -> str:
        name = self.config.feature_network
        if self.uses_classifier:  # The study began when sites could still do so.
            network = "each by a classifier of its own, so that the terms do not compare"
        else:
            network = f"all by the {'inception' if name == 'auto' else name} network"
        return (
            f"the mean of the sites' scores, weighed by their held-out rows, {network}. Each scores "
            f"{self.config.score_samples:,} images against its own training images, so this is not a score against "
            "the pooled images"
        )

    def facts_of(self, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        """At a site, these are the classes' sizes in the whole study, by which the generator draws them."""
        return {"class_sizes": self.sampler.class_sizes}

    def inspect(self) -> Inspection:
        data, sampler, count = self.dataset, self.sampler, min(self.config.score_samples, MOST_SEARCHED)
        test_images: dict[str, Any] = {"rows": len(data.test)}
        if len(data.test) < FEWEST_HELD_OUT:
            return Inspection({"test_images": test_images})
        generated = torch.cat(list(sampler.pieces(sampler.as_in_the_data(count), EVALUATION_SEED)))
        scorer = self._scorer(self._network_for_comparison(), data.test, "test")
        test_images |= {"test_fid": scorer.fid(Images.of(generated)), "scored_with": scorer.method(count)}
        held_out = real_images(data.test.values, MOST_SEARCHED).cpu()
        share, nearest_pairs = memorisation(generated, held_out, data.train.values, self.communicator)
        return Inspection({"test_images": test_images, "memorised": share}, copying(share), nearest_pairs)

    def _network_for_comparison(self) -> FeatureNetwork:
        """A baseline has other training images, and so would have another classifier."""
        if not self.uses_classifier:
            return self._network
        spec = FeatureSpec.of(self.config)
        return FeatureNetwork(replace(spec, feature_network=spec.network_for_all()), None, self.communicator)

    def relapse(self, history: Sequence[Mapping[str, float]]) -> str:
        names = ("fid", "train_loss", "classes_covered", "recall")
        fids, losses, covered, recalls = ([row.get(name, 0) for row in history] for name in names)
        # The other losses have no fixed zero.
        if self.config.loss in LOGISTIC and losses[-1] > HOPELESS_LOSS and fids[-1] > 1.5 * min(fids):
            return f"the discriminator has won, and the FID has risen from {min(fids):.3g} to {fids[-1]:.3g}"
        # Noise falls into many classes too, so only models with a better FID count.
        covered = [classes for classes, fid in zip(covered, fids, strict=True) if fid <= fids[-1]]
        if max(covered) >= 0.8 * len(self.dataset.classes) and covered[-1] < max(covered) / 2:
            return f"its images cover {covered[-1]:g} classes, where they covered {max(covered):g}"
        if max(recalls) > 20 * LEAST_RECALL and recalls[-1] < LEAST_RECALL:
            return f"its recall has fallen from {max(recalls):.2f} to nearly 0"
        return ""

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        if how := super().shortfall(first, final, report):
            return how
        if 2 * final.get("classes_covered", math.inf) < (classes := np.count_nonzero(self.dataset.class_sizes())):
            remedy = "" if self.config.r1 else ". If more rounds do not help, give --r1 1 in a new run"
            return f"its images cover {final['classes_covered']:g} of the {classes} classes{remedy}"
        return "almost no real image is like any of its own, by their recall" if final["recall"] < LEAST_RECALL else ""

    def sample_grid(self) -> tuple[Tensor, int]:
        pieces = self.sampler.pieces(self.sampler.in_turn(GRID_IMAGES), EVALUATION_SEED)
        return torch.cat(list(pieces)), self.sampler.grid_columns(GRID_IMAGES)


def _saturation(images: Tensor) -> str:
    extreme = ((images == 0) | (images == 255)).float().mean()
    return "every generated pixel is stuck at black or white" if extreme > 0.999 else ""


def _adversarial(loss: str, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
    """The generator's loss and the discriminator's, from the logits."""
    if loss == "non_saturating":
        return softplus(-fake), softplus(-real) + softplus(fake)
    if loss == "relativistic":
        return softplus(real - fake), softplus(fake - real)
    if loss == "hinge":
        return -fake, relu(1 - real) + relu(1 + fake)
    return -fake, fake - real


def _gradients(logits: Tensor, images: Tensor) -> Tensor:
    """Return the gradient of each logit in its own image: [clients, samples, pixels]."""
    return torch.autograd.grad(logits.sum(), images, create_graph=True)[0].flatten(2)
