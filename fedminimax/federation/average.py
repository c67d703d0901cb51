"""A moving average of the primal player over rounds: a GAN's averaged generator."""

from typing import Any

from torch import Tensor

from fedminimax.federation.game import Buffers, Game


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
