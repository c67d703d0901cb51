"""What a user's network ends in. Tasks and predictions take logits, so probabilities are turned back into them."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedminimax.errors import InputError
from fedminimax.models.adapters import conversions_of, note_conversion
from fedminimax.models.trials import evaluating
from fedminimax.utils.inputs import in_precision, ramps
from fedminimax.utils.randomness import borrowed_generators

# Of the random weights on which a network is tried. A deep one overflows at the last, and a shallow one needs them.
WEIGHT_SCALES = [0.01 * 1.4**step for step in range(24)]
ROUNDING = 1e-3


def give_logits(
    network: nn.Module, shape: tuple[int, ...], several_labels: bool = False, examples: Tensor | None = None
) -> bool:
    """Undo a final sigmoid, softmax or log-sigmoid, and say whether there was one. No weight changes its name.

    `examples` are rows that the network accepts. They decide only where made-up rows tell nothing, and then the
    ending is noted for the model file, since nobody who opens that has those rows.
    """
    outputs = _under_random_weights(network, ramps(shape))
    if examples is not None and _tell_nothing(outputs):
        if ending := _ending(_under_random_weights(network, examples), several_labels):
            note_conversion(network, ending=ending)
    else:
        ending = _ending(outputs, several_labels)
    if ending:
        _undo(network, ending)
    return bool(ending)


def undo_ending_again(network: nn.Module, ending: str) -> None:
    """Do what `give_logits` has noted. A module that a run has returned needs nothing more."""
    if "ending" not in conversions_of(network):
        note_conversion(network, ending=ending)
        _undo(network, ending)


def stays_in_unit_interval(network: nn.Module, shape: tuple[int, ...]) -> bool:
    outputs = _under_random_weights(network, ramps(shape))
    return not _tell_nothing(outputs) and _are_probabilities(outputs)


def probe(network: nn.Module, inputs: Tensor, passes: int = 1) -> Tensor:
    """Return the outputs of the last of so many passes in evaluation mode."""
    weight = next(parameter for parameter in network.parameters() if parameter.is_floating_point())
    inputs = in_precision(inputs.to(weight.device), weight.dtype)
    with borrowed_generators(0, weight.device), evaluating(network):
        outputs = [network(inputs.clone()) for _ in range(passes)]
        return outputs[-1].reshape(len(inputs), -1).cpu().double()


def check_is_tensor(outputs: Any, name: str) -> None:
    if not isinstance(outputs, Tensor):
        keys = f" with {', '.join(map(str, outputs))}" if isinstance(outputs, dict) else ""
        raise InputError(
            f"{name} returns a {type(outputs).__name__}{keys}, and a loss takes one tensor. "
            "Make its forward method return that tensor alone, in training and in evaluation mode."
        )


def _undo(network: nn.Module, ending: str) -> None:
    if isinstance(network, torch.jit.ScriptModule):
        raise InputError("--model ends in probabilities, and a scripted model cannot be adapted. Return its logits.")
    if type(network) is nn.Sequential and type(network[-1]) in (nn.Sigmoid, nn.Softmax, nn.LogSigmoid):
        network[-1] = nn.Identity()  # Nothing saturates, and clients can still step together.
    else:
        inverses = {"softmax": _from_softmax, "sigmoid": _from_sigmoid, "log-sigmoid": _from_log_sigmoid}
        network.register_forward_hook(partial(_inverted, inverses[ending]))


def _ending(outputs: Tensor, several_labels: bool) -> str | None:
    if _tell_nothing(outputs) or not _have_one_sign(outputs):
        return None
    is_logged = bool(outputs.min() < 0)
    totals = (outputs.exp() if is_logged else outputs).sum(1)
    if outputs.shape[1] > 1 and ((totals - 1).abs() < 10 * ROUNDING).all():
        if several_labels:
            raise InputError(
                "--model ends in a softmax, which lets only one of several labels hold. Return a logit for each."
            )
        return None if is_logged else "softmax"
    if not is_logged:
        return "sigmoid"
    # Among classes, scores that are never positive, such as negative distances, are logits as they stand.
    return "log-sigmoid" if several_labels or outputs.shape[1] == 1 else None


@torch.no_grad()
def _under_random_weights(network: nn.Module, inputs: Tensor) -> Tensor:
    """Return its finite outputs under many random weights, for as long as they have one sign.

    An untrained network's logits may all lie in [0, 1] by chance, but not whatever the weights are. This also finds a
    sigmoid that is written out by hand.
    """
    # Frozen ones may be variances, which must stay positive.
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    kept, rng, seen = [weight.clone() for weight in weights], torch.Generator().manual_seed(0), list[Tensor]()
    try:
        for scale in WEIGHT_SCALES:
            for weight in weights:
                weight.copy_(scale * torch.randn(weight.shape, generator=rng))
            with suppress(Exception):  # A user's layer may insist on weights of some form.
                outputs = probe(network, inputs)
                seen += outputs[outputs.isfinite().all(1)].unbind()
            if seen and not _have_one_sign(torch.stack(seen)):
                break
    finally:
        for weight, value in zip(weights, kept, strict=True):
            weight.copy_(value)
    return torch.stack(seen) if seen else torch.empty(0)


def _are_probabilities(outputs: Tensor) -> bool:
    return bool(((outputs >= 0) & (outputs <= 1 + ROUNDING)).all())


def _have_one_sign(outputs: Tensor) -> bool:
    return _are_probabilities(outputs) or bool((outputs <= 0).all())


def _tell_nothing(outputs: Tensor) -> bool:
    """If most passes failed, the few outputs that are left may have one sign by chance."""
    return _have_one_sign(outputs) and (len(outputs) < len(WEIGHT_SCALES) or len(outputs.unique()) <= 2)


def _inverted(inverse: Callable[[Tensor], Tensor], network: nn.Module, inputs: Any, outputs: Any) -> Tensor:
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
