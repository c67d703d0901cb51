"""What a private run tells its user: how much noise it adds, and what its promise does not cover."""

import math
from collections.abc import Sequence

from fedminimax.config.catalog import is_hub_name
from fedminimax.config.privacy import covers_statistics
from fedminimax.privacy.budget import Budget

# Runs still learn where the noise is about as long as the clipped updates.
HOPELESS_NOISE = 3


def describe_noise(budget: Budget) -> str:
    span = " to ".join(dict.fromkeys(f"{pick(budget.multipliers):.3g}" for pick in (min, max)))
    if budget.protects_examples:
        return f"multiplier {span}, on every field"
    where = "shared by a round's replies" if budget.shares_noise else "on every reply"
    return f"multiplier {span}, {where}; {'with' if budget.secret_cohorts else 'no'} credit for sampling clients"


def caveats(budget: Budget, init: str, rows: int, statistics: Sequence[str], parameters: int) -> list[str]:
    """`statistics` are what the task takes from the training rows without noise."""
    spec, lines = budget.spec, []
    if not covers_statistics(spec):
        lines.append(
            "with --statistics-epsilon 0, ε covers the weights alone. The model file's encoding and threshold, and all "
            "figures and pictures, are exact and can give a row away. For a model that you will share, train anew."
        )
    if init and not is_hub_name(init):
        lines.append("the model includes what --init has learnt, and its encoding. This run's ε does not cover those.")
    if statistics:
        lines.append(f"the task takes these from the rows without noise, outside ε: {'; '.join(statistics)}.")
    if spec.privacy_seed:
        lines.append("--privacy-seed is stored with the run, and whoever knows it can take the noise off.")
    unit, units = ("row", rows) if spec.dp == "example" else ("client", budget.clients)
    if spec.delta * units >= 1:
        lines.append(f"--delta {spec.delta:g} allows a whole {unit} of the {units:,} to leak. Lower it.")
    if spec.dp == "client" and spec.rounds:
        averaged = spec.rounds * spec.clients_per_round ** (2 if budget.shares_noise else 1)
        if (ratio := 2 * budget.multiplier(0) * math.sqrt(parameters / averaged)) > HOPELESS_NOISE:
            lines.append(
                f"the run's noise is {ratio:,.0f} times as long as its clipped updates can be. "
                "Use more clients a round or a smaller model, or raise --epsilon."
            )
    return lines
