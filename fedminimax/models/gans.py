"""The built-in GANs. Each factory returns a module with a `generator` and a `discriminator`.

The generator maps `latent_size` numbers to an image in [−1, 1], and the discriminator an image to `outputs` logits.
"""

import math
from itertools import pairwise

from torch import nn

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
    channels, *sides = shape
    widths: list[int] = []
    while all(side % 2 == 0 and side >= 2 * SMALLEST_MAP for side in sides):
        sides = [side // 2 for side in sides]
        widths.append(width << min(len(widths), 4))
    if not widths or min(sides) > LARGEST_MAP:
        raise InputError(f"a DCGAN cannot halve images of shape {shape} far enough. Try --image-size 32.")

    up: list[nn.Module] = [nn.Unflatten(1, (widths[-1], *sides))]
    for wide, narrow in pairwise(reversed(widths)):
        up += [nn.BatchNorm2d(wide), nn.ReLU(), nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False)]
    up += [nn.BatchNorm2d(width), nn.ReLU(), nn.ConvTranspose2d(width, channels, 4, 2, 1), nn.Tanh()]

    down: list[nn.Module] = [nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2)]
    for narrow, wide in pairwise(widths):
        norm = [nn.BatchNorm2d(wide)] if discriminator_norm else []
        down += [nn.Conv2d(narrow, wide, 4, 2, 1, bias=not norm), *norm, nn.LeakyReLU(0.2)]
    return widths[-1] * math.prod(sides), up, [*down, nn.Flatten()]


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
            for index, layer in enumerate(network):
                if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                    network[index] = nn.GroupNorm(1, layer.num_features)
    return nn.ModuleDict({"generator": generator, "discriminator": discriminator})
