"""A penalty for a generator whose images vary less than a client's own do.

A generator that has lost its variety hops from one image to another, and the discriminator only ever tells it where to
hop next. R1 calms that, but on clients that drift it lets each pull the generator to its own class. This penalty acts
on the generator alone. Mixing classes only adds variety, so a generator of all the data pays only by chance.
"""

from torch import Tensor
from torch.nn.functional import relu

from fedminimax.config import Config
from fedminimax.tasks.batch import Batch

WEIGHT = 3
# It keeps the slope finite where a batch's images are all the same.
TINY_VARIANCE = 1e-8


def keeps_spread(config: Config) -> bool:
    """It stands in for narrow-dcgan's R1. A batch of one image, as where examples are clipped, has no penalty."""
    is_unsteadied = config.model == "narrow-dcgan" and not (config.r1 or config.conditional)
    return is_unsteadied and config.recipe == "tuned"


def spread_penalty(fakes: Tensor, batch: Batch) -> Tensor:
    """Return each client's, as [clients, 1]."""
    return WEIGHT * relu(1 - _spread(fakes, batch) / _spread(batch.inputs, batch))


def _spread(images: Tensor, batch: Batch) -> Tensor:
    """Return the root-mean-square distance of each client's pixels from those of its mean image."""
    pixels, weights = images.flatten(2), batch.padding.weights.unsqueeze(-1) if batch.padding else 1
    deviations = pixels - (weights * pixels).mean(1, keepdim=True)
    variances = (weights * deviations.square()).mean((1, 2))
    return (variances + TINY_VARIANCE).sqrt().unsqueeze(-1)
