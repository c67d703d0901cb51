"""From `--model` and `--model-args` to a module that is known to fit the data."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedminimax.config import user_code
from fedminimax.config.catalog import GANS, MODELS, Catalog, is_hub_name
from fedminimax.config.code_digests import is_own
from fedminimax.config.specs import Spec
from fedminimax.errors import InputError, describe
from fedminimax.models.adapters import COMPILED, Adapter, AsIntegers, InPrecision, give_one_output, take_named
from fedminimax.models.batch_norm import set_batch_norm
from fedminimax.models.copying import deep_copy
from fedminimax.models.fine_tuning import FineTuning
from fedminimax.models.hub import check_name, hub_model
from fedminimax.models.int8 import quantize
from fedminimax.models.modes import evaluating, start_training
from fedminimax.models.outputs import check_is_tensor, give_logits
from fedminimax.models.sizing import built_if_it_fits
from fedminimax.models.spectral_norm import normalise_spectrally
from fedminimax.utils.capacity import failed_allocation
from fedminimax.utils.inputs import PACKED, Part, in_precision
from fedminimax.utils.randomness import borrowed_generators


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Spec):
    """All that it takes to build a run's network again."""

    task: str
    task_kind: str
    model: str | Callable[..., Any]
    model_args: Mapping[str, Any]
    model_output: str
    batch_norm: str
    quantize: str
    loss: str
    width: int
    latent_size: int
    r1: float
    r2: float
    spectral_norm: bool


class Form(NamedTuple):
    """What a network is given, and what its outputs mean."""

    # Of several named inputs.
    parts: Sequence[Part] = ()
    # Whether inputs that come as floats are all whole numbers, which a network may want as tokens.
    are_whole: Callable[[], bool] = lambda: False
    several_labels: bool = False
    are_logits: bool = True


def build_classifier(
    spec: ModelSpec, examples: Tensor, classes: int, tuning: FineTuning | None = None, form: Form | None = None
) -> nn.Module:
    """A network with a logit per class, or with a single logit when there are two classes."""
    arguments, form = dict(spec.model_args), form or Form()
    outputs = arguments.pop("outputs", classes)
    if form.parts and not is_own(spec.model):
        names = " and ".join(part.name for part in form.parts)
        raise InputError(f"{_named(spec)} takes one input, and a row has {names}. Give a model of your own.")
    # A user's own code may freeze any part of its model.
    trains_all = tuning and not tuning.spec.freeze and isinstance(spec.model, str) and spec.model in MODELS
    shape = {part.name: tuple(part.shape) for part in form.parts} or tuple(examples.shape[1:])
    build = partial(_call, spec, _factory(spec, MODELS), shape, outputs, **arguments)
    network = built_if_it_fits(_named(spec), build, examples.device if trains_all else None)

    def fits(scores: Tensor, exactly: bool = False) -> bool:
        width = scores.shape[1] if scores.dim() == 2 else 1
        is_wide_enough = width > classes or (width, classes) == (1, 2)
        has_rows = scores.dim() in (1, 2) and len(scores) == len(examples)
        return has_rows and (width == classes or (form.are_logits and is_wide_enough and not (exactly and width > 1)))

    if several := [each for each in _first_outputs(spec, network, examples, form) if not isinstance(each, Tensor)]:
        give_one_output(network, several[0], partial(fits, exactly=True), _named(spec))
    if not fits(scores := _try_on(spec, network, examples)):
        raise InputError(
            f"{_named(spec)} must give a tensor of shape ({len(examples)}, {classes}) for {len(examples)} samples, "
            f"and gives {tuple(scores.shape)}. End it with a layer of `outputs` units."
        )
    undoes = form.are_logits and may_give_probabilities(spec)
    if undoes and give_logits(network, examples.shape[1:], form.several_labels) and not spec.task_kind:
        raise InputError(
            f"{_named(spec)} ends in probabilities, and your task may expect logits. Leave the last activation out, "
            "or give --model-output logits to hand its outputs on as they are."
        )
    if tuning:
        tuning.apply(network, examples)
    if spec.quantize == "int8":
        quantize(network, examples)
    return network


def _first_outputs(spec: ModelSpec, network: nn.Module, examples: Tensor, form: Form) -> list[Any]:
    """Hand the network its inputs as it wants them. Returns its outputs in evaluation, and if it can in training."""
    if form.parts:
        take_named(network, form.parts, takes_only_these=True)
    elif not examples.is_floating_point():
        network.register_forward_pre_hook(AsIntegers())
    try:
        outputs = [_try_on(spec, network, examples)]
    except InputError:
        if not (is_own(spec.model) and examples.is_floating_point()):
            raise
        if not (outputs := _in_another_type(spec, network, examples, form)):
            raise
    if is_own(spec.model) and isinstance(outputs[0], Tensor):
        weight = next(network.parameters())
        # On a copy, since a pass in training leaves traces. Some networks then add the outputs of inner heads.
        with suppress(Exception), torch.no_grad(), borrowed_generators(0, weight.device):
            outputs.append(deep_copy(network)(in_precision(examples.to(weight.device), weight.dtype)))
    return outputs


def _in_another_type(spec: ModelSpec, network: nn.Module, examples: Tensor, form: Form) -> list[Any]:
    """Return the output of a network that fails on floats as they come, if it takes them converted. It then does so."""
    precisions = dict.fromkeys(weight.dtype for weight in network.parameters() if weight.is_floating_point())
    adapters: list[Adapter] = [InPrecision(dtype) for dtype in precisions if len(precisions) > 1]
    if form.are_whole():
        adapters.append(AsIntegers())
    for adapter in adapters:
        hook = network.register_forward_pre_hook(adapter)
        with suppress(InputError):
            return [_try_on(spec, network, examples)]
        hook.remove()
    return []


def build_gan(spec: ModelSpec, image_shape: tuple[int, ...], classes: int) -> nn.Module:
    """A module with a `generator` and a `discriminator`. `classes` is 0 for an unconditional GAN."""
    latent_size, outputs = spec.latent_size + classes, max(1, classes)
    factory, arguments = _factory(spec, GANS), {"latent_size": latent_size, **spec.model_args}
    if spec.width:
        arguments["width"] = spec.width
    has_penalty = spec.loss == "wgan_gp" or spec.r1 or spec.r2
    if has_penalty and "discriminator_norm" in inspect.signature(factory).parameters:
        arguments.setdefault("discriminator_norm", False)
    pair = built_if_it_fits(_named(spec), partial(_call, spec, factory, image_shape, outputs, **arguments))
    parts = dict(pair.named_children())
    if not {"generator", "discriminator"} <= set(parts):
        raise InputError(f"{_named(spec)} must return a module that has a `generator` and a `discriminator`.")
    if has_penalty and spec.batch_norm == "train" and batch_norms(parts["discriminator"]):
        raise InputError(
            "the gradient penalty is per sample, and BatchNorm mixes samples. Take it out of the discriminator, or "
            "give --batch-norm group."
        )
    if spec.spectral_norm and not normalise_spectrally(parts["discriminator"]):
        raise InputError(f"{_named(spec)} has no nn.Linear or nn.Conv2d for --spectral-norm. Leave that out.")
    for name, given, wanted in (("generator", (latent_size,), image_shape), ("discriminator", image_shape, (outputs,))):
        check_is_tensor(result := _try_on(spec, parts[name], torch.zeros(2, *given)), _named(spec))
        shape = result.shape
        if (shape[1:] or (1,)) != wanted:
            raise InputError(f"the {name} of {_named(spec)} gives shape {tuple(shape[1:])}. It must give {wanted}.")
    if may_give_probabilities(spec):
        give_logits(parts["discriminator"], image_shape)
    return pair


def check_model(spec: ModelSpec) -> None:
    """Refuse what is wrong with --model and --model-args whatever the data is. Nothing is built."""
    if is_hub_name(spec.model):
        check_name(str(spec.model))
    is_gan = spec.task_kind == "gan"
    arguments = {name: value for name, value in spec.model_args.items() if name != "outputs"}
    if is_gan:
        arguments["latent_size"] = spec.latent_size
    _check_call(spec, _factory(spec, GANS if is_gan else MODELS), (), 0, **arguments)


def may_give_probabilities(spec: ModelSpec) -> bool:
    return is_own(spec.model) and spec.model_output == "auto"


def batch_norms(network: nn.Module) -> list[nn.Module]:
    return [module for module in network.modules() if isinstance(module, _BatchNorm)]


def _named(spec: ModelSpec) -> str:
    model = type(getattr(spec.model, COMPILED, spec.model)) if isinstance(spec.model, nn.Module) else spec.model
    return f"--model {getattr(model, '__name__', model)}"


def _factory(spec: ModelSpec, built_in: Catalog) -> Callable[..., Any]:
    model = spec.model
    if is_hub_name(model) and built_in is MODELS:
        return partial(hub_model, str(model))
    if isinstance(model, str):
        if ":" not in model and model not in built_in:
            raise InputError(f"--task {spec.task} cannot use --model {model}. Use {', '.join(built_in.names)}.")
        model = built_in.load(model) if model in built_in else user_code.load(model)
    if isinstance(model, nn.Module):
        if names := spec.model_args.keys() - {"outputs"}:
            raise InputError(f"the model is built already, and takes no {min(names)}. Leave --model-args out.")
        return partial(_copy_of, model)
    if not callable(model):
        raise InputError(
            "--model must be a module, or a function or class that builds one: name(input_shape, outputs)."
        )
    return model


def _copy_of(model: nn.Module, input_shape: object, outputs: int, latent_size: int = 0) -> nn.Module:
    return deep_copy(model)


def _check_call(spec: ModelSpec, factory: Callable[..., Any], /, *positional: Any, **keywords: Any) -> None:
    signature = inspect.signature(factory)
    try:
        signature.bind(*positional, **keywords)
    except TypeError as error:
        raise InputError(
            f"{_named(spec)} is called with ({', '.join(['input_shape', 'outputs', *keywords])}), but takes "
            f"({', '.join(signature.parameters)}): {error}."
        ) from None


def _call(spec: ModelSpec, factory: Callable[..., Any], /, *positional: Any, **keywords: Any) -> nn.Module:
    _check_call(spec, factory, *positional, **keywords)
    try:
        network = factory(*positional, **keywords)
    except Exception as error:
        if isinstance(error, InputError) or failed_allocation(error):
            raise
        raise InputError(f"building {_named(spec)} failed with {describe(error)}. Check --model-args.") from error
    if not isinstance(network, nn.Module):
        raise InputError(f"{_named(spec)} returned {type(network).__name__}. It must return a torch.nn.Module.")
    # Ranks take the place of DataParallel, whose prefix would also end up in every saved key.
    network = network.module if isinstance(network, nn.DataParallel) else network
    set_batch_norm(network, spec.batch_norm)
    return network


def _try_on(spec: ModelSpec, network: nn.Module, examples: Tensor) -> Any:
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if not trainable:
        raise InputError(f"{_named(spec)} has no parameter to train. Unfreeze one.")
    start_training(network)
    try:
        with torch.no_grad(), evaluating(network):
            return network(in_precision(examples.to(trainable[0].device, copy=True), trainable[0].dtype))
    except Exception as error:
        given, fix = (
            f"samples of shape {tuple(examples.shape[1:])}",
            "Size its layers from input_shape, and expect floats",
        )
        if examples.dtype == PACKED:
            given, fix = "the named inputs", "Let its forward method take them by their names"
        elif not examples.is_floating_point():
            fix = "They are integers, as you gave them. Give floats if it needs those"
        raise InputError(f"{_named(spec)} fails on {given} with {describe(error)}. {fix}.") from error
