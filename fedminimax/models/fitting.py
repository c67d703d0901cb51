"""Fitting a classifier to its rows: trial passes show how it takes them, and which of its outputs are the scores."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedminimax.errors import InputError, describe
from fedminimax.models import made_up
from fedminimax.models.adapters import (
    AsIntegers,
    FittingOutput,
    InPrecision,
    conversions_of,
    give_one_output,
    note_conversion,
    take_named,
)
from fedminimax.models.copying import deep_copy
from fedminimax.models.false_warnings import without_gradients
from fedminimax.models.input_scaling import Scales
from fedminimax.models.modes import start_training
from fedminimax.models.trials import as_input, trial_outputs
from fedminimax.utils.inputs import PACKED, Part
from fedminimax.utils.randomness import borrowed_generators


class Form(NamedTuple):
    """What a network is given, and what its outputs mean."""

    # Of several named inputs.
    parts: Sequence[Part] = ()
    # Whether inputs that come as floats are all whole numbers, which a network may want as tokens.
    are_whole: Callable[[], bool] = lambda: False
    several_labels: bool = False
    are_logits: bool = True
    # Whether the examples rest on no data, so that other made-up rows would serve as well.
    are_made_up: bool = False
    # What the network does first to its rows, if anything.
    scales: Scales = ()


class RejectedRowsError(InputError):
    """A network has failed on its trial rows."""


@dataclass(frozen=True)
class Fitting:
    network: nn.Module
    # As messages call it.
    name: str
    is_own: bool
    classes: int
    form: Form

    def on(self, examples: Tensor) -> Tensor:
        """Give the network the adapters that it needs. Returns the rows that it has accepted."""
        if self.form.parts:
            take_named(self.network, self.form.parts, takes_only_these=True)
        elif not examples.is_floating_point():
            self.network.register_forward_pre_hook(AsIntegers())
        examples, first = self._first_accepted(examples)
        outputs = [first, *self._in_training(examples)] if self.is_own and isinstance(first, Tensor) else [first]
        if several := [each for each in outputs if not isinstance(each, Tensor)]:
            give_one_output(self.network, several[0], partial(self._fits, rows=len(examples), exactly=True), self.name)
        if not self._fits(scores := self._try_on(examples), len(examples)):
            raise InputError(
                f"{self.name} must give a tensor of shape ({len(examples)}, {self.classes}) for {len(examples)} "
                f"samples, and gives {tuple(scores.shape)}. End it with a layer of `outputs` units."
            )
        return examples

    def without_rows(self, input_type: str | None) -> None:
        """Finish what `on` began, for a trained network that has rejected all rows. Its file gives `input_type`."""
        if input_type and "inputs" not in conversions_of(self.network):
            self.network.register_forward_pre_hook(_converting_to(getattr(torch, input_type)))
        if not isinstance(self.network, torch.jit.ScriptModule):  # It takes no hooks.
            scores = FittingOutput(partial(self._fits, exactly=True), self.name)
            self.network.register_forward_hook(scores, with_kwargs=True)

    def _first_accepted(self, examples: Tensor) -> tuple[Tensor, Any]:
        """Return the rows, and the network's outputs on them in evaluation."""
        may_choose = self.is_own and self.form.are_made_up
        errors = []
        for rows in made_up.candidates(self.network, examples, self.form.parts) if may_choose else [examples]:
            try:
                return rows, self._try_on(rows)
            except RejectedRowsError as error:
                errors.append(error)
            if self.is_own and rows.is_floating_point() and (outputs := self._in_another_type(rows)):
                return rows, outputs[0]
        raise errors[0]

    def _in_another_type(self, examples: Tensor) -> list[Any]:
        """Return the output of a network that fails on floats as they come, if it takes them converted from here on."""
        precisions = dict.fromkeys(weight.dtype for weight in self.network.parameters() if weight.is_floating_point())
        dtypes = list(precisions) if len(precisions) > 1 else []
        if self.form.are_whole():
            dtypes.append(torch.int64)
        for dtype in dtypes:
            hook = self.network.register_forward_pre_hook(_converting_to(dtype))
            with suppress(RejectedRowsError):
                outputs = self._try_on(examples)
                note_conversion(self.network, inputs=str(dtype).removeprefix("torch."))
                return [outputs]
            hook.remove()
        return []

    def _in_training(self, examples: Tensor) -> list[Any]:
        """Return the output in training mode, if there is one. Some networks then add those of inner heads."""
        rows = as_input(self.network, examples)
        with suppress(Exception), without_gradients(), borrowed_generators(0, rows.device):
            return [deep_copy(self.network)(rows)]  # On a copy, since a pass in training leaves traces.
        return []

    def _fits(self, scores: Tensor, rows: int, exactly: bool = False) -> bool:
        if scores.dim() not in (1, 2) or len(scores) != rows:
            return False
        width = scores.shape[1] if scores.dim() == 2 else 1
        if width == self.classes:
            return True
        is_wide_enough = width > self.classes or (width, self.classes) == (1, 2)
        return self.form.are_logits and is_wide_enough and not (exactly and width > 1)

    def _try_on(self, examples: Tensor) -> Any:
        return try_on(self.network, self.name, examples, self.is_own and self.form.are_made_up)


def try_on(network: nn.Module, name: str, examples: Tensor, are_made_up: bool = False) -> Any:
    """Return the network's outputs in evaluation mode."""
    if not any(weight.requires_grad for weight in network.parameters()):
        raise InputError(f"{name} has no parameter to train. Unfreeze one.")
    start_training(network)
    try:
        return trial_outputs(network, examples)
    except Exception as error:
        given = "the named inputs" if examples.dtype == PACKED else f"samples of shape {tuple(examples.shape[1:])}"
        fixes = f"{_usual_fix(examples, error)}. {made_up.ADVICE}" if are_made_up else _usual_fix(examples, error)
        raise RejectedRowsError(f"{name} fails on {given} with {describe(error)}. {fixes}.") from error


def _usual_fix(examples: Tensor, error: Exception) -> str:
    if examples.is_floating_point():
        return "Size its layers from input_shape, and expect floats"
    if examples.dtype != PACKED:
        return "They are integers, as you gave them. Give floats if it needs those"
    if isinstance(error, TypeError):
        return "Let its forward method take them by their names"
    return "Check that their names, shapes and values are those that it expects"


def _converting_to(dtype: torch.dtype) -> AsIntegers | InPrecision:
    return InPrecision(dtype) if dtype.is_floating_point else AsIntegers()
