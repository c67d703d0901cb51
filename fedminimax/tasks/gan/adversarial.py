"""The game between a generator and a discriminator, for any kind of data. The package's docstring has its losses."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import relu, softplus

from fedminimax.config.specs import Spec
from fedminimax.models.sampler import generator_input
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.scoring import as_rows
from fedminimax.tasks.task import Losses, Point

PENALTY_WEIGHT = 10


@dataclass(frozen=True, kw_only=True)
class AdversarialGame(Spec):
    loss: str
    r1: float
    r2: float
    latent_size: int
    # It is 0 unless the game is conditional.
    classes: int

    def generated(self, point: Point, batch: Batch) -> Tensor:
        """Return the generator's outputs, one for each real sample."""
        noise = 2 * batch.uniform("latent", self.latent_size) - 1
        return point.run("generator", generator_input(noise, batch.labels, self.classes))

    def losses(
        self, point: Point, batch: Batch, reals: Tensor, fakes: Tensor, view: Callable[[Tensor], Tensor] | None = None
    ) -> Losses:
        """The discriminator sees every sample through the `view`."""

        def judge(samples: Tensor) -> Tensor:
            logits = as_rows(point.run("discriminator", view(samples) if view else samples), batch.labels)
            return (logits.gather(-1, batch.labels.unsqueeze(-1)) if self.classes else logits).squeeze(-1)

        reals = reals.detach().requires_grad_(bool(self.r1))
        real, fake = judge(reals), judge(fakes)
        generator, discriminator = _adversarial(self.loss, real, fake)
        if self.loss == "wgan_gp":
            shares = batch.uniform("mix", *[1] * (reals.dim() - 2))
            mix = torch.lerp(reals.detach(), fakes.detach(), shares).requires_grad_()
            discriminator = discriminator + PENALTY_WEIGHT * (_gradients(judge(mix), mix).norm(dim=-1) - 1).square()
        for gamma, logits, samples in ((self.r1, real, reals), (self.r2, fake, fakes)):
            if gamma:
                discriminator = discriminator + gamma / 2 * _gradients(logits, samples).square().sum(-1)
        return Losses(generator, discriminator)


def _adversarial(loss: str, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
    """The generator's loss and the discriminator's, from the logits."""
    if loss == "non_saturating":
        return softplus(-fake), softplus(-real) + softplus(fake)
    if loss == "relativistic":
        return softplus(real - fake), softplus(fake - real)
    if loss == "hinge":
        return -fake, relu(1 - real) + relu(1 + fake)
    return -fake, fake - real


def _gradients(logits: Tensor, samples: Tensor) -> Tensor:
    """Return the gradient of each logit in its own sample: [clients, samples, values]."""
    return torch.autograd.grad(logits.sum(), samples, create_graph=True)[0].flatten(2)
