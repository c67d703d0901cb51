"""What a task provides. Its losses are written once, for any number of clients stacked along the first dimension."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from torch import Tensor, nn

from fedminimax.communication import Communicator
from fedminimax.config import Config
from fedminimax.data import Dataset, read_dataset
from fedminimax.metrics.roc import Roc
from fedminimax.randomness import seed_for

Player = Mapping[str, nn.Module | nn.Parameter]

# The settings of every task that trains networks on a dataset.
LEARNING_SETTINGS = (
    *("model", "model_args", "l1", "l2", "weight_decay"),
    *("dataset", "data_dir", "image_size", "label", "partition", "partition_seed"),
)


@dataclass(frozen=True)
class Batch:
    inputs: Tensor  # [clients, samples, ...]
    labels: Tensor  # [clients, samples]
    clients: list[int]
    run_seed: int
    place: tuple[int, str, int]  # round, phase, step

    def seeds(self, purpose: str) -> list[int]:
        """A seed for each client. Noise drawn from them belongs to the batch: every use of it sees the same."""
        return [seed_for(self.run_seed, purpose, *self.place, client) for client in self.clients]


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


class Task(ABC):
    # Which of the settings that only some tasks use are used by this one.
    settings: ClassVar[tuple[str, ...]]

    # The players' parts. Their trainable parameters, in this order, make up z = (x, y).
    primal: Player
    dual: Player
    # What the run saves.
    model: nn.Module
    # A line that tells the user what the task made of the data.
    summary: str

    def __init__(self, config: Config, dataset: Dataset) -> None:
        """`dataset` is on the run's device. A subclass may adapt `self.config` to it."""
        self.config = config
        self.dataset = dataset
        self.device = dataset.train.values.device

    @staticmethod
    def read(config: Config) -> Dataset:
        return read_dataset(config)

    @abstractmethod
    def losses(self, point: Point, batch: Batch) -> Losses: ...

    def project(self, variables: Mapping[str, Tensor]) -> None:  # noqa: B027 - most games are unconstrained
        """Move constrained variables, each [clients, ...], back into their set, in place."""

    @abstractmethod
    def evaluate(self, communicator: Communicator) -> Evaluation:
        """Measure the parts, which now hold the server's z. Every rank calls this and takes a share of the work."""
