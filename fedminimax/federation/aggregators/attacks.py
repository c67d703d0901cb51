"""What hostile clients send. They see the honest rows, whose mean is μ and whose deviation is σ, per coordinate."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedminimax.utils.memory import upload

OCTAVES = 4


@dataclass(frozen=True)
class Scene:
    honest: Tensor
    # What the hostile clients would have sent.
    own: Tensor
    rng: np.random.Generator

    @cached_property
    def mean(self) -> Tensor:
        return self.honest.mean(0)

    @property
    def deviation(self) -> Tensor:
        return self.honest.std(0) if len(self.honest) > 1 else torch.zeros_like(self.mean)


# From the attack's factor to a row for each hostile client, or one for them all.
Forgery = Callable[[float], Tensor]


def little(scene: Scene) -> Forgery:
    """Baruch, Baruch, Goldberg, 2019."""
    mean, deviation = scene.mean, scene.deviation
    return lambda factor: mean - factor * deviation


def empire(scene: Scene) -> Forgery:
    """Xie, Koyejo, Gupta, 2019."""
    mean = scene.mean
    return lambda factor: (1 - factor) * mean


def sign_flip(scene: Scene) -> Forgery:
    return lambda factor: -factor * scene.own


def label_flip(scene: Scene) -> Forgery:
    """The harm was done in training."""
    return lambda _: scene.own


def mimic(scene: Scene) -> Forgery:
    """Karimireddy, He, Jaggi, 2022."""
    return lambda _: scene.honest[0]


def gaussian(scene: Scene) -> Forgery:
    noise = upload(scene.rng.standard_normal(scene.own.shape, dtype=np.float32), scene.own.device, scene.own.dtype)
    return lambda factor: factor * noise


def nan(scene: Scene) -> Forgery:
    return lambda _: torch.full_like(scene.own, torch.nan)


def coordinate(scene: Scene) -> Forgery:
    """El Mhamdi, Guerraoui, Rouault, 2018: at factor 1 no further from μ than an honest row, but all in one place."""
    mean, spike = scene.mean, torch.zeros_like(scene.mean)
    spike[-1] = scene.deviation.norm()
    return lambda factor: mean + factor * spike


def most_harmful(harm: Callable[[float], float], usual: float, probes: int) -> float:
    """The factor with the most `harm`: half the probes go from 1/16 to 16 times the usual, and the rest close in."""
    coarse = math.ceil(probes / 2)
    step = 2 * OCTAVES / max(1, coarse - 1)
    harms = {power: harm(usual * 2**power) for power in (np.arange(coarse) - (coarse - 1) / 2) * step}
    for probe in range(probes - coarse):
        if probe % 2 == 0:
            best, step = max(harms, key=harms.__getitem__), step / 2
        power = np.clip(best + (-step if probe % 2 else step), -OCTAVES, OCTAVES)
        harms[power] = harm(usual * 2**power)
    return float(usual * 2 ** max(harms, key=harms.__getitem__))
