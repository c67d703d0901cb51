"""Opening a finished run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from fedminimax.config import Config, stored
from fedminimax.config.settings import SETTINGS
from fedminimax.errors import InputError, describe
from fedminimax.models.building import build_gan
from fedminimax.models.sampler import Sampler
from fedminimax.randomness import borrowed_generators
from fedminimax.runs.folder import FORMAT, holds_a_run

# Rebuilding a generator needs no more, so it works where the run's data is gone.
MODEL_SETTINGS = ("task", "model", "model_args", "loss", "width", "latent_size", "conditional")


@dataclass(frozen=True)
class SavedGan:
    settings: dict[str, Any]
    image_shape: tuple[int, ...]
    sampler: Sampler


def open_gan(folder: Path, device: torch.device) -> SavedGan:
    if not holds_a_run(folder):
        raise InputError(f"{folder} is not a run folder. Give the folder that training printed.")
    settings = stored.read(folder / "config.toml", SETTINGS)
    if settings.get("task") != "gan":
        raise InputError(f"{folder} trained --task {settings.get('task')}, and has no generator. Give a GAN's run.")
    weights, data = _read_model(folder / "model.safetensors")
    config = Config(**{name: settings[name] for name in MODEL_SETTINGS if name in settings})
    shape, class_sizes = tuple(data["input_shape"]), tuple(data["class_sizes"]) if config.conditional else ()
    with borrowed_generators(0, device):
        pair = build_gan(config, shape, len(class_sizes))
    try:
        pair.load_state_dict(weights)
    except RuntimeError:
        raise InputError(f"{folder}'s weights do not fit --model {config.model}. Restore its code as it was.") from None
    return SavedGan(
        settings, shape, Sampler(pair.get_submodule("generator").to(device).eval(), config.latent_size, class_sizes)
    )


def _read_model(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    if not path.exists():
        raise InputError(f"{path.parent} has no {path.name}. A run writes it when it finishes.")
    try:
        with safe_open(path, "pt") as file:
            data = json.loads((file.metadata() or {})["fedminimax"])
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged ({describe(error)}). Copy it again.") from None
    if data["format"] > FORMAT:
        raise InputError(f"{path} has format {data['format']}, and this release reads {FORMAT}. Upgrade fedminimax.")
    return weights, data
