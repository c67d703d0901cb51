"""A trained model's file. Opening it takes the run's settings, and none of its data."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fedminimax.config import Config, migrations, stored
from fedminimax.config.catalog import TASKS
from fedminimax.config.code_digests import is_own
from fedminimax.config.data_kinds import AT_SITES
from fedminimax.config.model_files import BEST, LAST, OWN_THRESHOLD, PERSONAL, model_of
from fedminimax.config.privacy import PRIVATE
from fedminimax.config.roles import Role
from fedminimax.config.settings import SETTINGS, with_role
from fedminimax.config.user_code import load_class
from fedminimax.data import Dataset, Samples
from fedminimax.data.dataset import TargetScaling
from fedminimax.errors import InputError, OneClassError, describe, suggestion
from fedminimax.models.adapters import conversions_of, take_named, under_keys_of
from fedminimax.models.building import ModelSpec, build_gan, rebuild_classifier
from fedminimax.models.codebook import Codebook
from fedminimax.models.copying import deep_copy
from fedminimax.models.false_warnings import without_gradients
from fedminimax.models.fitting import Form
from fedminimax.models.frozen_base import Base
from fedminimax.models.input_scaling import has_scaling
from fedminimax.models.made_up import candidates
from fedminimax.models.modes import Modes, overrides_train
from fedminimax.models.row_sampler import RowSampler
from fedminimax.models.sampler import ArraySampler, Sampler
from fedminimax.models.trials import as_input
from fedminimax.runs.storage.behaviour import behaviour_of, check_behaviour
from fedminimax.runs.storage.folder import holds_a_run
from fedminimax.runs.storage.resume import status_of
from fedminimax.runs.storage.training_shares import Shares, shares_in
from fedminimax.tasks import Task
from fedminimax.tasks.label_kinds import FINDINGS_FORMAT
from fedminimax.utils.inputs import Part
from fedminimax.utils.randomness import borrowed_generators

# These name files or code that may be gone.
NOT_FOR_REBUILDING = set(with_role(Role.CODE | Role.ROWS | Role.WEIGHTS)) - {"task", "model"}
# A file has the lowest format that can hold it, so that as many releases as possible can read it.
WHOLE_FORMAT, WITHOUT_BASE_FORMAT, SCALING_FORMAT, ROWS_FORMAT = 1, 2, 3, 4
_SHARES: WeakKeyDictionary[Task, Shares] = WeakKeyDictionary()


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
    sampler: Sampler | RowSampler | None
    # What the user should know before relying on it.
    warning: str
    # Where the network has a logit for each of several labels, their names and decisions.
    multilabel: dict[str, SavedDecision | None] | None = None
    # How it had collapsed or blown up when it was saved, if it had.
    collapse: str = ""
    # Where a row has several named inputs.
    input_parts: tuple[Part, ...] = ()
    # Of a regression: the `mean` and `deviation` that take its outputs to the targets' units.
    targets: dict[str, list[float]] | None = None
    # Whose own model it is. `path` is then the shared one, which has the rest of its weights.
    client: str | None = None
    # The same two of a task that has learnt a number in its own way, and whose outputs they may not concern.
    target_scaling: dict[str, list[float]] | None = None
    # Whether its calibration and threshold are those of a site, in the place of the study's.
    has_own_threshold: bool = False

    def generator(self) -> Sampler | RowSampler:
        if self.sampler is None:
            run, task = self.path.parent, self.settings["task"]
            raise InputError(f"{run} trained --task {task}, and has no generator. Give a GAN's run.")
        return self.sampler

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
    """Open a generator of images."""
    model = open_model(run, device)
    sampler = model.generator()
    if isinstance(sampler, RowSampler | ArraySampler):
        raise InputError(f"{run} generates no images. Its scores are in its report.json and on its card.")
    return SavedGan(model.settings, sampler)


def open_model(run: Path, device: torch.device, client: str | None = None, **code: Any) -> SavedModel:
    """`code` is the `model` or the `task`, where the one that the settings name cannot be imported.

    A site's folder stands for that site's own model if it has one, and else for the shared one as calibrated there.
    """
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
    settings |= {name: part for name, part in code.items() if part is not None}
    own: dict[str, Tensor] = {}
    if client is None and run.is_dir() and own_models_in(run):
        client = status_of(run).get("site")
    if client is not None:
        own, own_facts = _model_of_client(client, path.parent)
        weights, facts = read_model_file(path.with_name(LAST))
        if own_facts["round"] != facts["round"]:
            raise InputError(f"{run} has gone on since it saved its clients' models. Let it finish.")
        facts = _without_calibration(facts) | own_facts
    own_threshold = _own_threshold(run, facts["round"]) if client is None and run.is_dir() else {}
    is_handed = code.get("model") is not None
    model = _built(run, path, settings, weights, facts | own_threshold, device, is_handed, own)
    caveats = []
    if own and settings.get("dp", "none") != "none":
        caveats.append(f"ε does not cover the model of client {client}, which is for that client alone.")
    if own_threshold and settings.get("dp", "none") != "none":
        caveats.append(f"ε does not cover this site's own calibration. To share a model, use {path}.")
    if own and "correction" in facts:
        caveats.append(f"the run's limits were set for its shared model, and may not hold for that of {client}.")
    warning = " ".join(filter(None, [model.warning, *caveats]))
    return replace(model, warning=warning, client=client, has_own_threshold=bool(own_threshold))


def open_file(path: Path, settings: dict[str, Any], device: torch.device) -> SavedModel:
    """Open a model file that has come without its run's folder, but with these of its settings."""
    return _built(path, path, settings, *read_model_file(path), device, is_handed=False, own={})


def _built(
    run: Path,
    path: Path,
    settings: dict[str, Any],
    weights: dict[str, Tensor],
    facts: dict[str, Any],
    device: torch.device,
    is_handed: bool,
    own: dict[str, Tensor],
) -> SavedModel:
    """`own` are a client's weights. If the model `is_handed` over, it is not the code that the settings named."""
    config = _model_config(settings, path)
    shape, classes = tuple(facts["input_shape"]), tuple(facts["classes"])
    parts = tuple(Part(name, dtype, tuple(shape)) for name, dtype, shape in facts.get("input_parts", ()))
    outcomes = facts["outcomes"] or len(classes)
    with borrowed_generators(0, device):
        network, sampler = _rebuilt(settings, config, facts, parts, device)
        if is_own(config.model):
            _warm_up(network, facts, parts)
    network.train()  # A module that was handed over in evaluation mode may have merged its adapters.
    if "base" in facts:
        weights |= Base(**facts["base"]).weights(network.state_dict(), path)
    if not facts.get("unmerged"):
        network.eval()  # The file has the weights as they are in evaluation, so nothing is to be merged into them.
    _load(network, weights, config, run)
    check_behaviour(network.to(device), _made_up_rows(facts, parts), config, facts, run, is_handed)
    if own:
        _load(network, weights | own, config, run)
    network.eval()
    decision = SavedDecision(**facts["decision"]) if facts.get("decision") else None
    multilabel = _multilabel(facts["findings"], path) if "findings" in facts else None
    return SavedModel(
        path,
        {name: stored.plain(value) for name, value in settings.items()},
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
        parts,
        facts.get("targets"),
        target_scaling=facts.get("target_scaling"),
    )


def _warm_up(network: nn.Module, facts: dict[str, Any], parts: tuple[Part, ...]) -> None:
    """A layer that initialises itself in its first pass must do so before it gets its weights."""
    modes = Modes(network)
    modes.evaluate()
    for rows in candidates(network, _made_up_rows(facts, parts).values, parts):
        with suppress(Exception), without_gradients():  # A network may take no such rows.
            network(as_input(network, rows))
            break
    modes.restore()


def _made_up_rows(facts: dict[str, Any], parts: tuple[Part, ...]) -> Samples:
    rows = torch.zeros(2, *facts["input_shape"], dtype=getattr(torch, facts["input_dtype"]))
    return Samples(rows, torch.zeros(2, dtype=torch.int64), parts=parts).probes()


def _load(network: nn.Module, weights: dict[str, Tensor], config: Config, run: Path) -> None:
    state = network.state_dict()
    # A module's extra state is no tensor, so it was not saved.
    extra = {name: value for name, value in state.items() if not isinstance(value, Tensor)}
    try:
        network.load_state_dict(under_keys_of(state, weights) | extra)
    except RuntimeError:
        raise InputError(
            f"{run}'s weights do not fit --model {stored.plain(config.model)}. Restore its code as it was."
        ) from None


def _rebuilt(
    settings: dict[str, Any], config: Config, facts: dict[str, Any], parts: tuple[Part, ...], device: torch.device
) -> tuple[nn.Module, Sampler | RowSampler | None]:
    """Its weights mean nothing, but for a base that the user's own code or module brings."""
    task, shape = settings["task"], tuple(facts["input_shape"])
    kind = settings.get("base_task", "") if is_own(task) else task
    # Given to Config, the arguments would be mixed with those of the default dataset's recipe.
    spec = ModelSpec.of(config, task=task, task_kind=kind, model_args=settings.get("model_args", {}))
    examples, scales = _made_up_rows(facts, parts), facts.get("input_scaling", ())
    if facts.get("generates") == "table":
        rows = RowSampler.built(spec, Codebook(facts["encoding"], device))
        return rows.model, rows
    # Only a task that trains a GAN uses, and so stores, a latent size.
    if "latent_size" in settings:
        class_sizes = tuple(facts["class_sizes"]) if config.conditional else ()
        network = build_gan(spec, shape, len(class_sizes))
        drawing = (network.get_submodule("generator"), config.latent_size, class_sizes)
        if moments := facts.get("moments"):
            return network, ArraySampler(*drawing, tuple(moments["means"]), tuple(moments["deviations"]))
        return network, Sampler(*drawing)
    if facts["outcomes"]:
        are_logits = "targets" not in facts
        form = Form(parts, lambda: True, "findings" in facts, are_logits, are_made_up=True, scales=scales)
        # A network whose outputs on made-up rows were saved has accepted such rows, and must do so again.
        may_reject = is_own(config.model) and "behaviour" not in facts
        conversions = facts.get("conversions", {})
        return rebuild_classifier(spec, examples.values, facts["outcomes"], form, conversions, may_reject), None
    if isinstance(config.model, nn.Module):
        network = deep_copy(config.model)
    else:
        network = _own_tasks_model(settings, Dataset(examples, examples, tuple(facts["classes"]), input_scaling=scales))
    if scales and not has_scaling(network):
        raise InputError("the run's network scales its inputs, and this one does not. Give load its task, as task=.")
    if parts:
        take_named(network, parts, takes_only_these=False)
    return network, None


def rebuilt_task(settings: dict[str, Any], stand_in: Dataset) -> Task:
    """Build a run's task again, on made-up rows."""
    own = {name: value for name, value in settings.items() if name not in NOT_FOR_REBUILDING}
    config = Config(task=own.pop("task")).settled(**own)
    if config.dp != "none":  # As when the run built it.
        stand_in = stand_in.with_stand_ins()
    return load_class(TASKS, config.task, Task)(config, stand_in, **config.task_args)


def _own_tasks_model(settings: dict[str, Any], stand_in: Dataset) -> nn.Module:
    kind = load_class(TASKS, Config(task=settings["task"]).task, Task)
    try:
        return rebuilt_task(settings, stand_in).model
    except Exception as error:
        raise InputError(
            f"{kind.__name__} cannot build its model without the data ({describe(error)}). From Python, give a module "
            "like it to load, as model=."
        ) from error


def own_models_in(run: Path) -> Path | None:
    """Return the file of the clients' own models, if there is one that can be read. Under --dp it is private."""
    return next(filter(os.path.exists, (run / PERSONAL, run / PRIVATE / PERSONAL)), None)


def _own_threshold(run: Path, round: int) -> dict[str, Any]:
    """Return the facts by which a site has calibrated the model of this round. Under --dp they are private."""
    path = next(filter(os.path.exists, (run / OWN_THRESHOLD, run / PRIVATE / OWN_THRESHOLD)), None)
    if not path:
        return {}
    try:
        facts = migrations.OWN_THRESHOLD.read(json.loads(path.read_bytes()), path)
        return facts if facts["round"] == round else {}
    except (OSError, ValueError, TypeError, KeyError):
        raise InputError(f"{path} is damaged. Restore it, or give {run / LAST} for the study's threshold.") from None


def _model_of_client(client: str, run: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the weights that are the client's own, and their round and any calibration as a model file has those."""
    file = own_models_in(run)
    if not file:
        raise InputError(
            f"{run} has no {PERSONAL}. A run with --personal or --fine-tune-steps writes it last, and under --dp into "
            f"{PRIVATE}/. In a study, each site has its own."
        )
    tensors, facts = read_model_file(file, migrations.PERSONAL_MODELS)
    names = facts["clients"]
    if client not in names:
        raise InputError(f"the run has no client {client!r}.{suggestion(client, names[:1000])} See personal.csv.")
    place = names.index(client)
    own_facts = facts["own_facts"][place] if "own_facts" in facts else {}
    return {name: rows[place] for name, rows in tensors.items()}, {**own_facts, "round": facts["round"]}


def _without_calibration(facts: dict[str, Any]) -> dict[str, Any]:
    """Return the shared model's facts without its calibration and its verdict, which hold for no other weights."""
    kept = {name: value for name, value in facts.items() if name not in ("decision", "shortfall")}
    if "findings" in facts:
        kept["findings"] = facts["findings"] | {"labels": dict.fromkeys(facts["findings"]["labels"])}
    return kept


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
    if saved["format"] > FINDINGS_FORMAT:
        raise InputError(f"{path} holds its labels in a way that this release does not read. Upgrade fedminimax.")
    return {name: fitted and SavedDecision([name], **fitted) for name, fitted in saved["labels"].items()}


def _model_config(settings: dict[str, Any], path: Path) -> Config:
    """Return only the settings that rebuild the network, which works where the run's data is gone."""
    try:
        return Config(**{name: settings[name] for name in with_role(Role.NETWORK) if name in settings})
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
    base = task.network_builder.tuning.base_of(task.model)
    weights = {name: x for name, x in task.model.state_dict().items() if not (base and name in base.keys)}
    # Copies, because safetensors refuses tied weights.
    tensors = {name: x.cpu().contiguous().clone() for name, x in weights.items() if isinstance(x, Tensor)}
    # With these the model can be rebuilt and used where the data is not at hand.
    dataset = task.dataset
    is_withheld = dataset.noisy_counts or task.config.dataset in AT_SITES
    scales = task.network_builder.scales if has_scaling(task.model) else ()
    data = {
        "format": SCALING_FORMAT if scales else WITHOUT_BASE_FORMAT if base else WHOLE_FORMAT,
        "input_shape": dataset.train.shape,
        "input_dtype": str(dataset.train.dtype).removeprefix("torch."),
        # Of several labels, the classes are the combinations that occur, however rare.
        "classes": list(dataset.multilabel) if dataset.multilabel and is_withheld else dataset.classes,
        # Only a conditional generator has any, among its task's facts.
        "class_sizes": (),
        "outcomes": task.network_builder.classifiers.get(task.model),
        "encoding": dataset.encoding,
    }
    data |= {"input_scaling": scales} if scales else {}
    if not is_withheld and task.config.dp == "none" and (shares := _shares_of(task)):
        data["shares"] = shares
    data |= {"input_parts": dataset.train.parts} if dataset.train.parts else {}
    if scaling := task.output_scaling:
        data["targets"] = _as_lists(scaling)
    elif task.label_kind == "number" and dataset.has_targets:
        with suppress(OneClassError):  # A task that needs a deviation has been refused already.
            data["target_scaling"] = _as_lists(dataset.target_scaling())
    data |= {"base": base._asdict()} if base else {}
    if task.correction.found:
        data["correction"] = {name: x.tolist() for name, x in task.correction.found.items()}
    data |= {"unmerged": True} if any(map(overrides_train, task.model.modules())) else {}
    data |= {"conversions": conversions} if (conversions := conversions_of(task.model)) else {}
    data |= behaviour_of(task)
    data |= {"format": ROWS_FORMAT} if "generates" in facts else {}
    # Loaders expect "format" to name the framework.
    return safetensors.torch.save(tensors, {"format": "pt", "fedminimax": json.dumps(data | facts)})


def _shares_of(task: Task) -> Shares:
    """They take a pass over the training rows, and a run saves many models."""
    if task not in _SHARES:
        _SHARES[task] = shares_in(task.dataset)
    return _SHARES[task]


def _as_lists(scaling: TargetScaling) -> dict[str, list[float]]:
    return {"mean": scaling.mean.tolist(), "deviation": scaling.deviation.tolist()}


def correction_in(facts: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return what the task's correction had found when the model was saved."""
    return {name: torch.from_numpy(np.array(values)) for name, values in facts.get("correction", {}).items()}


def read_model_file(path: Path, kind: migrations.Format = migrations.MODEL) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The weights that the file holds, which may lack a frozen base, and the facts that were saved with them."""
    try:
        with safe_open(path, "pt") as file:
            facts = json.loads((file.metadata() or {})["fedminimax"])
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged ({describe(error)}). Copy it again.") from None
    kind.check(facts["format"], path)
    return weights, facts
