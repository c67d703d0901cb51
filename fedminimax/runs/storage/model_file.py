"""A trained network as a file."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fedminimax.config import Config, migrations
from fedminimax.config.code_digests import digests_of, is_own
from fedminimax.config.data_kinds import AT_SITES
from fedminimax.errors import InputError, describe
from fedminimax.models.outputs import probe
from fedminimax.tasks import Task

PROBED_OUTPUTS = 16
# Loose enough for another device's rounding.
AGREEMENT = 0.01


def model_file(task: Task, facts: dict[str, Any]) -> bytes:
    # Copies, because safetensors refuses tied weights.
    weights = task.model.state_dict().items()
    tensors = {name: x.cpu().contiguous().clone() for name, x in weights if isinstance(x, Tensor)}
    # With these the model can be rebuilt and used where the data is not at hand.
    dataset = task.dataset
    is_withheld = dataset.noisy_counts or task.config.dataset in AT_SITES
    data = {
        "format": migrations.MODEL.number,
        "input_shape": dataset.train.shape,
        "input_dtype": str(dataset.train.values.dtype).removeprefix("torch."),
        # Of several labels, the classes are the combinations that occur, however rare.
        "classes": list(dataset.multilabel) if dataset.multilabel and is_withheld else dataset.classes,
        "class_sizes": dataset.class_sizes() if task.config.conditional else (),
        "outcomes": task.classifiers.get(task.model),
        "encoding": dataset.encoding,
    }
    data |= _behaviour(task)
    # Loaders expect "format" to name the framework.
    return safetensors.torch.save(tensors, {"format": "pt", "fedminimax": json.dumps(data | facts)})


def _behaviour(task: Task) -> dict[str, Any]:
    """Of a user's classifier, which is rebuilt from code that may have been edited since. It rests on no row."""
    if is_own(task.config.model) and task.model in task.classifiers:
        with suppress(Exception):  # The model may insist on inputs of some form.
            outputs = probe(task.model, task.dataset.train.shape)[:, :PROBED_OUTPUTS].nan_to_num()
            return {"behaviour": {"code": digests_of(task.config, ["model"]), "outputs": outputs.tolist()}}
    return {}


def behaves_otherwise(network: nn.Module, config: Config, facts: dict[str, Any]) -> bool:
    """Whether its code has changed, and its outputs with it. Other edits, such as for export, do no harm."""
    if "behaviour" not in facts or facts["behaviour"]["code"] == digests_of(config, ["model"]):
        return False
    then = torch.tensor(facts["behaviour"]["outputs"], dtype=torch.float64)
    now = probe(network, tuple(facts["input_shape"]))[:, :PROBED_OUTPUTS].nan_to_num()
    return now.shape != then.shape or bool((now - then).norm() > AGREEMENT * then.norm() + 1e-6)


def read_model_file(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The weights, and the facts that were saved with them."""
    try:
        with safe_open(path, "pt") as file:
            facts = json.loads((file.metadata() or {})["fedminimax"])
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged ({describe(error)}). Copy it again.") from None
    migrations.MODEL.check(facts["format"], path)
    return weights, facts
