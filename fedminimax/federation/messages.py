"""All that passes between server and clients. It is plain data, so it can cross a network."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from numpy.typing import NDArray
from torch import Tensor

from fedminimax.compute.game import Buffers
from fedminimax.compute.store import Shape
from fedminimax.data.dataset import Indices
from fedminimax.privacy.accounting import Releases

Argument = Tensor | int | float | None
# What rules and transforms keep at the server, of earlier aggregates.
Memory = dict[str, Tensor]


class Rates(NamedTuple):
    primal: float
    dual: float

    def times(self, factor: float) -> "Rates":
        return Rates(factor * self.primal, factor * self.dual)


@dataclass(frozen=True)
class Request:
    method: str
    round: int
    phase: str
    arguments: dict[str, Argument]
    buffers: Buffers
    # Before any schedule.
    rates: Rates

    @property
    def nbytes(self) -> int:
        values = (*self.arguments.values(), *self.buffers.values())
        return sum(value.nbytes for value in values if isinstance(value, Tensor))


class Cohort(NamedTuple):
    """Who is asked in a phase, in ascending order, and what each weighs in the mean."""

    clients: Indices
    weights: NDArray[Any]


class Reply:
    """What a client method returns: named vectors with a row for each client.

    Args:
        **vectors: Each is a difference or a field, so that zero is the neutral reply. The change to z is named
            `update`.

    Methods:
        keeping(**state): Adds the clients' new state, which stays with them and is committed when the round ends.

    >>> reply = Reply(update=torch.zeros(3, 5)).keeping(variate=torch.ones(3, 5))
    """

    def __init__(self, **vectors: Tensor) -> None:
        self.vectors = vectors
        self.state: dict[str, Tensor] = {}

    def keeping(self, **state: Tensor) -> Self:
        """The clients' new state. It stays with them, and is committed when the round ends."""
        self.state = state
        return self


@dataclass(frozen=True)
class Replies:
    """A group's replies as the server receives them. Every tensor has a row for each of `clients`."""

    clients: list[int]
    vectors: dict[str, Tensor]
    buffer_changes: Buffers
    # Numbers for the log, such as the training loss.
    reports: dict[str, Tensor]
    gradients: int
    # Under --dp, what each of the clients has released.
    releases: Releases = field(default_factory=dict)
    noise_seconds: float = 0
    # Of one client's vectors as the algorithm returned them, before any transform. They need not travel.
    shapes: dict[str, Shape] = field(default_factory=dict)
    # A real site sent something else than was expected, so the tensors say nothing.
    is_malformed: bool = False
    # What a real site's message took beside its tensors, where that is counted.
    framing_bytes: int = 0

    @property
    def bytes_of_a_row(self) -> int:
        return sum(rows.shape[1:].numel() * rows.itemsize for rows in self.vectors.values())


class Transport(Protocol):
    def deliver(self, request: Request, cohort: Indices) -> Iterator[Replies]:
        """This rank's share of the cohort's replies: at least one group, though it may have no rows."""

    def reject(self, clients: Indices) -> None:
        """These clients' replies were not accepted, so they keep the state with which they began the round."""

    def undo(self) -> None:
        """The round has run away, so all clients keep the state with which they began it."""

    def commit(self, round: int) -> None:
        """The round is over, so the clients' new state holds."""
