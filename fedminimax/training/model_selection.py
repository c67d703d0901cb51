"""The models that a run may deliver: the moving average over rounds, and the best by validation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from fedminimax.compute.game import Buffers, Game


class Model(NamedTuple):
    z: Tensor
    buffers: Buffers
    # What the task's correction has found.
    correction: Mapping[str, Tensor] = {}


class Average:
    def __init__(self, game: Game, decay: float) -> None:
        self._game, self._decay = game, decay
        self._primal_buffers = tuple(f"{part}." for part in game.task.primal)
        self.z, self.buffers = game.read()

    def update(self, z: Tensor, buffers: Buffers, round: int) -> None:
        """Take in the server's state after `round` rounds. The dual player is kept as it is."""
        # The memory starts short, or the untrained model would linger in it.
        decay = min(self._decay, round / (round + 9))
        if not decay:
            self.z, self.buffers = z, buffers
            return
        self.z = self._game.join(self._game.x(z).lerp(self._game.x(self.z), decay), self._game.y(z))
        averaged = (name for name in buffers if name.startswith(self._primal_buffers))
        self.buffers = buffers | {name: _towards(buffers[name], self.buffers[name], decay) for name in averaged}

    def state_dict(self) -> dict[str, Any]:
        return {"z": self.z, "buffers": self.buffers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.z, self.buffers = state["z"], state["buffers"]


def _towards(new: Tensor, old: Tensor, decay: float) -> Tensor:
    return new.lerp(old, decay).where(new != old, new) if new.is_floating_point() else new


@dataclass
class Best:
    # None until a model is judged.
    round: int | None = None
    merit: float = -math.inf
    z: Tensor | None = None
    buffers: Buffers = field(default_factory=dict)
    correction: Mapping[str, Tensor] = field(default_factory=dict)
    evaluations_since: int = 0

    @property
    def model(self) -> Model | None:
        return None if self.z is None else Model(self.z, self.buffers, self.correction)

    def consider(self, round: int, merit: float, model: Model) -> bool:
        """Whether this model is the new best. A higher merit is better, and NaN never is."""
        if not merit > self.merit:
            self.evaluations_since += 1
            return False
        self.round, self.merit, self.evaluations_since = round, merit, 0
        self.z, self.buffers, self.correction = model
        return True

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
