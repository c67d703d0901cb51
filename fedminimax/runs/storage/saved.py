"""A trained model's file. Opening it takes the run's settings, and none of its data."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fedminimax.config import Config, migrations, stored
from fedminimax.config.code_digests import digests_of, is_own
from fedminimax.config.data_kinds import AT_SITES
from fedminimax.config.model_files import BEST, model_of
from fedminimax.config.settings import SETTINGS
from fedminimax.errors import InputError, describe
from fedminimax.models.building import ModelSpec, build_classifier, build_gan
from fedminimax.models.outputs import probe
from fedminimax.models.sampler import Sampler
from fedminimax.runs.storage.folder import holds_a_run
from fedminimax.runs.storage.resume import status_of
from fedminimax.tasks import Task
from fedminimax.tasks.two_classes import MULTILABEL_FORMAT
from fedminimax.utils.randomness import borrowed_generators

# Rebuilding a network needs no more, so it works where the run's data is gone.
MODEL_SETTINGS = (
    *("model", "model_output", "loss", "quantize", "batch_norm"),
    *("width", "latent_size", "conditional", "r1", "r2", "spectral_norm"),
)
PROBED_OUTPUTS = 16
# Loose enough for another device's rounding.
AGREEMENT = 0.01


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
    _check_there(path)
    weights, facts = read_model_file(path)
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
    if _behaves_otherwise(network, config, facts):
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
        " ".join(_caveats(path, facts)),
        multilabel,
        facts.get("collapse", ""),
    )


def _caveats(path: Path, facts: dict[str, Any]) -> Iterator[str]:
    status, round = status_of(path.parent), facts["round"]
    if path.stem == "model" and round < status.get("round", 0):
        yield f"{path} is from round {round}, and the run has gone on to {status['round']} without finishing."
    if collapse := facts.get("collapse"):
        yield collapse
    elif status.get("state") == "collapsed":
        yield f"{path.parent} collapsed later on, and this is its model of round {round}."
    if shortfall := facts.get("shortfall"):
        yield shortfall


def _multilabel(saved: dict[str, Any], path: Path) -> dict[str, SavedDecision | None]:
    if saved["format"] > MULTILABEL_FORMAT:
        raise InputError(f"{path} holds its labels in a way that this release does not read. Upgrade fedminimax.")
    return {name: fitted and SavedDecision([name], **fitted) for name, fitted in saved["labels"].items()}


def _model_config(settings: dict[str, Any], path: Path) -> Config:
    try:
        return Config(**{name: settings[name] for name in MODEL_SETTINGS if name in settings})
    except InputError as error:
        raise InputError(f"{path.with_name('config.toml')}: {error}") from None


def _check_there(path: Path) -> None:
    if not path.exists() and (fold := path.with_name("fold-1")).is_dir():
        raise InputError(f"{path.parent} is a cross-validation, with a model for each fold. Give one, such as {fold}.")
    if not path.exists():
        when = "if its validation rows can be scored" if path.stem == "best" else "when it finishes"
        best = f" Its best so far is {path.with_name(BEST)}." if path.with_name(BEST).exists() else ""
        raise InputError(f"{path.parent} has no {path.name}. A run writes it {when}.{best}")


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
        "input_dtype": str(dataset.train.dtype).removeprefix("torch."),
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


def _behaves_otherwise(network: nn.Module, config: Config, facts: dict[str, Any]) -> bool:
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
