"""A user's classifier is rebuilt from their code or module. Its outputs on made-up rows tell if it is the same one."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fedminimax.config import Config, stored
from fedminimax.config.code_digests import digests_of, is_own
from fedminimax.data import Samples
from fedminimax.errors import InputError
from fedminimax.models.made_up import sentences
from fedminimax.models.outputs import probe
from fedminimax.tasks import Task
from fedminimax.utils.inputs import ramps
from fedminimax.utils.randomness import exact_kernels

PROBED_OUTPUTS = 16
USUAL_INPUTS = "ramps"
# The share by which edited code may change the outputs.
AGREEMENT = 0.01
# What another device's rounding may do to outputs of size 1, in full precision and in half precision or int8.
ROUNDING, COARSE_ROUNDING = 2e-5, 0.05


def behaviour_of(task: Task) -> dict[str, Any]:
    """Return the facts for a model file. They rest on no row."""
    if not (is_own(task.config.model) and task.model in task.network_builder.classifiers):
        return {}
    for kind, inputs in _made_up_inputs(task.model, task.dataset.train.probes()).items():
        with suppress(Exception):  # The model may insist on inputs of some form.
            outputs, again = (_outputs(task.model, inputs, passes) for passes in (1, 2))
            facts: dict[str, Any] = {"code": digests_of(task.config, ["model"]), "outputs": outputs.tolist()}
            facts |= {} if kind == USUAL_INPUTS else {"inputs": kind}
            # A network that draws random numbers or keeps state in evaluation need not give these outputs again.
            if torch.allclose(outputs, again, ROUNDING, ROUNDING):
                facts["rounding"] = _rounding(task.model, task.config)
            return {"behaviour": facts}
    return {}


def check_behaviour(
    network: nn.Module, probes: Samples, config: Config, facts: dict[str, Any], run: object, is_handed: bool
) -> None:
    """Refuse other outputs, if the code has changed or the model `is_handed` to load. Edits for export do no harm."""
    saved = facts.get("behaviour", {})
    is_edited = saved and saved["code"] != digests_of(config, ["model"])
    is_compared = is_handed and "rounding" in saved
    if not (is_edited or is_compared):
        return
    then, distance = torch.tensor(saved["outputs"], dtype=torch.float64), torch.inf
    with suppress(Exception):  # To reject the rows that it once accepted is to compute something else.
        now = _outputs(network, _made_up_inputs(network, probes)[saved.get("inputs", USUAL_INPUTS)])
        distance = float((now - then).norm()) if now.shape == then.shape else torch.inf
    if is_edited and distance > AGREEMENT * then.norm() + 1e-6:
        raise InputError(
            f"--model {stored.plain(config.model)} now computes something else than {run} trained. Restore its code."
        )
    size = float(then.abs().clamp(min=1).norm())
    if is_compared and distance > max(saved["rounding"], _rounding(network, config)) * size:
        raise InputError(
            f"with the weights of {run}, the model that is given computes something else than the run trained. Build "
            "it as it was for training, in all that its state_dict lacks, such as a LoRA's alpha."
        )


def _made_up_inputs(network: nn.Module, probes: Samples) -> dict[str, Tensor]:
    """A module's own `made_up_inputs` are left out, since the one that is given to `load` may have others."""
    inputs = {USUAL_INPUTS: ramps(probes.shape), "sentences": sentences(network, probes.values, probes.parts)}
    return {kind: rows for kind, rows in inputs.items() if rows is not None}


def _outputs(network: nn.Module, inputs: Tensor, passes: int = 1) -> Tensor:
    with exact_kernels():
        return probe(network, inputs, passes)[:, :PROBED_OUTPUTS].nan_to_num()


def _rounding(network: nn.Module, config: Config) -> float:
    is_half = any(weight.is_floating_point() and weight.element_size() < 4 for weight in network.parameters())
    return COARSE_ROUNDING if is_half or config.quantize == "int8" else ROUNDING
