"""What hostile clients send. They see the honest rows, whose mean is μ and whose deviation is σ, per coordinate."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fedminimax.config.aggregation import USUAL_FACTORS
from fedminimax.config.catalog import ATTACKS
from fedminimax.config.specs import Spec
from fedminimax.config.user_code import call_part, load_part
from fedminimax.data.dataset import Indices
from fedminimax.errors import InputError
from fedminimax.federation.aggregators.strata import Strata
from fedminimax.federation.capabilities import Capability, Feature
from fedminimax.federation.channel import Gathered, Interference, Mask, rows_of
from fedminimax.federation.messages import Request
from fedminimax.utils.memory import upload
from fedminimax.utils.randomness import stream

OCTAVES = 4
NEED_HONEST_REPLIES = ("little", "empire", "mimic", "coordinate")

ATTACKERS = Feature(
    "`--byzantine`",
    "byzantine",
    needs={
        Capability.SIMULATION: "--byzantine simulates attackers. Leave it out. Real ones are withstood by "
        "--aggregator and --tolerate.",
        Capability.SINGLE_REPLIES: "--byzantine forges single replies, which are hidden. Leave it out.",
    },
)
INFORMED_ATTACK = Feature(
    f"`--attack` {', '.join(NEED_HONEST_REPLIES)}",
    lambda byzantine, attack: byzantine and attack in NEED_HONEST_REPLIES,
    needs={
        Capability.COHORT: "with --max-delay, an attacker sees no honest reply, which {attack} needs. "
        "Use --attack sign_flip, label_flip, gaussian or nan."
    },
)
SEARCHING_ATTACK = Feature(
    "`--attack-factor search`",
    lambda byzantine, attack_factor: byzantine and attack_factor == "search",
    needs={
        Capability.COHORT: "with --max-delay, an attacker sees no honest reply, which a search for its factor needs. "
        "Leave --attack-factor out."
    },
)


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


def _users_forgery(attack: Callable[..., Tensor], scene: Scene, factor: float) -> Tensor:
    """Each probe of a search gets the same rows and the same draws."""
    rows = call_part("attack", attack, scene.honest.clone(), scene.own.clone(), factor, copy.deepcopy(scene.rng))
    if not isinstance(rows, Tensor) or rows.shape not in (scene.own.shape, scene.own.shape[1:]):
        raise InputError(f"your attack must return one row, or one for each attacker: {tuple(scene.own.shape)}.")
    return rows.to(scene.own)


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


@dataclass(frozen=True, kw_only=True)
class AttackSpec(Spec):
    attack: str
    attack_factor: float | str
    search_probes: int
    seed: int


# What the server would make of these rows, as those of one name from one stratum.
Trial = Callable[[Request, Gathered, str, int, Tensor], Tensor]


class Attackers(Interference):
    """They forge their replies once they have seen all the others. They know the strata, and the rule in their own."""

    def __init__(self, spec: AttackSpec, hostile: Indices, strata: Strata, trial: Trial) -> None:
        self._spec, self._hostile, self._strata, self._trial = spec, hostile, strata, trial
        self._attack = load_part(ATTACKS, spec.attack)

    def around(self, deliver: Callable[[Request], Gathered], request: Request) -> Gathered:
        replies = deliver(request)
        replies.hostile = hostile = np.isin(replies.clients, self._hostile)
        if not hostile.any():
            return replies
        for name, rows in replies.rows.items():
            rng = stream(self._spec.seed, "attack", request.round, request.phase, name)
            for stratum, inside in enumerate(self._strata.among(replies.clients)):
                if hostile[inside].any():
                    self._forge(
                        rows, inside, hostile & inside, partial(self._trial, request, replies, name, stratum), rng
                    )
        return replies

    def _forge(
        self, rows: Tensor, inside: Mask, hostile: Mask, aggregate: Callable[[Tensor], Tensor], rng: np.random.Generator
    ) -> None:
        spec, mask = self._spec, upload(hostile, rows.device)
        own = rows[mask]  # A copy, which forging leaves as it is.
        # With no honest client among them, the attackers go by what they computed themselves.
        honest = own if hostile[inside].all() else rows_of(rows, inside & ~hostile)
        scene = Scene(honest, own, rng)
        if spec.attack in ATTACKS:
            forgery, usual = self._attack(scene), USUAL_FACTORS.get(spec.attack, 0)
        else:
            forgery, usual = partial(_users_forgery, self._attack, scene), 1

        def harm(factor: float) -> float:
            rows[mask] = forgery(factor)
            return float((aggregate(rows_of(rows, inside)) - scene.mean).norm().nan_to_num(-1))

        if isinstance(spec.attack_factor, str):
            rows[mask] = forgery(usual and most_harmful(harm, usual, spec.search_probes))
        else:
            rows[mask] = forgery(spec.attack_factor or usual)
