"""How a client turns a direction into a step: rates and their schedules, clipping, momentum, Adam and weight decay."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fedminimax.compute.game import Game
from fedminimax.config import Config
from fedminimax.federation.load import Overshoot
from fedminimax.federation.messages import Rates
from fedminimax.federation.noise import Noise


def schedule(config: Config, round: int, algorithm_scale: float = 1) -> float:
    """The multiplier on both rates in a round, counted from 0."""
    scale = algorithm_scale * config.decay_factor ** sum(round >= milestone for milestone in config.decay_at)
    if config.warmup_rounds:
        scale *= min(1, (round + 1) / config.warmup_rounds)
    if config.decay_time:
        scale /= 1 + round / config.decay_time
    return scale


def _step_deviation(config: Config) -> float:
    """Guerraoui et al.'s noise. It is no guarantee: that would take clipping each example, and ε is for one step."""
    return 2 * config.clip / config.batch_size * math.sqrt(2 * math.log(1.25 / config.delta)) / config.step_epsilon


class Memory(NamedTuple):
    steps: int = 0
    velocity: Tensor | float = 0
    squares: Tensor | float = 0


class LocalOptimiser:
    """Serves one group of clients for one phase, so its memory starts afresh each round."""

    def __init__(
        self, config: Config, game: Game, rates: Rates, noise: Noise, overshoot: Overshoot | None = None
    ) -> None:
        self._config, self._game, self._rates, self._noise = config, game, rates, noise
        self._clip = config.clip if config.dp == "none" else 0  # Privacy clips elsewhere.
        self._shrink = None
        if config.weight_decay:
            self._shrink = 1 - game.per_player(*rates) * game.on_weights(config.weight_decay)
        self._rule = self._adam if config.optimiser == "adam" else self._heavy_ball
        self._memory = Memory()
        self._overshoot = overshoot

    def step(self, z: Tensor, direction: Tensor, *, remember: bool) -> Tensor:
        asked = direction
        if clip := self._clip:
            norms = torch.linalg.vector_norm(direction, dim=-1, keepdim=True, dtype=torch.float64)
            direction = direction * (clip / norms.clamp(min=clip)).to(z.dtype)
        if self._config.step_epsilon:
            direction = self._noise.added(direction, [_step_deviation(self._config)] * len(direction))
        direction, memory = self._rule(direction, self._memory)
        if remember:
            self._memory = memory
        if self._overshoot:
            self._overshoot.note_step(asked, direction)
        if self._shrink is not None:
            z = z * self._shrink
        primal_lr, dual_lr = self._rates
        return self._game.project(self._game.moved(z, direction, -primal_lr, -dual_lr))

    def _heavy_ball(self, direction: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        if not self._config.momentum:
            return direction, memory
        if memory.steps:
            direction = (1 - self._config.dampening) * direction + self._config.momentum * memory.velocity
        return direction, Memory(memory.steps + 1, direction)

    def _adam(self, direction: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        beta1, beta2, steps = self._config.beta1, self._config.beta2, memory.steps + 1
        velocity = direction.mul(1 - beta1).add_(memory.velocity, alpha=beta1)
        squares = direction.square().mul_(1 - beta2).add_(memory.squares, alpha=beta2)
        scale = squares.div(1 - beta2**steps).sqrt_().add_(self._config.adam_epsilon).mul_(1 - beta1**steps)
        return torch.div(velocity, scale, out=scale), Memory(steps, velocity, squares)
