"""A trained network as a file."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedminimax.errors import InputError, check_format, describe
from fedminimax.runs.logged import FORMAT
from fedminimax.tasks import Task


def model_file(task: Task, facts: dict[str, Any]) -> bytes:
    # Copies, because safetensors refuses tied weights.
    weights = task.model.state_dict().items()
    tensors = {name: x.cpu().contiguous().clone() for name, x in weights if isinstance(x, Tensor)}
    # With these the model can be rebuilt and used where the data is not at hand.
    dataset = task.dataset
    data = {
        "format": FORMAT,
        "input_shape": dataset.train.shape,
        "input_dtype": str(dataset.train.values.dtype).removeprefix("torch."),
        "classes": dataset.classes,
        "class_sizes": dataset.class_sizes() if task.config.conditional else (),
        "outcomes": task.classifiers.get(task.model),
        "encoding": dataset.encoding,
    }
    # Loaders expect "format" to name the framework.
    return safetensors.torch.save(tensors, {"format": "pt", "fedminimax": json.dumps(data | facts)})


def read_model_file(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The weights, and the facts that were saved with them."""
    try:
        with safe_open(path, "pt") as file:
            facts = json.loads((file.metadata() or {})["fedminimax"])
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged ({describe(error)}). Copy it again.") from None
    check_format(path, facts["format"], FORMAT)
    return weights, facts
