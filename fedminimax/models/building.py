"""From `--model` and `--model-args` to a module that is known to fit the data."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fedminimax.config import Config, user_code
from fedminimax.config.catalog import MODELS
from fedminimax.errors import InputError, describe


def build_classifier(config: Config, examples: Tensor, classes: int) -> nn.Module:
    """A network with a score per class, or with a single score when there are two classes."""
    arguments = dict(config.model_args)
    outputs = arguments.pop("outputs", classes)
    network = _call(config, tuple(examples.shape[1:]), outputs, **arguments)
    if not isinstance(network, nn.Module):
        raise InputError(f"{_named(config)} returned {type(network).__name__}. It must return a torch.nn.Module.")
    scores = _try_on(config, network, examples)
    shape = tuple(scores.shape) if isinstance(scores, Tensor) else ()
    width = shape[1] if len(shape) == 2 else 1
    if len(shape) not in (1, 2) or shape[0] != len(examples) or width < (1 if classes == 2 else classes):
        raise InputError(
            f"{_named(config)} must give a tensor of shape ({len(examples)}, {classes}) for {len(examples)} samples, "
            f"and gives {shape or type(scores).__name__}. End it with a layer of `outputs` units."
        )
    return network


def _named(config: Config) -> str:
    return f"--model {getattr(config.model, '__name__', config.model)}"


def _factory(config: Config) -> Callable[..., Any]:
    model = config.model
    if isinstance(model, str):
        model = MODELS.load(model) if model in MODELS else user_code.load(model)
    if isinstance(model, nn.Module) or not callable(model):
        raise InputError("--model must be a function or class that builds the model: name(input_shape, outputs).")
    return model


def _call(config: Config, *positional: Any, **keywords: Any) -> Any:
    factory = _factory(config)
    signature = inspect.signature(factory)
    try:
        signature.bind(*positional, **keywords)
    except TypeError as error:
        raise InputError(
            f"{_named(config)} is called with (input_shape, outputs) and --model-args, but takes "
            f"({', '.join(signature.parameters)}): {error}."
        ) from None
    try:
        return factory(*positional, **keywords)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"building {_named(config)} failed with {describe(error)}. Check --model-args.") from error


def _try_on(config: Config, network: nn.Module, examples: Tensor) -> Any:
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if not trainable:
        raise InputError(f"{_named(config)} has no parameter to train. Unfreeze one.")
    try:
        with torch.no_grad():
            return network.cpu().eval()(examples.to(trainable[0].dtype))
    except Exception as error:
        raise InputError(
            f"{_named(config)} fails on samples of shape {tuple(examples.shape[1:])} with {describe(error)}. "
            "Size its layers from input_shape."
        ) from error
