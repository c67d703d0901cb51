"""From `--model` and `--model-args` to a module that is known to fit the data."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedminimax.config import Config, user_code
from fedminimax.config.catalog import GANS, MODELS, Catalog, is_hub_name
from fedminimax.config.code_digests import is_own
from fedminimax.errors import InputError, describe
from fedminimax.models.batch_norm import set_batch_norm
from fedminimax.models.fine_tuning import FineTuning
from fedminimax.models.hub import check_name, hub_model
from fedminimax.models.outputs import check_is_tensor, give_logits
from fedminimax.models.quantizing import quantize
from fedminimax.models.sizing import built_if_it_fits
from fedminimax.utils.capacity import failed_allocation


def build_classifier(
    config: Config, examples: Tensor, classes: int, tuning: FineTuning | None = None, several_labels: bool = False
) -> nn.Module:
    """A network with a logit per class, or with a single logit when there are two classes."""
    arguments = dict(config.model_args)
    outputs = arguments.pop("outputs", classes)
    # A user's own code may freeze any part of its model.
    trains_all = tuning and not config.freeze and isinstance(config.model, str) and config.model in MODELS
    build = partial(_call, config, _factory(config, MODELS), tuple(examples.shape[1:]), outputs, **arguments)
    network = built_if_it_fits(_named(config), build, examples.device if trains_all else None)
    scores = _try_on(config, network, examples)
    shape = tuple(scores.shape)
    width = shape[1] if len(shape) == 2 else 1
    if len(shape) not in (1, 2) or shape[0] != len(examples) or width < (1 if classes == 2 else classes):
        raise InputError(
            f"{_named(config)} must give a tensor of shape ({len(examples)}, {classes}) for {len(examples)} samples, "
            f"and gives {shape}. End it with a layer of `outputs` units."
        )
    if (
        may_give_probabilities(config)
        and give_logits(network, examples.shape[1:], several_labels)
        and is_own(config.task)
    ):
        raise InputError(
            f"{_named(config)} ends in probabilities, and your task may expect logits. Leave the last activation out, "
            "or give --model-output logits to hand its outputs on as they are."
        )
    if tuning:
        tuning.apply(network, examples)
    if config.quantize == "int8":
        quantize(network, examples)
    return network


def build_gan(config: Config, image_shape: tuple[int, ...], classes: int) -> nn.Module:
    """A module with a `generator` and a `discriminator`. `classes` is 0 for an unconditional GAN."""
    latent_size, outputs = config.latent_size + classes, max(1, classes)
    factory, arguments = _factory(config, GANS), {"latent_size": latent_size, **config.model_args}
    if config.width:
        arguments["width"] = config.width
    if config.loss == "wgan_gp" and "discriminator_norm" in inspect.signature(factory).parameters:
        arguments.setdefault("discriminator_norm", False)
    pair = built_if_it_fits(_named(config), partial(_call, config, factory, image_shape, outputs, **arguments))
    parts = dict(pair.named_children())
    if not {"generator", "discriminator"} <= set(parts):
        raise InputError(f"{_named(config)} must return a module that has a `generator` and a `discriminator`.")
    if config.loss == "wgan_gp" and config.batch_norm == "train" and batch_norms(parts["discriminator"]):
        raise InputError(
            "WGAN-GP's penalty is per sample, and BatchNorm mixes samples. Take it out of the discriminator, or give "
            "--batch-norm group."
        )
    for name, given, wanted in (("generator", (latent_size,), image_shape), ("discriminator", image_shape, (outputs,))):
        shape = _try_on(config, parts[name], torch.zeros(2, *given)).shape
        if (shape[1:] or (1,)) != wanted:
            raise InputError(f"the {name} of {_named(config)} gives shape {tuple(shape[1:])}. It must give {wanted}.")
    if may_give_probabilities(config):
        give_logits(parts["discriminator"], image_shape)
    return pair


def check_model(config: Config) -> None:
    """Refuse what is wrong with --model and --model-args whatever the data is. Nothing is built."""
    if is_hub_name(config.model):
        check_name(str(config.model))
    is_gan = config.task == "gan"
    arguments = {name: value for name, value in config.model_args.items() if name != "outputs"}
    if is_gan:
        arguments["latent_size"] = config.latent_size
    _check_call(config, _factory(config, GANS if is_gan else MODELS), (), 0, **arguments)


def may_give_probabilities(config: Config) -> bool:
    return is_own(config.model) and config.model_output == "auto"


def batch_norms(network: nn.Module) -> list[nn.Module]:
    return [module for module in network.modules() if isinstance(module, _BatchNorm)]


def _named(config: Config) -> str:
    return f"--model {getattr(config.model, '__name__', config.model)}"


def _factory(config: Config, built_in: Catalog) -> Callable[..., Any]:
    model = config.model
    if is_hub_name(model) and built_in is MODELS:
        return partial(hub_model, str(model))
    if isinstance(model, str):
        if ":" not in model and model not in built_in:
            raise InputError(f"--task {config.task} cannot use --model {model}. Use {', '.join(built_in.names)}.")
        model = built_in.load(model) if model in built_in else user_code.load(model)
    if isinstance(model, nn.Module) or not callable(model):
        raise InputError("--model must be a function or class that builds the model: name(input_shape, outputs).")
    return model


def _check_call(config: Config, factory: Callable[..., Any], /, *positional: Any, **keywords: Any) -> None:
    signature = inspect.signature(factory)
    try:
        signature.bind(*positional, **keywords)
    except TypeError as error:
        raise InputError(
            f"{_named(config)} is called with ({', '.join(['input_shape', 'outputs', *keywords])}), but takes "
            f"({', '.join(signature.parameters)}): {error}."
        ) from None


def _call(config: Config, factory: Callable[..., Any], /, *positional: Any, **keywords: Any) -> nn.Module:
    _check_call(config, factory, *positional, **keywords)
    try:
        network = factory(*positional, **keywords)
    except Exception as error:
        if isinstance(error, InputError) or failed_allocation(error):
            raise
        raise InputError(f"building {_named(config)} failed with {describe(error)}. Check --model-args.") from error
    if not isinstance(network, nn.Module):
        raise InputError(f"{_named(config)} returned {type(network).__name__}. It must return a torch.nn.Module.")
    # Ranks take the place of DataParallel, whose prefix would also end up in every saved key.
    network = network.module if isinstance(network, nn.DataParallel) else network
    set_batch_norm(network, config.batch_norm)
    return network


def _try_on(config: Config, network: nn.Module, examples: Tensor) -> Tensor:
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if not trainable:
        raise InputError(f"{_named(config)} has no parameter to train. Unfreeze one.")
    # Single layers in evaluation mode were frozen on purpose. A whole model in it was just loaded that way.
    modes = {layer: layer.training or not network.training for layer in network.modules()}
    try:
        with torch.no_grad():
            outputs = network.eval()(examples.to(trainable[0].device, trainable[0].dtype))
    except Exception as error:
        raise InputError(
            f"{_named(config)} fails on samples of shape {tuple(examples.shape[1:])} with {describe(error)}. "
            "Size its layers from input_shape, and expect floats."
        ) from error
    finally:
        for layer, training in modes.items():
            layer.training = training
    check_is_tensor(outputs, _named(config))
    return outputs
