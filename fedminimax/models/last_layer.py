"""Finding the dense layer that gives a network's outputs."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedminimax.models.trials import layers_called, trial_outputs

# Outputs this large show any layer behind that bends or clips them.
TRIAL_REACH = 8


def last_dense_layer(network: nn.Module, examples: Tensor, score: Callable[[Tensor], Tensor]) -> nn.Linear | None:
    """Return the trainable layer whose outputs give the same `score` as the network's, if there is one."""
    called = [layer for layer in layers_called(network, examples) if type(layer) is nn.Linear]
    if not called or called.count(last := called[-1]) > 1:
        return None
    if not all(isinstance(weight, nn.Parameter) and weight.requires_grad for weight in (last.weight, last.bias)):
        return None

    planted = torch.linspace(-TRIAL_REACH, TRIAL_REACH, len(examples) * last.out_features, device=examples.device)
    planted = planted.view(last.out_features, -1).T.pow(3) / TRIAL_REACH**2
    shapes = []

    def plant(layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
        shapes.append(outputs.shape)
        return planted.to(outputs.dtype, copy=True) if outputs.shape == planted.shape else outputs

    with last.register_forward_hook(plant):
        outputs = trial_outputs(network, examples).reshape(len(examples), -1)
    is_last = shapes == [planted.shape] and torch.allclose(score(outputs).float(), score(planted), atol=1e-3)
    return last if is_last else None
