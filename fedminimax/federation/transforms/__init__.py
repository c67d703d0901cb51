"""The chain that every reply passes: each transform encodes at the client, and they decode in reverse at the server.

A transform is one file here, and one line of `TRANSFORMS` in the catalog, which gives the order. Simulated clients and
real sites run the same chain, and a reply is billed as the bytes of the vectors that leave it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from fedminimax.compute.game import Game
from fedminimax.compute.personal import PersonalLayers
from fedminimax.compute.store import Shape
from fedminimax.config.specs import Spec
from fedminimax.federation.capabilities import Feature
from fedminimax.federation.messages import Memory, Replies, Request
from fedminimax.privacy.budget import Budget


@dataclass(frozen=True)
class Traffic:
    """What a run's replies hold. A transform gets it by declaring a field `traffic`."""

    game: Game
    personal: PersonalLayers
    # Those that estimate a field, if every client is asked in each round and the server gets their exact mean.
    fields_of_all: Collection[str]
    is_remote: bool
    # Plays some rounds without clients, and through the transforms before this one.
    dry_run: Callable[[], dict[tuple[str, str], Shape]]

    @cached_property
    def vectors(self) -> dict[tuple[str, str], Shape]:
        """The shape of one client's, by phase and name, as they reach the transform."""
        return self.dry_run()

    def shapes_in(self, size: int) -> list[Shape]:
        """Return the shapes of the weights that lie in a vector of this size. It is one piece if it is not like z."""
        return self._weights_by_size.get(size, [(size,)])

    @cached_property
    def _weights_by_size(self) -> dict[int, list[Shape]]:
        whole = [tuple(slot.parameter.shape) for slot in self.game.slots]
        shared = [shape for slot, shape in enumerate(whole) if slot not in self.personal.slots]
        return {self.game.size: whole, len(self.personal.shared_places): shared}


@dataclass(frozen=True)
class Senders:
    """What a group of clients has at hand as it encodes."""

    request: Request
    # Each with a row for each client. What a transform assigns here is kept, if the round holds.
    state: dict[str, Tensor]
    budget: Budget | None


@dataclass(frozen=True, kw_only=True)
class ReplyTransform(Spec, ABC):
    """Its fields are the settings that it uses."""

    # When it is in the chain, and what it needs and rules out.
    feature: ClassVar[Feature]

    @property
    def summed_as(self) -> torch.dtype | None:
        """The type in which ranks may add up the decoded vectors, if that is shorter than the model's."""
        return None

    def state_shapes(self, game: Game) -> dict[str, Shape]:
        """What each client keeps for it between rounds. It starts at zero."""
        return {}

    @abstractmethod
    def encode(self, replies: Replies, senders: Senders) -> Replies:
        """The vectors may change their names, shapes and types, but alike for any group, even an empty one."""

    def decode(self, replies: Replies, request: Request) -> Replies:
        """Back to the names and shapes that `encode` got. A real site may have sent any values."""
        return replies

    def finish(self, vectors: dict[str, Tensor], request: Request, share: float, memory: Memory) -> dict[str, Tensor]:
        """What the algorithm gets in the place of the aggregated vectors. Every rank has the same.

        `share` is that of all the clients' weight that has answered.
        The server keeps what is assigned in `memory`, if the round holds. Never change its tensors in place.
        """
        return vectors
