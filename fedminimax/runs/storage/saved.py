"""Opening a trained model. It takes the run's settings and a model file, and none of its data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedminimax.config import Config, stored
from fedminimax.config.model_files import BEST, model_of
from fedminimax.config.settings import SETTINGS
from fedminimax.errors import InputError
from fedminimax.models.building import ModelSpec, build_classifier, build_gan
from fedminimax.models.sampler import Sampler
from fedminimax.runs.storage.folder import holds_a_run
from fedminimax.runs.storage.model_file import behaves_otherwise, read_model_file
from fedminimax.runs.storage.resume import status_of
from fedminimax.tasks.two_classes import MULTILABEL_FORMAT
from fedminimax.utils.randomness import borrowed_generators

# Rebuilding a network needs no more, so it works where the run's data is gone.
MODEL_SETTINGS = ("model", "model_output", "loss", "quantize", "width", "latent_size", "conditional", "batch_norm")


@dataclass(frozen=True)
class SavedDecision:
    """probability = sigmoid(slope · logit + intercept), and a row is positive from `threshold` up."""

    positive: list[str]
    slope: float
    intercept: float
    threshold: float


@dataclass(frozen=True)
class SavedModel:
    path: Path
    settings: dict[str, Any]
    network: nn.Module
    input_shape: tuple[int, ...]
    classes: tuple[str, ...]
    # How many classes the network tells apart: two where the labels were divided into positive and negative.
    outcomes: int
    input_dtype: str
    # How a file's rows become inputs. Arrays and folders of images need none.
    encoding: dict[str, Any] | None
    decision: SavedDecision | None
    # A GAN's; a classifier has none.
    sampler: Sampler | None
    # What the user should know before relying on it.
    warning: str
    # Where the network has a logit for each of several labels, their names and decisions.
    multilabel: dict[str, SavedDecision | None] | None = None
    # How it had collapsed or blown up when it was saved, if it had.
    collapse: str = ""

    def check_sound(self) -> None:
        if self.collapse:
            raise InputError(f"{self.path} is of no use, since {self.collapse}")


@dataclass(frozen=True)
class SavedGan:
    settings: dict[str, Any]
    sampler: Sampler


def names_a_run(path: Path) -> bool:
    """Whether `path` is a run's folder or one of its model files."""
    return holds_a_run(path.parent if path.suffix == ".safetensors" and not path.is_dir() else path)


def open_gan(run: Path, device: torch.device) -> SavedGan:
    model = open_model(run, device)
    if model.sampler is None:
        raise InputError(f"{run} trained --task {model.settings['task']}, and has no generator. Give a GAN's run.")
    return SavedGan(model.settings, model.sampler)


def open_model(run: Path, device: torch.device) -> SavedModel:
    if not names_a_run(run):
        raise InputError(
            f"{run} is not a run folder, nor a model file in one. Give the folder that training printed, whole."
        )
    path = model_of(run) if run.is_dir() else run
    settings = stored.read(path.with_name("config.toml"), SETTINGS)
    if "model" not in settings:
        raise InputError(f"{run} trained --task {settings.get('task')}, which has no network. Give another run.")
    weights, facts = _read_model(path)
    status = status_of(path.parent)
    if path.stem == "model" and facts["round"] < status.get("round", 0):
        stale = (
            f"{path} is from round {facts['round']}, and the run has gone on to {status['round']} without finishing."
        )
    else:
        stale = ""
    collapse, shortfall = facts.get("collapse", ""), facts.get("shortfall", "")
    later = ""
    if status.get("state") == "collapsed" and not collapse:
        later = f"{path.parent} collapsed later on, and this is its model of round {facts['round']}."
    warning = " ".join(filter(None, [stale, collapse, later, shortfall]))
    config = _model_config(settings, path)
    # Given to Config, the arguments would be mixed with those of the default dataset's recipe.
    spec = ModelSpec.of(config, task=settings["task"], model_args=settings.get("model_args", {}))
    shape, classes = tuple(facts["input_shape"]), tuple(facts["classes"])
    if ":" in settings["task"] and not facts["outcomes"]:
        raise InputError(f"{run}'s task built its own model. Load {path.name} into it with safetensors.")
    outcomes = facts["outcomes"] or len(classes)
    sampler = None
    with borrowed_generators(0, device):
        # Only a task that trains a GAN uses, and so stores, a latent size.
        if "latent_size" in settings:
            class_sizes = tuple(facts["class_sizes"]) if config.conditional else ()
            network = build_gan(spec, shape, len(class_sizes))
            sampler = Sampler(network.get_submodule("generator"), config.latent_size, class_sizes)
        else:
            network = build_classifier(spec, torch.zeros(2, *shape), outcomes, several_labels="findings" in facts)
    # A module's extra state is no tensor, so it was not saved.
    extra = {name: value for name, value in network.state_dict().items() if not isinstance(value, Tensor)}
    try:
        network.load_state_dict(weights | extra)
    except RuntimeError:
        raise InputError(f"{run}'s weights do not fit --model {config.model}. Restore its code as it was.") from None
    network.to(device).eval()
    if behaves_otherwise(network, config, facts):
        raise InputError(f"--model {config.model} now computes something else than {run} trained. Restore its code.")
    decision = SavedDecision(**facts["decision"]) if facts.get("decision") else None
    multilabel = _multilabel(facts["findings"], path) if "findings" in facts else None
    return SavedModel(
        path,
        settings,
        network,
        shape,
        classes,
        outcomes,
        facts["input_dtype"],
        facts["encoding"],
        decision,
        sampler,
        warning,
        multilabel,
        collapse,
    )


def _multilabel(saved: dict[str, Any], path: Path) -> dict[str, SavedDecision | None]:
    if saved["format"] > MULTILABEL_FORMAT:
        raise InputError(f"{path} holds its labels in a way that this release does not read. Upgrade fedminimax.")
    return {name: fitted and SavedDecision([name], **fitted) for name, fitted in saved["labels"].items()}


def _model_config(settings: dict[str, Any], path: Path) -> Config:
    try:
        return Config(**{name: settings[name] for name in MODEL_SETTINGS if name in settings})
    except InputError as error:
        raise InputError(f"{path.with_name('config.toml')}: {error}") from None


def _read_model(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not path.exists() and (fold := path.with_name("fold-1")).is_dir():
        raise InputError(f"{path.parent} is a cross-validation, with a model for each fold. Give one, such as {fold}.")
    if not path.exists():
        when = "if its validation rows can be scored" if path.stem == "best" else "when it finishes"
        best = f" Its best so far is {path.with_name(BEST)}." if path.with_name(BEST).exists() else ""
        raise InputError(f"{path.parent} has no {path.name}. A run writes it {when}.{best}")
    return read_model_file(path)
