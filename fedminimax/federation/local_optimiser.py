"""How a client turns a direction into a step: rates and their schedules, clipping, momentum and weight decay."""

import torch
from torch import Tensor

from fedminimax.config import Config
from fedminimax.federation.game import Game


def scheduled_rates(config: Config, round: int, algorithm_scale: float) -> tuple[float, float]:
    """The primal and dual rates of a round, counted from 0."""
    scale = algorithm_scale * config.decay_factor ** sum(round >= milestone for milestone in config.decay_at)
    if config.warmup_rounds:
        scale *= min(1, (round + 1) / config.warmup_rounds)
    if config.decay_time:
        scale /= 1 + round / config.decay_time
    return scale * config.primal_lr, scale * config.dual_lr


class LocalOptimiser:
    """Serves one group of clients for one phase, so momentum starts afresh each round."""

    def __init__(self, config: Config, game: Game, rates: Tensor) -> None:
        self._config, self._game, self._rates = config, game, rates
        self._shrink = 1 - rates * game.on_weights(config.weight_decay) if config.weight_decay else None
        self._velocity: Tensor | None = None

    def step(self, z: Tensor, direction: Tensor, *, remember: bool) -> Tensor:
        config = self._config
        if config.clip:
            norms = torch.linalg.vector_norm(direction, dim=-1, keepdim=True, dtype=torch.float64)
            direction = direction * (config.clip / norms.clamp(min=config.clip)).to(z.dtype)
        if config.momentum:
            if self._velocity is not None:
                direction = config.momentum * self._velocity + (1 - config.dampening) * direction
            if remember:
                self._velocity = direction
        if self._shrink is not None:
            z = z * self._shrink
        return self._game.project(torch.addcmul(z, self._rates, direction, value=-1))
