"""DiffAugment (Zhao, Liu, Lin, Zhu, Han, NeurIPS 2020): random colour, translation and cutout that pass gradients on.

The discriminator sees real and generated images only through it, so the generator does not learn the changes.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

DRAWS = 7
# As shares of a side.
MOST_SHIFT, CUT = 1 / 8, 1 / 2


def diff_augment(images: Tensor, draws: Tensor) -> Tensor:
    """`images` are [clients, samples, channels, height, width], and `draws` [clients, samples, DRAWS] on [0, 1)."""
    brightness, saturation, contrast, *places = draws.flatten(0, 1).T[..., None, None, None]
    x = images.flatten(0, 1) + (brightness - 0.5)
    x = torch.lerp(x.mean(1, keepdim=True), x, 2 * saturation)
    x = torch.lerp(x.mean((1, 2, 3), keepdim=True), x, contrast + 0.5)
    x = _shifted(_shifted(x, places[0]).mT, places[1]).mT
    is_cut = _near(x.shape[2], places[2]).mT & _near(x.shape[3], places[3])
    return x.masked_fill(is_cut, 0).view(images.shape)


def _shifted(x: Tensor, draws: Tensor) -> Tensor:
    """Sideways, with zeros moving in."""
    side = x.shape[-1]
    most = round(MOST_SHIFT * side)
    columns = torch.arange(side, device=x.device) + (draws * (2 * most + 1)).long()
    return pad(x, (most, most)).gather(-1, columns.expand_as(x))


def _near(side: int, draws: Tensor) -> Tensor:
    """The places along a side that a cut around a random centre covers."""
    return (torch.arange(side, device=draws.device) + 0.5 - draws * side).abs() < CUT * side / 2
