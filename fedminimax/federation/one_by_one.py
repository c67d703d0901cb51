"""Running any `nn.Module` for each client in turn."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm

from fedminimax.randomness import seed_torch


def batch_norms(network: nn.Module) -> list[nn.Module]:
    return [module for module in network.modules() if isinstance(module, _BatchNorm)]


def run_one_by_one(
    network: nn.Module,
    weights: Mapping[str, Tensor],
    buffers: Mapping[str, Tensor],
    inputs: Tensor,
    seeds: list[int],
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the outputs and the buffers as the pass left them. Every tensor has a row for each client."""
    network.train()
    if inputs.shape[1] == 1:
        # One sample has no batch statistics, so a client that small uses the running ones.
        for layer in batch_norms(network):
            layer.eval()
    rows = {name: weight.unbind() for name, weight in weights.items()}
    outputs, states = [], []
    for client, (own_inputs, seed) in enumerate(zip(inputs.unbind(), seeds, strict=True)):
        state = {name: rows[name][client] for name in rows} | {name: buffers[name][client].clone() for name in buffers}
        seed_torch(seed, inputs.device)
        # The copy is for modules that change their input in place: the batch may be used again.
        outputs.append(functional_call(network, state, (own_inputs.clone(),)))
        states.append(state)
    return torch.stack(outputs), {name: torch.stack([state[name].detach() for state in states]) for name in buffers}
