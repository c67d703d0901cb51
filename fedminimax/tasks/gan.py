"""Generative adversarial networks: x is the generator and y the discriminator. One forward pass serves both.

    non-saturating   D: BCE(D(real), 1) + BCE(D(fake), 0)             G: BCE(D(fake), 1)
    hinge            D: relu(1 − D(real)) + relu(1 + D(fake))         G: −D(fake)
    WGAN-GP          D: D(fake) − D(real) + 10·(‖∇D(mix)‖ − 1)²       G: −D(fake)

A conditional discriminator has an output for each class and is read at the sample's own. Fakes take the labels of the
real batch: were they of classes that the client lacks, its discriminator would learn that those classes are fake.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import relu, softplus

from fedminimax.config import Config
from fedminimax.config.values import AUTO
from fedminimax.data import Dataset, Samples
from fedminimax.distributed.communicator import Communicator
from fedminimax.errors import InputError
from fedminimax.metrics.image_scores import FeatureNetwork, FeatureSpec, Images, Scorer
from fedminimax.metrics.real_images import check_range, check_shape, real_images
from fedminimax.models.building import ModelSpec, batch_norms, build_gan, may_give_probabilities
from fedminimax.models.outputs import stays_in_unit_interval
from fedminimax.models.sampler import Sampler, generator_input
from fedminimax.tasks.scoring import as_rows, constant_outputs
from fedminimax.tasks.task import LEARNING_SETTINGS, Batch, Evaluation, Losses, Point, Task

PENALTY_WEIGHT = 10
GRID_IMAGES = 100
KID_SUBSETS = 10  # A tenth of the usual, which would take longer than all the rest of an evaluation.
EVALUATION_SEED = 0  # Every run is scored and drawn on the same noise.


class Gan(Task):
    settings = (
        *(*LEARNING_SETTINGS, "dual_lr", "loss", "width", "latent_size", "conditional"),
        *("feature_network", "inception_weights", "score_samples"),
    )
    loss_names = ("non_saturating", "hinge", "wgan_gp")
    higher_is_better = False

    def __init__(self, config: Config, dataset: Dataset) -> None:
        if config.primal_lr == AUTO:
            raise InputError(
                "--primal-lr auto goes by the loss to be gained, and a GAN's does not fall. Give a number."
            )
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
        if self._lacks_dark and (not values.is_floating_point() or values.min() < 0):
            raise InputError("the generator gives values from 0 to 1, and black is −1. End it with Tanh, not Sigmoid.")

    def losses(self, point: Point, batch: Batch) -> Losses:
        def judge(images: Tensor) -> Tensor:
            logits = as_rows(point.run("discriminator", images), batch.labels)
            return (logits.gather(-1, batch.labels.unsqueeze(-1)) if self.classes else logits).squeeze(-1)

        noise = 2 * batch.uniform("latent", self.config.latent_size) - 1
        fakes = point.run("generator", generator_input(noise, batch.labels, self.classes))
        real, fake = judge(batch.inputs), judge(fakes)
        if self.config.loss == "non_saturating":
            return Losses(softplus(-fake), softplus(-real) + softplus(fake))
        if self.config.loss == "hinge":
            return Losses(-fake, relu(1 - real) + relu(1 + fake))
        return Losses(-fake, fake - real + PENALTY_WEIGHT * _gradient_penalty(judge, batch, fakes))

    def prepare(self, communicator: Communicator) -> None:
        super().prepare(communicator)
        config, dataset = self.config, self.dataset
        network = FeatureNetwork(FeatureSpec.of(config), dataset if self.uses_classifier else None, communicator)

        def scorer(samples: Samples) -> Scorer:
            real = real_images(samples.values, config.score_samples)
            return Scorer(network, real, Path(config.dataset).name, config.cache_dir, communicator)

        # The usual FID is against the training images, so those take the test set's place.
        self.scorer, self.validation_scorer = (
            scorer(dataset.train),
            scorer(dataset.validation) if dataset.validation else None,
        )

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

    def sample_grid(self) -> tuple[Tensor, int]:
        pieces = self.sampler.pieces(self.sampler.in_turn(GRID_IMAGES), EVALUATION_SEED)
        return torch.cat(list(pieces)), self.sampler.grid_columns(GRID_IMAGES)


def _saturation(images: Tensor) -> str:
    extreme = ((images == 0) | (images == 255)).float().mean()
    return "every generated pixel is stuck at black or white" if extreme > 0.999 else ""


def _gradient_penalty(judge: Callable[[Tensor], Tensor], batch: Batch, fakes: Tensor) -> Tensor:
    mix = torch.lerp(batch.inputs, fakes.detach(), batch.uniform("mix", 1, 1, 1)).requires_grad_()
    (slopes,) = torch.autograd.grad(judge(mix).sum(), mix, create_graph=True)
    return (slopes.flatten(2).norm(dim=-1) - 1).square()
