"""What an algorithm's `round` works with. `ask` is the one door between server and clients."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedminimax.communication import Communicator
from fedminimax.config import Config
from fedminimax.data.dataset import Indices
from fedminimax.federation import sampling
from fedminimax.federation.game import HALVES, Game
from fedminimax.federation.ledger import Ledger
from fedminimax.federation.mean import Mean
from fedminimax.federation.messages import Argument, Reply, Request, Transport
from fedminimax.randomness import stream


@dataclass(frozen=True)
class Answer:
    """The mean of each named vector over the accepted replies."""

    vectors: Mapping[str, Tensor]
    accepted: int
    # The accepted clients' weight as a share of all clients': accepted / N when they weigh equally.
    share: float

    def __getitem__(self, name: str) -> Tensor:
        return self.vectors[name]


class Server:
    """Every rank holds a copy of the server and makes the same calls, so there is no server process."""

    def __init__(
        self, config: Config, game: Game, client_sizes: Indices, transport: Transport, communicator: Communicator
    ) -> None:
        self.game = game
        self.round = 0
        self.ledger = Ledger()
        z, self.buffers = game.read()
        self._like = z.new_empty(0)
        self._wire = HALVES.get(config.reply_precision, z.dtype)
        self._config, self._transport, self._communicator = config, transport, communicator
        self._weights = client_sizes if config.weighting == "samples" else np.ones_like(client_sizes)
        self._total_weight = int(self._weights.sum())
        self._asked: Counter[str] = Counter()

    def ask(self, method: Callable[..., Reply], /, **arguments: Argument) -> Answer:
        """Have this phase's clients run one of the algorithm's methods. Only its name and the arguments travel."""
        # Phases go by name, not by position, so that algorithms being compared train on the same clients and batches.
        name = method.__name__
        self._asked[name] += 1
        request = Request(name, self.round, f"{name} {self._asked[name]}", arguments, self.buffers)
        cohort = sampling.cohort(self._config, self.round, request.phase)

        mean = Mean(cohort, self._weights[cohort], self._like, self._wire)
        for replies in self._transport.deliver(request, cohort):
            mean.add(replies)
        means, gradients = mean.reduce(self._communicator)

        vectors, changes = means["vectors"], means["buffer_changes"]
        self.buffers = self.buffers | {name: _moved(name, self.buffers[name], changes[name]) for name in changes}
        sent = sum(vector.numel() for vector in vectors.values()) * self._wire.itemsize
        self.ledger.bytes_up += len(cohort) * (sent + sum(self.buffers[name].nbytes for name in changes))
        self.ledger.bytes_down += len(cohort) * request.nbytes
        self.ledger.gradients += gradients
        self.ledger.note(_with_drift(means["reports"], vectors))
        return Answer(vectors, len(cohort), int(self._weights[cohort].sum()) / self._total_weight)

    def peek(self, method: Callable[..., Reply], /, **arguments: Argument) -> dict[str, float]:
        """The reports that asking would bring. Nothing is counted, and the buffers stay as they are."""
        scratch = copy.copy(self)
        scratch.ledger = Ledger()
        scratch.ask(method, **arguments)
        return scratch.ledger.take_means()

    def step(self, z: Tensor, update: Tensor) -> Tensor:
        """z + server rate · update, projected."""
        return self.game.project(torch.add(z, update, alpha=self._config.server_lr))

    def random(self, purpose: str) -> np.random.Generator:
        """This round's generator for one of the algorithm's own draws."""
        return stream(self._config.seed, "algorithm", self.round, purpose)

    def end_round(self) -> None:
        self._transport.commit(self.round)
        self._asked.clear()
        self.round += 1

    def state_dict(self) -> dict[str, Any]:
        return {"round": self.round, "buffers": self.buffers, "ledger": vars(self.ledger)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.round, self.buffers, self.ledger = state["round"], state["buffers"], Ledger(**state["ledger"])


def _moved(name: str, buffer: Tensor, change: Tensor) -> Tensor:
    """Buffers take the plain mean change: a server rate could drive a variance below zero."""
    if not buffer.is_floating_point():
        return (buffer.long() + change.round().long()).to(buffer.dtype)
    moved = buffer + change.to(buffer.dtype)
    return moved.clamp_(min=0) if name.endswith("running_var") else moved  # So could rounding, just.


def _with_drift(reports: dict[str, Tensor], vectors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Add the clients' root-mean-square distance from their mean."""
    if "update" in vectors:
        reports["update_norm"] = vectors["update"].norm()
        reports["client_drift"] = (reports.pop("squared_update") - reports["update_norm"].square()).clamp(min=0).sqrt()
    return reports
