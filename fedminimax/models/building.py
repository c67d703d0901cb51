"""From `--model` and `--model-args` to a module that is known to fit the data."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedminimax.config import user_code
from fedminimax.config.catalog import CHAIN, GANS, MODELS, Catalog, is_hub_name
from fedminimax.config.code_digests import is_own
from fedminimax.config.specs import Spec
from fedminimax.errors import InputError, describe
from fedminimax.models.adapters import COMPILED
from fedminimax.models.batch_norm import set_batch_norm
from fedminimax.models.copying import deep_copy
from fedminimax.models.fine_tuning import FineTuning
from fedminimax.models.fitting import Fitting, Form, RejectedRowsError, try_on
from fedminimax.models.hub import check_name, hub_model
from fedminimax.models.input_scaling import InputScaling
from fedminimax.models.int8 import quantize
from fedminimax.models.outputs import check_is_tensor, give_logits, undo_ending_again
from fedminimax.models.shared_memory import note_shared_memory
from fedminimax.models.sizing import built_if_it_fits
from fedminimax.models.spectral_norm import normalise_spectrally
from fedminimax.utils.capacity import failed_allocation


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


def build_classifier(
    spec: ModelSpec, examples: Tensor, classes: int, tuning: FineTuning | None = None, form: Form | None = None
) -> nn.Module:
    """A network with a logit per class, or with a single logit when there are two classes."""
    form = form or Form()
    # A user's own code may freeze any part of its model.
    trains_all = tuning and not tuning.spec.freeze and isinstance(spec.model, str) and spec.model in MODELS
    network = _new_classifier(spec, examples, classes, form, examples.device if trains_all else None)
    examples = Fitting(network, _named(spec), is_own(spec.model), classes, form).on(examples)
    undoes = form.are_logits and may_give_probabilities(spec)
    if undoes and give_logits(network, examples.shape[1:], form.several_labels, examples) and not spec.task_kind:
        raise InputError(
            f"{_named(spec)} ends in probabilities, and your task may expect logits. Leave the last activation out, "
            "or give --model-output logits to hand its outputs on as they are."
        )
    if tuning:
        tuning.apply(network, examples)
    if spec.quantize == "int8":
        quantize(network, examples)
    return network


def rebuild_classifier(
    spec: ModelSpec, examples: Tensor, classes: int, form: Form, conversions: Mapping[str, str], may_reject: bool
) -> nn.Module:
    """The network that a run has trained, where only made-up `examples` are at hand.

    `conversions` are what the run found out on its own rows. With those, a network that `may_reject` needs no pass.
    """
    network = _new_classifier(spec, examples, classes, form)
    fitting = Fitting(network, _named(spec), is_own(spec.model), classes, form)
    try:
        examples = fitting.on(examples)
    except RejectedRowsError:
        # Only a pass shows which layers int8 folds together.
        if not may_reject or spec.quantize == "int8":
            raise
        fitting.without_rows(conversions.get("inputs"))
    if "ending" in conversions:
        undo_ending_again(network, conversions["ending"])
    elif form.are_logits and may_give_probabilities(spec):
        give_logits(network, examples.shape[1:], form.several_labels)
    if spec.quantize == "int8":
        quantize(network, examples)
    return network


def _new_classifier(
    spec: ModelSpec, examples: Tensor, classes: int, form: Form, trained_on: torch.device | None = None
) -> nn.Module:
    if form.parts and not is_own(spec.model):
        names = " and ".join(part.name for part in form.parts)
        raise InputError(f"{_named(spec)} takes one input, and a row has {names}. Give a model of your own.")
    arguments = dict(spec.model_args)
    outputs = arguments.pop("outputs", classes)
    scaling = InputScaling(form.scales, tuple(examples.shape[1:])) if form.scales else None
    shape = scaling.scaled_shape if scaling else tuple(examples.shape[1:])
    shapes = {part.name: tuple(part.shape) for part in form.parts} or shape
    build = partial(_call, spec, _factory(spec, MODELS), shapes, outputs, **arguments)
    network = built_if_it_fits(_named(spec), build, trained_on)
    if scaling:
        scaling.attach_to(network)
    return network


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
        check_is_tensor(result := try_on(parts[name], _named(spec), torch.zeros(2, *given)), _named(spec))
        shape = result.shape
        if (shape[1:] or (1,)) != wanted:
            raise InputError(f"the {name} of {_named(spec)} gives shape {tuple(shape[1:])}. It must give {wanted}.")
    if may_give_probabilities(spec):
        give_logits(parts["discriminator"], image_shape)
    return pair


def build_chain(spec: ModelSpec, widths: Sequence[int], codes: int) -> nn.Module:
    """Return a table's generator that needs no discriminator. See `table_chain` for the sizes."""
    return built_if_it_fits(_named(spec), partial(_call, spec, _factory(spec, GANS), widths, codes, **spec.model_args))


def check_model(spec: ModelSpec) -> None:
    """Refuse what is wrong with --model and --model-args whatever the data is. Nothing is built."""
    if is_hub_name(spec.model):
        check_name(str(spec.model))
    is_gan = spec.task_kind == "gan"
    arguments = {name: value for name, value in spec.model_args.items() if name != "outputs"}
    if is_gan and spec.model != CHAIN:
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
    network = deep_copy(model, keeps_computed=True)
    note_shared_memory(model, network)
    return network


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
    note_shared_memory(network, network)
    # Ranks take the place of DataParallel, whose prefix would also end up in every saved key.
    network = network.module if isinstance(network, nn.DataParallel) else network
    set_batch_norm(network, spec.batch_norm)
    return network
