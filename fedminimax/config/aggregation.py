"""What follows from the settings for how replies are weighed and combined, and the defaults that depend on it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedminimax.config.settings import Config

USUAL_FACTORS = {"little": 1.5, "empire": 1.1, "sign_flip": 10, "gaussian": 1, "coordinate": 1}
# The rate for which the authors of Zeno++ state ρ. It follows the round's rate, so that the test is the same at any.
ZENO_RATE = 0.1
# A run with these settings has no attacker, defence or delay.
PEACEFUL: dict[str, Any] = {"byzantine": 0, "aggregator": "mean", "pre_aggregator": (), "tolerate": 0}
PEACEFUL |= {"study": False, "max_delay": 0, "filter": "none"}


def is_robust(config: "Config") -> bool:
    return config.aggregator != "mean" or bool(config.pre_aggregator)


def why_equal_weights(config: "Config") -> str:
    if is_robust(config):
        return "a robust rule weighs clients equally, since one could lie about its sample count"
    return "--dp client weighs clients equally" if config.dp == "client" else ""


def weighs_by_samples(config: "Config") -> bool:
    return config.weighting != "equal" and not why_equal_weights(config)


def weighs_rows_alike(config: "Config") -> bool:
    """Whether the objective is that of the pooled rows. If not, it is the mean of the clients' own."""
    return weighs_by_samples(config) and (config.weighting == "pooled" or config.clients_per_round > 1)


def evens_out_sizes(config: "Config") -> bool:
    """Whether clients of nearly one size weigh alike, which lets a round draw them evenly.

    The data's own clients do not. They may be sites, whose plain mean could be solved for each one's counts.
    """
    return config.weighting == "pooled" and (config.partition != "natural" or config.near_sizes == "equal")


def versions_kept(config: "Config") -> int:
    """Of how many models a late update may come. The code of Zeno++ counts delays from 0 to --max-delay."""
    return config.max_delay + 1 if (config.filter, config.filter_rule) == ("zeno++", "code") else config.max_delay


def defence_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    attackers, has_rule = settings["byzantine"], settings["aggregator"] != "mean" or bool(settings["pre_aggregator"])
    # A defence is asked for because someone may attack, whether or not an attacker is simulated.
    expects_attack = (has_rule or settings["filter"] == "kardam") and settings["recipe"] == "tuned"
    as_coded = settings["filter_rule"] == "code"
    return {
        "tolerate": max(1, attackers) if expects_attack else attackers,
        "study": bool(attackers or has_rule or settings["step_epsilon"]) and not settings["max_delay"],
        "zeno_rho": 0.001 if as_coded else zeno_rate(settings["primal_lr"]) / 50,
        "zeno_slack": 0.0 if as_coded else 0.1,
    }


def zeno_rate(primal_lr: float | str) -> float:
    """The rate for which the paper's ρ is meant."""
    return ZENO_RATE if isinstance(primal_lr, str) else primal_lr
