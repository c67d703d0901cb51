"""What a task provides. Its losses are written once, for any number of clients stacked along the first dimension."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fedminimax.communication import Communicator
from fedminimax.config import Config
from fedminimax.config.settings import SETTINGS, data, table
from fedminimax.data import Dataset, read_dataset
from fedminimax.errors import InputError
from fedminimax.metrics.roc import Roc
from fedminimax.randomness import stream

Player = Mapping[str, nn.Module | nn.Parameter]

# The settings of every task that trains networks on a dataset.
LEARNING_SETTINGS = (
    *("model", "model_args", "l1", "l2", "weight_decay", "partition", "partition_seed"),
    *(name for name, setting in SETTINGS.items() if setting.group in (data.title, table.title) and name != "positive"),
    *("validation_share", "folds", "fold", "baselines"),
)


@dataclass(frozen=True)
class Batch:
    inputs: Tensor  # [clients, samples, ...]
    labels: Tensor  # [clients, samples]
    clients: list[int]
    run_seed: int
    place: tuple[int, str, int]  # round, phase, step

    def of_client(self, index: int) -> "Batch":
        one = slice(index, index + 1)
        return Batch(self.inputs[one], self.labels[one], self.clients[one], self.run_seed, self.place)

    def streams(self, purpose: str) -> list[np.random.Generator]:
        """A generator for each client. Noise drawn from them belongs to the batch: every use of it sees the same."""
        return [stream(self.run_seed, purpose, *self.place, client) for client in self.clients]

    def uniform(self, purpose: str, *shape: int) -> Tensor:
        """Noise on [0, 1) for each sample: [clients, samples, *shape]."""
        draws = [rng.random((self.labels.shape[1], *shape), dtype=np.float32) for rng in self.streams(purpose)]
        return torch.from_numpy(np.stack(draws)).to(self.inputs)


class Point(Protocol):
    """Each client's own value of z, seen through the names in `Task.primal` and `Task.dual`."""

    def __getitem__(self, variable: str) -> Tensor:
        """[clients, *the variable's shape]"""

    def run(self, network: str, inputs: Tensor) -> Tensor:
        """Each client's network on its own inputs: [clients, samples, ...] to [clients, samples, ...]."""


class Losses(NamedTuple):
    """What each player descends, for each sample: [clients, samples]. No `dual` means a zero-sum game."""

    primal: Tensor
    dual: Tensor | None = None


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    roc: Roc | None = None
    # Set when the model has stopped telling its inputs apart; says how.
    collapse: str = ""
    # Generated images as bytes, and how many of them make a row of their grid.
    samples: tuple[Tensor, int] | None = None
    # Each class's share of the generated and of the real images.
    class_shares: dict[str, tuple[float, float]] = field(default_factory=dict)
    # How the metrics were measured, where they mean nothing without it.
    method: str = ""


class Task(ABC):
    # Which of the settings that only some tasks use are used by this one.
    settings: ClassVar[tuple[str, ...]]
    # What --loss may be, if the task has a choice.
    loss_names: ClassVar[tuple[str, ...]] = ()

    # The players' parts. Their trainable parameters, in this order, make up z = (x, y).
    primal: Player
    dual: Player
    # What the run saves.
    model: nn.Module
    # A line that tells the user what the task made of the data.
    summary: str

    def __init__(self, config: Config, dataset: Dataset) -> None:
        """`dataset` is on the run's device. A subclass may adapt `self.config` to it."""
        if self.loss_names and config.loss not in self.loss_names:
            raise InputError(f"--task {config.task} has no --loss {config.loss}. Use {' or '.join(self.loss_names)}.")
        if config.augment and len(dataset.train.shape) != 3:
            raise InputError("--augment needs images of shape (channels, height, width). Leave it out.")
        self.config = config
        self.dataset = dataset
        self.warnings = list(dataset.warnings)
        self.device = dataset.train.values.device

    @staticmethod
    def read(config: Config) -> Dataset:
        return read_dataset(config)

    @abstractmethod
    def losses(self, point: Point, batch: Batch) -> Losses: ...

    def project(self, variables: Mapping[str, Tensor]) -> None:  # noqa: B027 - most games are unconstrained
        """Move constrained variables, each [clients, ...], back into their set, in place."""

    def prepare(self, communicator: Communicator) -> None:  # noqa: B027
        """Set up what evaluation needs. Every rank calls this once, and it may communicate."""

    @abstractmethod
    def evaluate(self, communicator: Communicator) -> Evaluation:
        """Measure the parts, which now hold the server's z. Every rank calls this and takes a share of the work."""
