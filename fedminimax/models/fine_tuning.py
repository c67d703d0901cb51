"""`--init` and `--freeze`: a network that starts from trained weights."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedminimax.config import migrations
from fedminimax.config.catalog import is_hub_name
from fedminimax.config.specs import Spec
from fedminimax.config.starting import facts_of, inputs_of, scales_in
from fedminimax.errors import InputError, describe, suggestion
from fedminimax.models import hub
from fedminimax.models.adapters import uncompiled_name, under_keys_of
from fedminimax.models.batch_norm import STATISTICS, fix_statistics
from fedminimax.models.ensemble import Ensemble
from fedminimax.models.frozen_base import Base, Pretrained, Weights, frozen_base
from fedminimax.models.input_scaling import has_scaling
from fedminimax.models.trials import layers_called
from fedminimax.utils.digest import digest
from fedminimax.utils.text import some

BACKBONE = "backbone"


@dataclass(frozen=True, kw_only=True)
class TuningSpec(Spec):
    model: str | Callable[..., Any]
    init: str
    freeze: Sequence[str]
    batch_norm: str
    conventions: int


class FineTuning:
    def __init__(self, spec: TuningSpec, encoding: dict[str, Any] | None, labels: Iterable[str]) -> None:
        """`encoding` is that of the data to train on, and `labels` are its labels' names if it has several."""
        self.spec, self._encoding, self._labels = spec, encoding, list(labels)
        self.is_pending = bool(spec.init or spec.freeze)
        # What was done, for the user.
        self.notes: list[str] = []
        # Frozen weights are in no checkpoint, so a resumed run must find the same ones.
        self.digests: list[str] = []
        # The hub model that --init leads to, and the keys of the weights that it has overwritten.
        self._pretrained: Pretrained | None = None
        self._replaced: set[str] = set()
        # Whether the model of --init was held to limits on its rates.
        self.start_had_limits = False
        # The facts of that model, if the network starts as it: with all its weights, on inputs that are encoded alike.
        self.start_as_trained: dict[str, Any] = {}

    def apply(self, network: nn.Module, examples: Tensor | None = None) -> None:
        """A network that comes without examples is no classifier, and has no head."""
        spec, self.is_pending = self.spec, False
        head = self.head_of(network, examples) if examples is not None and (spec.init or spec.freeze) else set()
        if spec.init:
            self._load(network, head)
        if spec.freeze:
            count = freeze(network, spec.freeze, head)
            self.notes.append(f"{count:,} parameters frozen{'' if spec.init else ' as they were initialised'}")

    def head_of(self, network: nn.Module, examples: Tensor) -> set[str]:
        """Return the keys of the last layer with parameters that an input passes through, and of any twin of it."""
        last, layers = _last_layer(network, examples), dict(network.named_modules())
        twins = _classifiers(network) if self.spec.conventions > 1 else ()
        heads = (name for name in next((names for names in twins if last in names), [last]) if name in layers)
        return {key for name in heads for key, _ in layers[name].named_parameters(name, recurse=False)}

    def base_of(self, network: nn.Module) -> Base | None:
        """Return the frozen weights that can be had again, which a model file leaves out."""
        return frozen_base(network, self._pretrained, self._replaced)

    def _load(self, network: nn.Module, head: set[str]) -> None:
        init = self.spec.init
        weights, facts = read_init(init)
        self.start_had_limits = "correction" in facts
        if inputs_of(facts.get("encoding")) != inputs_of(self._encoding) and facts:
            raise InputError(
                f"--init {init} was trained on other columns or categories than this data gives, so its weights would "
                "meet the wrong inputs. Use data with the same ones, or leave --init out."
            )
        if facts.get("input_scaling") and not has_scaling(network):
            raise InputError(
                f"--init {init} scales its inputs, and a network that the task builds by itself does not. Have the "
                "task call self.classifier, or leave --init out."
            )
        own = {key: value for key, value in network.state_dict().items() if isinstance(value, Tensor)}
        base = Base(**facts["base"]) if "base" in facts else None
        kept = base.weights(own, Path(init)) if base else {}
        weights |= kept
        if is_hub_name(init):
            self._pretrained = Pretrained.on_hub(init)
        elif base and base.is_named:
            self._pretrained = Pretrained.on_hub(base.name, base.revision)
        self.digests.append(digest(*(weights[key].double() for key in sorted(weights))))
        self.notes.append(f"from {init if is_hub_name(init) else Path(*Path(init).parts[-2:])}")
        if all(key.startswith("module.") and key not in own for key in weights):  # As DataParallel saves them.
            weights = {key.removeprefix("module."): value for key, value in weights.items()}
        if is_hub_name(self.spec.model) and not facts:
            weights = self._converted(weights, network)
        weights = self._without_leftovers(under_keys_of(own, weights), own)
        self._fit_grey(weights, own)
        name = max(sorted(head), key=lambda key: own[key].dim(), default="")
        reason = name and self._why_a_new_head(name, weights, own, facts)
        if not reason and scales_in(facts.get("encoding")) == scales_in(self._encoding):
            self.start_as_trained = facts
        if reason:
            self.notes.append(
                f"a new head {name.rpartition('.')[0] or name} of shape {tuple(own[name].shape)}, since {reason}"
            )
            # A random head would send noise into the trained layers.
            weights |= {key: torch.zeros_like(own[key]) for key in head}
        self._check(weights, own, facts)
        self._replaced = weights.keys() - under_keys_of(own, kept).keys()
        network.load_state_dict(weights, strict=False)
        if not (facts or is_hub_name(self.spec.model) or self._encoding):
            self.notes.append("the file names no normalisation, so pixels reach it in [−1, 1]")

    def _converted(self, weights: Weights, network: nn.Module) -> Weights:
        init, model = self.spec.init, str(self.spec.model)
        try:
            return hub.in_current_layout(model, weights, network)
        except Exception as error:
            raise InputError(
                f"--init {init} does not fit --model {model}: timm's conversion fails with {describe(error)}. Give the "
                "--model and --model-args that it was trained with."
            ) from error

    def _why_a_new_head(self, key: str, weights: Weights, own: Weights, facts: dict[str, Any]) -> str:
        if key not in weights:
            return "the file has none"
        if weights[key].shape != own[key].shape:
            return f"its shape was {tuple(weights[key].shape)}"
        same_labels = not facts or list(facts.get("findings", {}).get("labels", ())) == self._labels
        return "" if same_labels else "its outputs stood for other labels"

    def _without_leftovers(self, weights: Weights, own: Weights) -> Weights:
        """Drop what int8 training and a replaced BatchNorm leave in a file."""
        spare = ("input_ranges", *(STATISTICS if self.spec.batch_norm == "group" else ()))
        counters = {key: value for key, value in own.items() if key.endswith("num_batches_tracked")}
        return counters | {key: value for key, value in weights.items() if key in own or not key.endswith(spare)}

    def _fit_grey(self, weights: Weights, own: Weights) -> None:
        """On a grey image in all three channels, a filter acts as the sum of its three does on one."""
        first = next((key for key in own if own[key].dim() == 4), "")
        if first in weights and weights[first].shape[1:2] == (3,) and own[first].shape[1] == 1:
            weights[first] = weights[first].sum(1, keepdim=True)
            self.notes.append("grey images stand in for RGB")

    def _check(self, weights: Weights, own: Weights, facts: dict[str, Any]) -> None:
        shared = [key for key in own if key in weights]
        faults = {
            "it lacks {}": [key for key in own if key not in weights],
            "the model has no {}": [key for key in weights if key not in own],
            "the shapes differ in {}": [key for key in shared if weights[key].shape != own[key].shape],
            "it has values that are not finite in {}": [key for key in shared if weights[key].isnan().any()],
        }
        if found := [fault.format(some(keys, 3)) for fault, keys in faults.items() if keys]:
            is_of_images = len(facts.get("input_shape", ())) == 3
            shape = (
                f" It took samples of shape {tuple(facts['input_shape'])}: see --image-size." if is_of_images else ""
            )
            if facts and not Path(self.spec.init).with_name("config.toml").exists():
                shape += " Its run's folder, given as --init, brings those settings."
            model = getattr(self.spec.model, "__name__", self.spec.model)
            raise InputError(
                f"--init {self.spec.init} does not fit --model {model}: {'; '.join(found)}. Give the --model, "
                f"--model-args and --batch-norm that it was trained with; for timm's weights, --model timm/NAME.{shape}"
            )


def read_init(init: str) -> tuple[Weights, dict[str, Any]]:
    """The weights that --init names, and what a run saved with them."""
    path = hub.fetch(init) if is_hub_name(init) else Path(init)
    if facts := facts_of(path):
        migrations.MODEL.check(facts["format"], path)
    return load_file(path), facts


def _last_layer(network: nn.Module, examples: Tensor) -> str:
    """Return the name of the last layer with weights that runs, or of the last that is defined if none is seen to."""
    names = {layer: name for name, layer in network.named_modules() if list(layer.parameters(recurse=False))}
    called = [layer for layer in layers_called(network, examples) if layer is not network]
    return names[(called or list(names))[-1]]


def _classifiers(network: nn.Module) -> Iterator[list[str]]:
    """Yield the names of the heads of each part that has several, such as an ensemble or a distilled timm model."""
    for name, layer in network.named_modules():
        of_timm = vars(layer).get("pretrained_cfg", {}).get("classifier")
        heads = layer.heads() if isinstance(layer, Ensemble) else of_timm
        if isinstance(heads, tuple | list):
            yield [f"{name}.{head}".strip(".") for head in heads]


def freeze(network: nn.Module, names: Sequence[str], head: set[str]) -> int:
    """Freeze the layers or parameters with these names, which may hold `*`. Returns how many values that is."""
    trainable = {key: parameter for key, parameter in network.named_parameters() if parameter.requires_grad}
    chosen = {key for name in names for key in _keys(name, network, head)} & set(trainable)
    if chosen == set(trainable):
        raise InputError(f"--freeze {','.join(names)} leaves nothing to train. Name fewer layers.")
    for key in chosen:
        trainable[key].requires_grad_(False)
    for name, layer in network.named_modules():
        if isinstance(layer, _BatchNorm) and layer.track_running_stats and f"{name}.weight" in chosen:
            fix_statistics(name, layer)
    return sum(trainable[key].numel() for key in chosen)


def is_named_by(name: str, key: str) -> bool:
    """Whether `name`, which may hold `*`, stands for the weight with this key or for a layer around it."""
    return any(fnmatchcase(each, pattern) for each in (key, uncompiled_name(key)) for pattern in (name, f"{name}.*"))


def _keys(name: str, network: nn.Module, head: set[str]) -> list[str]:
    keys = [key for key, _ in network.named_parameters()]
    if found := [key for key in keys if is_named_by(name, key)]:
        return found
    if name.lower() == BACKBONE and head:
        return [key for key in keys if key not in head]
    choices = [*([BACKBONE] if head else []), *dict.fromkeys(uncompiled_name(key).partition(".")[0] for key in keys)]
    raise InputError(
        f"--freeze {name} names no layer of the model.{suggestion(name, choices)} Choose from: "
        f"{', '.join(choices[:20])}; or a part of one, as in {uncompiled_name(keys[0])}."
    )
