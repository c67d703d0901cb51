"""Recurrent layers, which run by their definitions and keep cuDNN's rule on backward passes."""

import functools

import torch
import torch._decomp  # It gives the operations their definitions.

from tests.standin.state import refuse

NAMES = ("gru", "lstm", "rnn_tanh", "rnn_relu")


def replace_recurrent_layers(library):
    """cuDNN is turned off for good, and its flag becomes one that only these layers read."""
    torch.backends.cudnn.enabled = False
    type(torch.backends.cudnn).enabled = True
    for name in NAMES:
        operation = getattr(torch.ops.aten, name).input
        library.impl(operation, functools.partial(_run, operation), "AutogradCUDA")


def _run(operation, x, state, weights, has_biases, layers, dropout, train, *rest):
    results = operation.decompose(x, state, weights, has_biases, layers, dropout, train, *rest)
    if torch.backends.cudnn.enabled and not train:
        for result in results:
            if result.requires_grad:
                result.register_hook(lambda _: refuse("cudnn RNN backward can only be called in training mode"))
    return results
