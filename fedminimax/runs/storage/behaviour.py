"""A user's classifier is rebuilt from their code or module. Its outputs on made-up rows tell if it is the same one."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fedminimax.config import Config, stored
from fedminimax.config.code_digests import digests_of, is_own
from fedminimax.errors import InputError
from fedminimax.models.outputs import probe
from fedminimax.tasks import Task
from fedminimax.utils.randomness import exact_kernels

PROBED_OUTPUTS = 16
# The share by which edited code may change the outputs.
AGREEMENT = 0.01
# What another device's rounding may do to outputs of size 1, in full precision and in half precision or int8.
ROUNDING, COARSE_ROUNDING = 2e-5, 0.05


def behaviour_of(task: Task) -> dict[str, Any]:
    """Return the facts for a model file. They rest on no row."""
    if is_own(task.config.model) and task.model in task.classifiers:
        with suppress(Exception):  # The model may insist on inputs of some form.
            outputs, again = (_outputs(task.model, task.dataset.train.shape, passes) for passes in (1, 2))
            facts: dict[str, Any] = {"code": digests_of(task.config, ["model"]), "outputs": outputs.tolist()}
            # A network that draws random numbers or keeps state in evaluation need not give these outputs again.
            if torch.allclose(outputs, again, ROUNDING, ROUNDING):
                facts["rounding"] = _rounding(task.model, task.config)
            return {"behaviour": facts}
    return {}


def check_behaviour(network: nn.Module, config: Config, facts: dict[str, Any], run: object, is_handed: bool) -> None:
    """Refuse other outputs, if the code has changed or the model `is_handed` to load. Edits for export do no harm."""
    saved = facts.get("behaviour", {})
    is_edited = saved and saved["code"] != digests_of(config, ["model"])
    is_compared = is_handed and "rounding" in saved
    if not (is_edited or is_compared):
        return
    then, now = torch.tensor(saved["outputs"], dtype=torch.float64), _outputs(network, tuple(facts["input_shape"]))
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


def _outputs(network: nn.Module, shape: tuple[int, ...], passes: int = 1) -> Tensor:
    with exact_kernels():
        return probe(network, shape, passes)[:, :PROBED_OUTPUTS].nan_to_num()


def _rounding(network: nn.Module, config: Config) -> float:
    is_half = any(weight.is_floating_point() and weight.element_size() < 4 for weight in network.parameters())
    return COARSE_ROUNDING if is_half or config.quantize == "int8" else ROUNDING
