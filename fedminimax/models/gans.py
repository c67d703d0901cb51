"""The built-in GANs. Each factory returns a module with a `generator` and a `discriminator`.

The generator maps `latent_size` numbers to an image in [−1, 1], and the discriminator an image to `outputs` logits.
"""

import math
from itertools import pairwise

from torch import Tensor, nn

from fedminimax.errors import InputError

Shape = tuple[int, ...]
SMALLEST_MAP, LARGEST_MAP = 4, 12


def small_gan(input_shape: Shape, outputs: int, latent_size: int, width: int = 128) -> nn.Module:
    pixels = math.prod(input_shape)
    generator = nn.Sequential(
        *(nn.Linear(latent_size, width), nn.BatchNorm1d(width), nn.ReLU()),
        *(nn.Linear(width, pixels), nn.Tanh(), nn.Unflatten(1, input_shape)),
    )
    discriminator = nn.Sequential(nn.Flatten(), nn.Linear(pixels, width), nn.LeakyReLU(0.2), nn.Linear(width, outputs))
    return _pair(outputs, generator, discriminator)


def dcgan(
    input_shape: Shape, outputs: int, latent_size: int, width: int = 64, discriminator_norm: bool = True
) -> nn.Module:
    """Radford, Metz and Chintala (2016)."""
    core, up, down = _convolutions(input_shape, width, discriminator_norm)
    generator = nn.Sequential(nn.Linear(latent_size, core, bias=False), *up)
    return _pair(outputs, generator, nn.Sequential(*down, nn.Linear(core, outputs)))


def narrow_dcgan(input_shape: Shape, outputs: int, latent_size: int, width: int = 16, hidden: int = 128) -> nn.Module:
    """A DCGAN with a hidden dense layer on each side. Without one, so few channels learn textures but no outlines."""
    core, up, down = _convolutions(input_shape, width, discriminator_norm=False)
    generator = nn.Sequential(
        *(nn.Linear(latent_size, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU()),
        *(nn.Linear(hidden, core, bias=False), *up),
    )
    return _pair(
        outputs, generator, nn.Sequential(*down, nn.Linear(core, hidden), nn.LeakyReLU(0.2), nn.Linear(hidden, outputs))
    )


def _convolutions(shape: Shape, width: int, discriminator_norm: bool) -> tuple[int, list[nn.Module], list[nn.Module]]:
    """The size of the smallest feature map, the layers from it up to an image, and those from an image down to it."""
    channels, (sides, widths) = shape[0], _halvings(shape, width)
    up: list[nn.Module] = [nn.Unflatten(1, (widths[-1], *sides))]
    for wide, narrow in pairwise(reversed(widths)):
        up += [nn.BatchNorm2d(wide), nn.ReLU(), nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False)]
    up += [nn.BatchNorm2d(width), nn.ReLU(), nn.ConvTranspose2d(width, channels, 4, 2, 1), nn.Tanh()]

    down: list[nn.Module] = [nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2)]
    for narrow, wide in pairwise(widths):
        norm = [nn.BatchNorm2d(wide)] if discriminator_norm else []
        down += [nn.Conv2d(narrow, wide, 4, 2, 1, bias=not norm), *norm, nn.LeakyReLU(0.2)]
    return widths[-1] * math.prod(sides), up, [*down, nn.Flatten()]


def _halvings(shape: Shape, width: int) -> tuple[list[int], list[int]]:
    """The sides of the smallest feature map, and the channels after each halving."""
    sides, widths = list(shape[1:]), list[int]()
    while all(side % 2 == 0 and side >= 2 * SMALLEST_MAP for side in sides):
        sides = [side // 2 for side in sides]
        widths.append(width << min(len(widths), 4))
    if not widths or min(sides) > LARGEST_MAP:
        raise InputError(f"the GAN cannot halve images of shape {shape} far enough. Try --image-size 32.")
    return sides, widths


class Residual(nn.Module):
    def __init__(self, branch: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


def resnet_gan(input_shape: Shape, outputs: int, latent_size: int, width: int = 16) -> nn.Module:
    """Residual blocks after Miyato et al. (2018), between a DCGAN's outermost layers, which cost far less."""
    channels, (sides, widths) = input_shape[0], _halvings(input_shape, width)
    core, blocks = (widths[-1], *sides), list(pairwise(widths))
    generator = nn.Sequential(
        *(nn.Linear(latent_size, math.prod(core)), nn.Unflatten(1, core)),
        *(_doubling(wide, narrow) for narrow, wide in reversed(blocks)),
        *(nn.BatchNorm2d(width), nn.ReLU(), nn.ConvTranspose2d(width, channels, 4, 2, 1), nn.Tanh()),
    )
    discriminator = nn.Sequential(
        nn.Conv2d(channels, width, 4, 2, 1),
        *(_halving(narrow, wide) for narrow, wide in blocks),
        *(nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(math.prod(core), outputs)),
    )
    # PyTorch's own weights shrink the signal at each layer. The discriminator would then stay nearly linear, and see
    # only the mean image.
    for layer in discriminator.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, a=0.2)
    return _pair(outputs, generator, discriminator)


def _doubling(wide: int, narrow: int) -> Residual:
    branch = [nn.BatchNorm2d(wide), nn.ReLU(), nn.ConvTranspose2d(wide, narrow, 4, 2, 1)]
    branch += [nn.BatchNorm2d(narrow), nn.ReLU(), nn.Conv2d(narrow, narrow, 3, padding=1)]
    return Residual(branch, [nn.Conv2d(wide, narrow, 1), nn.Upsample(scale_factor=2)])


def _halving(narrow: int, wide: int) -> Residual:
    branch = [nn.LeakyReLU(0.2), nn.Conv2d(narrow, wide, 4, 2, 1), nn.LeakyReLU(0.2)]
    return Residual([*branch, nn.Conv2d(wide, wide, 3, padding=1)], [nn.AvgPool2d(2), nn.Conv2d(narrow, wide, 1)])


def cdma_gan(input_shape: Shape, outputs: int, latent_size: int, width: int = 64) -> nn.Module:
    """The CDMA paper's pair for 28×28 images: 7.8 million parameters at the default width."""
    channels, *sides = input_shape
    if sides != [28, 28]:
        raise InputError(f"--model cdma-gan needs 28×28 images, and these have shape {input_shape}. Use --model dcgan.")
    dense, core, half = 16 * width, (2 * width, 7, 7), math.ceil(width / 2)
    generator = nn.Sequential(
        *(nn.Linear(latent_size, dense), nn.ReLU(), nn.BatchNorm1d(dense)),
        *(nn.Linear(dense, math.prod(core)), nn.ReLU(), nn.BatchNorm1d(math.prod(core)), nn.Unflatten(1, core)),
        *(nn.ConvTranspose2d(2 * width, width, 4, 2, 1), nn.ReLU(), nn.BatchNorm2d(width)),
        *(nn.ConvTranspose2d(width, channels, 4, 2, 1), nn.Tanh()),
    )
    discriminator = nn.Sequential(
        *(nn.Conv2d(channels, half, 5), nn.LeakyReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(half, width, 5), nn.LeakyReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(dense, dense), nn.LeakyReLU(), nn.Linear(dense, outputs)),
    )
    for layer in (*generator, *discriminator):
        if isinstance(layer, nn.Linear | nn.ConvTranspose2d):
            nn.init.xavier_uniform_(layer.weight)
    return _pair(outputs, generator, discriminator)


def _pair(outputs: int, generator: nn.Sequential, discriminator: nn.Sequential) -> nn.Module:
    if outputs > 1:
        # On a client that holds one class, BatchNorm would subtract the condition along with the batch's mean.
        for network in (generator, discriminator):
            for name, layer in list(network.named_modules()):
                if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                    network.set_submodule(name, nn.GroupNorm(1, layer.num_features))
    return nn.ModuleDict({"generator": generator, "discriminator": discriminator})
