"""Spectral normalisation (Miyato, Kataoka, Koyama, Yoshida, ICLR 2018), as layers that have a fused form.

A layer divides its weight by the largest singular value, which one power iteration in each training pass follows.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

FIRST_ITERATIONS = 15


def normalised(weight: Tensor, singular_vector: Tensor, iterate: bool) -> Tensor:
    """Both may have a row for each client. With `iterate`, the vector is moved on in place."""
    matrix = weight.flatten(singular_vector.dim())
    with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
        right = functional.normalize(singular_vector.unsqueeze(-2) @ matrix, dim=-1).mT
        if iterate:
            singular_vector.copy_(functional.normalize((matrix @ right).squeeze(-1), dim=-1))
        # The server's mean of the clients' vectors is shorter than 1.
        left = functional.normalize(singular_vector, dim=-1).unsqueeze(-2)
    return (matrix / (left @ matrix @ right).clamp(min=1e-12)).view_as(weight)


class SpectralLinear(nn.Linear):
    singular_vector: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, normalised(self.weight, self.singular_vector, self.training), self.bias)


class SpectralConv2d(nn.Conv2d):
    singular_vector: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, normalised(self.weight, self.singular_vector, self.training), self.bias)


FORMS: dict[type, type] = {nn.Linear: SpectralLinear, nn.Conv2d: SpectralConv2d}


def normalise_spectrally(network: nn.Module) -> int:
    """Change its dense layers and convolutions in place, and count them."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d) and type(layer) in FORMS]
    for layer in layers:
        vector = torch.randn_like(layer.weight.flatten(1)[:, 0])
        for _ in range(FIRST_ITERATIONS):
            normalised(layer.weight, vector, iterate=True)
        layer.__class__ = FORMS[type(layer)]
        layer.register_buffer("singular_vector", vector)
    return len(layers)
