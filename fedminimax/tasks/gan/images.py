"""A GAN on images, which is scored by the features of a network."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedminimax.data import Samples
from fedminimax.errors import InputError
from fedminimax.metrics.image_scores import FeatureNetwork, FeatureSpec, Images, Scorer, inception_cost
from fedminimax.metrics.memorisation import FEWEST_HELD_OUT, copying, memorisation
from fedminimax.metrics.real_images import check_range, check_shape, real_images
from fedminimax.models.building import ModelSpec, batch_norms, build_gan, may_give_probabilities
from fedminimax.models.outputs import stays_in_unit_interval
from fedminimax.models.sampler import Sampler
from fedminimax.statistics.statistic import Values
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.diff_augment import DRAWS, diff_augment
from fedminimax.tasks.gan.adversarial import AdversarialGame
from fedminimax.tasks.gan.medium import EVALUATION_SEED, Figures, Medium
from fedminimax.tasks.gan.spread import keeps_spread, spread_penalty
from fedminimax.tasks.scoring import constant_outputs
from fedminimax.tasks.task import Evaluation, Inspection, Losses, Point, Task

LOGISTIC = ("non_saturating", "relativistic")
GRID_IMAGES = 100
KID_SUBSETS = 10  # A tenth of the usual, which would take longer than all the rest of an evaluation.
MOST_SEARCHED = 2000  # Of the generated and of the held-out images, for their nearest training images.
# Below this recall, a generator's images are all alike, or all unlike the real ones.
LEAST_RECALL = 0.01
# At this loss of the generator's, the discriminator gives its images a chance of about e⁻¹⁰.
HOPELESS_LOSS = 10


class ImageMedium(Medium):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        config, dataset = task.config, task.dataset
        check_shape(dataset.train.shape, len(dataset.train), Path(config.dataset).name)
        if validation := dataset.validation:
            check_shape(validation.shape, len(validation), f"--validation-share {config.validation_share:g}")
        class_sizes = dataset.class_sizes() if config.conditional else ()
        self.classes = len(class_sizes)
        self.game = AdversarialGame.of(config, classes=self.classes)
        features, has_labels = FeatureSpec.of(config), len(dataset.classes) > 1
        self.uses_classifier = features.uses_classifier(has_labels)
        # On a processor, Inception at each evaluation would take many times as long as the training.
        self._defers_inception = config.recipe == "tuned" and features.falls_to_inception(has_labels)
        self._features = replace(features, feature_network="random") if self._defers_inception else features
        self.model = build_gan(ModelSpec.of(config), dataset.train.shape, self.classes)
        generator = self.model.get_submodule("generator")
        latent, is_own = (config.latent_size + self.classes,), may_give_probabilities(ModelSpec.of(config))
        self._lacks_dark = is_own and stays_in_unit_interval(generator, latent)
        self.sampler = Sampler(generator, config.latent_size, class_sizes)
        if self.classes and config.batch_norm == "train" and batch_norms(self.model):
            self.task.warnings.append("BatchNorm erases the condition on a client that holds one class. Use GroupNorm.")
        conditioning = f", conditional on {self.classes} classes" if self.classes else ""
        self.task.summary = f"{config.loss.replace('_', '-')} loss{conditioning}"

    def check_rows(self) -> None:
        values = self.task.dataset.train.values
        self.task.warnings += check_range(values, Path(self.task.config.dataset).name)
        if len(self.task.dataset.test) < FEWEST_HELD_OUT:
            self.task.warnings.append(
                f"with fewer than {FEWEST_HELD_OUT} held-out images, the generator cannot be checked for copies of the "
                "training images. Treat it as private as they are."
            )
        if self._lacks_dark and (not values.is_floating_point() or values.min() < 0):
            raise InputError("the generator gives values from 0 to 1, and black is −1. End it with Tanh, not Sigmoid.")

    def losses(self, point: Point, batch: Batch) -> Losses:
        view = None
        if self.task.config.diff_augment:
            view = partial(diff_augment, draws=batch.uniform("diff_augment", DRAWS))
        fakes = self.game.generated(point, batch)
        losses = self.game.losses(point, batch, batch.inputs, fakes, view)
        if keeps_spread(self.task.config):
            return losses._replace(primal=losses.primal + spread_penalty(fakes, batch))
        return losses

    def prepare(self) -> None:
        dataset, communicator = self.task.dataset, self.task.communicator
        labelled = dataset if self.uses_classifier else None
        self._network = FeatureNetwork(self._features, labelled, communicator)
        if not self.task.config.quiet:
            self._network.announce(self.task.config.score_samples * (2 if dataset.validation else 1), "each evaluation")
        if self._defers_inception:
            cost = inception_cost(self._images_at_the_end(), communicator)
            self.task.summary += f"; Inception-v3 scores the finished model, which takes {cost}"
        # The usual FID is against the training images, so those take the test set's place.
        self.scorer = self._scorer(self._network, dataset.train, "training")
        validation = dataset.validation
        self.validation_scorer = self._scorer(self._network, validation, "validation") if validation else None

    def _scorer(self, network: FeatureNetwork, samples: Samples, part: str) -> Scorer:
        real = real_images(samples.values, self.task.config.score_samples)
        return Scorer(network, real, f"the {part} images", self.task.config.cache_dir, self.task.communicator)

    def _generated(self) -> Images:
        sampler, count = self.sampler, self.task.config.score_samples
        return Images(count, sampler.images(sampler.as_in_the_data(count), EVALUATION_SEED))

    def evaluate(self, samples: Samples) -> Evaluation:
        generated = self._generated()
        if self.validation_scorer and samples is self.task.dataset.validation:
            return Evaluation({"fid": self.validation_scorer.fid(generated)})
        scores = self.scorer.score(generated, KID_SUBSETS)
        grid, columns = self.sample_grid()
        return Evaluation(
            scores.metrics,
            collapse=constant_outputs(grid.float()) or _saturation(grid),
            samples=(grid, columns),
            class_shares=scores.class_shares,
            method=scores.method,
            network=self._network.short_name,
        )

    def completed(self, evaluation: Evaluation, values: Values) -> Evaluation:
        """Only a study's coordinator gets here, whose metrics are the means of its sites' own."""
        evaluation = replace(evaluation, samples=self.sample_grid())
        if not evaluation.metrics:
            return evaluation
        if self.uses_classifier:  # The study began when sites could still do so.
            network = "a classifier of its own"
            whose = f"each by {network}, so that the terms do not compare"
        else:
            name = self._features.feature_network
            network = f"the {'inception' if name == 'auto' else name} network"
            whose = f"all by {network}"
        method = (
            f"the mean of the sites' scores, weighed by their held-out rows, {whose}. Each scores "
            f"{self.task.config.score_samples:,} images against its own training images, so this is not a score "
            "against the pooled images"
        )
        return replace(evaluation, method=method, network=network)

    def facts(self) -> dict[str, Any]:
        """At a site, these are the classes' sizes in the whole study, by which the generator draws them."""
        return {"class_sizes": self.sampler.class_sizes}

    def inspect(self) -> Inspection:
        data, sampler, count = self.task.dataset, self.sampler, min(self.task.config.score_samples, MOST_SEARCHED)
        test_images: dict[str, Any] = {"rows": len(data.test)}
        at_the_end = self._scores_by_inception if self._defers_inception else None
        if len(data.test) < FEWEST_HELD_OUT:
            return Inspection({"test_images": test_images}, costly_report=at_the_end)
        generated = torch.cat(list(sampler.pieces(sampler.as_in_the_data(count), EVALUATION_SEED)))
        scorer = self._scorer(self._network_for_comparison(), data.test, "test")
        test_images |= {"test_fid": scorer.fid(Images.of(generated)), "scored_with": scorer.method(count)}
        held_out = real_images(data.test.values, MOST_SEARCHED).cpu()
        share, nearest_pairs = memorisation(generated, held_out, data.train.values, self.task.communicator)
        return Inspection(
            {"test_images": test_images, "memorised": share}, copying(share), nearest_pairs, costly_report=at_the_end
        )

    def _scores_by_inception(self) -> dict[str, Any]:
        config = self.task.config
        try:
            network = FeatureNetwork(FeatureSpec.of(config), None, self.task.communicator)
        except InputError as error:  # The model is no worse for that.
            missing = f"the model has no final scores. {error} Then `fedminimax score` gives them."
            return {"final_scores": {"missing": missing}}
        if not config.quiet:
            network.announce(self._images_at_the_end(), "the finished model now")
        scores = self._scorer(network, self.task.dataset.train, "training").score(self._generated(), KID_SUBSETS)
        return {"final_scores": {"metrics": scores.metrics, "scored_with": scores.method}}

    def _images_at_the_end(self) -> int:
        count = self.task.config.score_samples
        return count + min(count, len(self.task.dataset.train))

    def _network_for_comparison(self) -> FeatureNetwork:
        """A baseline has other training images, and so would have another classifier."""
        if not self.uses_classifier:
            return self._network
        spec = FeatureSpec.of(self.task.config)
        return FeatureNetwork(replace(spec, feature_network=spec.network_for_all()), None, self.task.communicator)

    def relapse(self, history: Sequence[Figures]) -> str:
        names = ("fid", "train_loss", "classes_covered", "recall")
        fids, losses, covered, recalls = ([row.get(name, 0) for row in history] for name in names)
        # The other losses have no fixed zero.
        if self.task.config.loss in LOGISTIC and losses[-1] > HOPELESS_LOSS and fids[-1] > 1.5 * min(fids):
            return f"the discriminator has won, and the FID has risen from {min(fids):.3g} to {fids[-1]:.3g}"
        # Noise falls into many classes too, so only models with a better FID count.
        covered = [classes for classes, fid in zip(covered, fids, strict=True) if fid <= fids[-1]]
        if max(covered) >= 0.8 * len(self.task.dataset.classes) and covered[-1] < max(covered) / 2:
            return f"its images cover {covered[-1]:g} classes, where they covered {max(covered):g}"
        if max(recalls) > 20 * LEAST_RECALL and recalls[-1] < LEAST_RECALL:
            return f"its recall has fallen from {max(recalls):.2f} to nearly 0"
        return ""

    def shortfall(self, final: Figures) -> str:
        if 2 * final.get("classes_covered", math.inf) < (classes := np.count_nonzero(self.task.dataset.class_sizes())):
            remedy = "" if self.task.config.r1 else ". If more rounds do not help, give --r1 1 in a new run"
            return f"its images cover {final['classes_covered']:g} of the {classes} classes{remedy}"
        return "almost no real image is like any of its own, by their recall" if final["recall"] < LEAST_RECALL else ""

    def sample_grid(self) -> tuple[Tensor, int]:
        pieces = self.sampler.pieces(self.sampler.in_turn(GRID_IMAGES), EVALUATION_SEED)
        return torch.cat(list(pieces)), self.sampler.grid_columns(GRID_IMAGES)


def _saturation(images: Tensor) -> str:
    extreme = ((images == 0) | (images == 255)).float().mean()
    return "every generated pixel is stuck at black or white" if extreme > 0.999 else ""
