"""Building the networks that --model names, and making a task's networks ready to train."""

from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from fedminimax.config import Config
from fedminimax.config.starting import scaling_of
from fedminimax.data import Dataset
from fedminimax.models.adapters import take_named
from fedminimax.models.batch_norm import set_batch_norm
from fedminimax.models.building import ModelSpec, build_classifier
from fedminimax.models.fine_tuning import FineTuning, TuningSpec
from fedminimax.models.fitting import Form
from fedminimax.models.made_up import accepted

Player = Mapping[str, nn.Module | nn.Parameter]


class NetworkBuilder:
    """It remembers what it has built.

    Attributes:
        tuning: What --init and --freeze have done to the networks.
        classifiers: The networks that `classifier` has built, each with its number of outputs.
        scales: What those networks do first to arrays or images. One that starts trained keeps what it had.
        trial_rows: The rows on which a network may be tried. Made-up ones are such as the finished networks take.
    """

    def __init__(self, config: Config, dataset: Dataset, settings: tuple[str, ...]) -> None:
        """`settings` are those that the task uses."""
        self._config, self._settings, self._has_several_labels = config, settings, bool(dataset.multilabel)
        self.tuning = FineTuning(TuningSpec.of(config), dataset.encoding, dataset.multilabel or ())
        self.classifiers: dict[nn.Module, int] = {}
        self.scales = scaling_of(config.init) or dataset.input_scaling
        self.trial_rows = dataset.trial_rows

    def classifier(self, spec: ModelSpec, outputs: int, are_logits: bool) -> nn.Module:
        rows = self.trial_rows

        def are_whole() -> bool:
            return not rows.is_lazy and bool(rows.values.float().frac().eq(0).all())

        form = Form(rows.parts, are_whole, self._has_several_labels, are_logits, rows.is_made_up, self.scales)
        network = build_classifier(spec, rows.inputs(slice(0, 2)), outputs, self.tuning, form)
        self.classifiers[network] = outputs
        return network

    def finish(self, model: nn.Module, parts: Player) -> None:
        """Apply the settings to the networks that the task has built by itself, too."""
        rows = self.trial_rows
        networks = [part for part in parts.values() if isinstance(part, nn.Module)]
        for network in networks:
            if rows.parts:
                take_named(network, rows.parts, takes_only_these=False)
            if "batch_norm" in self._settings:
                set_batch_norm(network, self._config.batch_norm)
        if rows.parts and model not in networks:
            take_named(model, rows.parts, takes_only_these=False)
        if rows.is_made_up:
            values = accepted(dict.fromkeys([model, *self.classifiers]), rows.values, rows.parts)
            self.trial_rows = replace(rows, values=values)
        if self.tuning.is_pending and "init" in self._settings:
            self.tuning.apply(model)
