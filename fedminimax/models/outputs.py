"""What a user's network ends in. Tasks and predictions take logits, so probabilities are turned back into them."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedminimax.errors import InputError
from fedminimax.models.modes import evaluating
from fedminimax.utils.randomness import borrowed_generators

Inverse = Callable[[Tensor], Tensor]

# Of the random weights on which a network is tried. A deep one overflows at the last, and a shallow one needs them.
WEIGHT_SCALES = [0.01 * 1.4**step for step in range(24)]
ROUNDING = 1e-3


def give_logits(network: nn.Module, shape: tuple[int, ...], several_labels: bool = False) -> bool:
    """Undo a final sigmoid, softmax or log-sigmoid, and say whether there was one. No weight changes its name."""
    if (inverse := _inverse_of_ending(network, shape, several_labels)) is None:
        return False
    if isinstance(network, torch.jit.ScriptModule):
        raise InputError("--model ends in probabilities, and a scripted model cannot be adapted. Return its logits.")
    if type(network) is nn.Sequential and type(network[-1]) in (nn.Sigmoid, nn.Softmax, nn.LogSigmoid):
        network[-1] = nn.Identity()  # Nothing saturates, and clients can still step together.
    else:
        network.register_forward_hook(partial(_inverted, inverse))
    return True


def stays_in_unit_interval(network: nn.Module, shape: tuple[int, ...]) -> bool:
    return (outputs := _outputs_of_one_sign(network, shape)) is not None and bool(outputs.min() >= 0)


def probe(network: nn.Module, shape: tuple[int, ...], passes: int = 1) -> Tensor:
    """The last outputs on two made-up samples. Their values, from 0 to 1, are also valid as tokens."""
    weight = next(parameter for parameter in network.parameters() if parameter.is_floating_point())
    ramp = torch.linspace(0, 1, math.prod(shape))
    inputs = torch.stack([ramp, 1 - ramp]).view(2, *shape).to(weight)
    with torch.no_grad(), borrowed_generators(0, weight.device), evaluating(network):
        outputs = [network(inputs.clone()) for _ in range(passes)]
        return outputs[-1].reshape(2, -1).cpu().double()


def check_is_tensor(outputs: Any, name: str) -> None:
    if not isinstance(outputs, Tensor):
        keys = f" with {', '.join(map(str, outputs))}" if isinstance(outputs, dict) else ""
        raise InputError(
            f"{name} returns a {type(outputs).__name__}{keys}, and a loss takes one tensor. "
            "Make its forward method return that tensor alone, in training and in evaluation mode."
        )


def _inverse_of_ending(network: nn.Module, shape: tuple[int, ...], several_labels: bool) -> Inverse | None:
    if (outputs := _outputs_of_one_sign(network, shape)) is None:
        return None
    is_logged = bool(outputs.min() < 0)
    totals = (outputs.exp() if is_logged else outputs).sum(1)
    if outputs.shape[1] > 1 and ((totals - 1).abs() < 10 * ROUNDING).all():
        if several_labels:
            raise InputError(
                "--model ends in a softmax, which lets only one of several labels hold. Return a logit for each."
            )
        return None if is_logged else _from_softmax
    if not is_logged:
        return _from_sigmoid
    # Among classes, scores that are never positive, such as negative distances, are logits as they stand.
    return _from_log_sigmoid if several_labels or outputs.shape[1] == 1 else None


@torch.no_grad()
def _outputs_of_one_sign(network: nn.Module, shape: tuple[int, ...]) -> Tensor | None:
    """Its outputs under many random weights, if all lie in [0, 1] or none is positive.

    An untrained network's logits may do so by chance, but not whatever the weights are. This also finds a sigmoid
    that is written out by hand, and it looks at nobody's rows.
    """

    def has_one_sign(outputs: Tensor) -> bool:
        return bool(((outputs >= 0) & (outputs <= 1 + ROUNDING)).all() or (outputs <= 0).all())

    # Frozen ones may be variances, which must stay positive.
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    kept, rng, seen = [weight.clone() for weight in weights], torch.Generator().manual_seed(0), list[Tensor]()
    try:
        for scale in WEIGHT_SCALES:
            for weight in weights:
                weight.copy_(scale * torch.randn(weight.shape, generator=rng))
            with suppress(Exception):  # A user's layer may insist on weights of some form.
                outputs = probe(network, shape)
                seen += outputs[outputs.isfinite().all(1)].unbind()
            if seen and not has_one_sign(torch.stack(seen)):
                return None
    finally:
        for weight, value in zip(weights, kept, strict=True):
            weight.copy_(value)
    # If most passes failed, the few that are left may have one sign by chance.
    return outputs if len(seen) >= len(WEIGHT_SCALES) and len((outputs := torch.stack(seen)).unique()) > 2 else None


def _inverted(inverse: Inverse, network: nn.Module, inputs: Any, outputs: Any) -> Tensor:
    check_is_tensor(outputs, "--model")
    return inverse(outputs if outputs.dtype == torch.float64 else outputs.float())


def _from_softmax(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log()


def _from_sigmoid(probabilities: Tensor) -> Tensor:
    return _from_softmax(probabilities) - _log_complement(probabilities)


def _from_log_sigmoid(logs: Tensor) -> Tensor:
    return logs - _log_complement(logs.exp())


def _log_complement(probabilities: Tensor) -> Tensor:
    return (1 - probabilities).clamp(min=torch.finfo(probabilities.dtype).eps / 2).log()
