"""How a client turns a direction into a step: a chain of step rules, and the rates with their schedule."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedminimax.compute.game import Game
from fedminimax.config.specs import Spec
from fedminimax.federation.load import Overshoot
from fedminimax.federation.messages import Rates
from fedminimax.federation.noise import Noise


@dataclass(frozen=True, kw_only=True)
class RateSchedule(Spec):
    decay_factor: float
    decay_at: Sequence[int]
    warmup_rounds: int
    decay_time: float

    def at(self, round: int, algorithm_scale: float = 1) -> float:
        """The multiplier on both rates in a round, counted from 0."""
        scale = algorithm_scale * self.decay_factor ** sum(round >= milestone for milestone in self.decay_at)
        if self.warmup_rounds:
            scale *= min(1, (round + 1) / self.warmup_rounds)
        if self.decay_time:
            scale /= 1 + round / self.decay_time
        return scale


class Step(NamedTuple):
    z: Tensor
    direction: Tensor


# From a step and the rule's own memory, which is None at first, to both anew. A rule changes neither in place.
StepRule = Callable[[Step, Any], tuple[Step, Any]]


def clip(bound: float) -> StepRule:
    def rule(step: Step, memory: None) -> tuple[Step, None]:
        norms = torch.linalg.vector_norm(step.direction, dim=-1, keepdim=True, dtype=torch.float64)
        return Step(step.z, step.direction * (bound / norms.clamp(min=bound)).to(step.z.dtype)), None

    return rule


def add_noise(noise: Noise, deviation: float) -> StepRule:
    return lambda step, _: (Step(step.z, noise.added(step.direction, [deviation] * len(step.direction))), None)


def heavy_ball(momentum: float, dampening: float) -> StepRule:
    def rule(step: Step, velocity: Tensor | None) -> tuple[Step, Tensor]:
        velocity = step.direction if velocity is None else (1 - dampening) * step.direction + momentum * velocity
        return Step(step.z, velocity), velocity

    return rule


class Moments(NamedTuple):
    steps: int = 0
    velocity: Tensor | float = 0
    squares: Tensor | float = 0


def adam(beta1: float, beta2: float, epsilon: float) -> StepRule:
    def rule(step: Step, memory: Moments | None) -> tuple[Step, Moments]:
        last = memory or Moments()
        steps = last.steps + 1
        velocity = step.direction.mul(1 - beta1).add_(last.velocity, alpha=beta1)
        squares = step.direction.square().mul_(1 - beta2).add_(last.squares, alpha=beta2)
        scale = squares.div(1 - beta2**steps).sqrt_().add_(epsilon).mul_(1 - beta1**steps)
        return Step(step.z, torch.div(velocity, scale, out=scale)), Moments(steps, velocity, squares)

    return rule


def weight_decay(shrink: Tensor) -> StepRule:
    return lambda step, _: (Step(step.z * shrink, step.direction), None)


@dataclass(frozen=True, kw_only=True)
class OptimiserSpec(Spec):
    optimiser: str
    beta1: float
    beta2: float
    adam_epsilon: float
    momentum: float
    dampening: float
    weight_decay: float
    clip: float
    dp: str
    step_epsilon: float
    delta: float
    batch_size: int

    def rules(self, game: Game, rates: Rates, noise: Noise) -> list[StepRule]:
        rules = []
        if self.clip and self.dp == "none":  # Privacy clips elsewhere.
            rules.append(clip(self.clip))
        if self.step_epsilon:
            # Guerraoui et al.'s noise is no guarantee: that would take clipping each example, and ε is for one step.
            deviation = 2 * self.clip / self.batch_size * math.sqrt(2 * math.log(1.25 / self.delta)) / self.step_epsilon
            rules.append(add_noise(noise, deviation))
        if self.optimiser == "adam":
            rules.append(adam(self.beta1, self.beta2, self.adam_epsilon))
        elif self.momentum:
            rules.append(heavy_ball(self.momentum, self.dampening))
        if self.weight_decay:
            rules.append(weight_decay(1 - game.per_player(*rates) * game.on_weights(self.weight_decay)))
        return rules


class LocalOptimiser:
    """Serves one group of clients for one phase, so its rules' memories start afresh each round."""

    def __init__(self, rules: Sequence[StepRule], game: Game, rates: Rates, overshoot: Overshoot | None = None) -> None:
        self._rules, self._game, self._rates, self._overshoot = rules, game, rates, overshoot
        self._memories: list[Any] = [None] * len(rules)

    def step(self, z: Tensor, direction: Tensor, *, remember: bool, stepping: int | None = None) -> Tensor:
        """Only the first `stepping` rows count towards the load."""
        step = Step(z, direction)
        for place, rule in enumerate(self._rules):
            step, memory = rule(step, self._memories[place])
            if remember:
                self._memories[place] = memory
        if self._overshoot:
            self._overshoot.note_step(direction, step.direction, stepping)
        primal_lr, dual_lr = self._rates
        return self._game.project(self._game.moved(step.z, step.direction, -primal_lr, -dual_lr))
