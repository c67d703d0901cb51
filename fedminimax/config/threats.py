"""What the settings for hostile, private and late clients mean together, and which of them cannot be combined."""

import bisect
import math
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fedminimax.errors import InputError

if TYPE_CHECKING:
    from fedminimax.config.settings import Config

USUAL_FACTORS = {"little": 1.5, "empire": 1.1, "sign_flip": 10, "gaussian": 1, "coordinate": 1}
NEED_HONEST_REPLIES = ("little", "empire", "mimic", "coordinate")
IGNORE_F = ("mean", "median", "geometric_median", "centered_clipping")
MOST_SUBSETS = 200_000
# The rate for which the authors of Zeno++ state ρ. It follows the round's rate, so that the test is the same at any.
ZENO_RATE = 0.1
# A run with these settings has no attacker, defence or delay.
PEACEFUL: dict[str, Any] = {"byzantine": 0, "aggregator": "mean", "pre_aggregator": (), "tolerate": 0}
PEACEFUL |= {"study": False, "max_delay": 0, "filter": "none"}


def is_robust(config: "Config") -> bool:
    return config.aggregator != "mean" or bool(config.pre_aggregator)


def gathers(config: "Config") -> bool:
    """Whether the server looks at single replies, and not only at their mean."""
    return is_robust(config) or bool(config.byzantine or config.max_delay or config.study)


def worth_studying(settings: Mapping[str, Any]) -> bool:
    contested = settings["byzantine"] or settings["aggregator"] != "mean" or settings["pre_aggregator"]
    return bool(contested or settings["step_epsilon"]) and not settings["max_delay"]


def replies_add_up(config: "Config") -> bool:
    """Whether the server gets the exact mean of what the clients computed."""
    return not is_robust(config) and config.dp != "client"


def why_equal_weights(config: "Config") -> str:
    if is_robust(config):
        return "a robust rule weighs clients equally, since one could lie about its sample count"
    return "--dp client weighs clients equally" if config.dp == "client" else ""


def weighs_by_samples(config: "Config") -> bool:
    return config.weighting != "equal" and not why_equal_weights(config)


def weighs_rows_alike(config: "Config") -> bool:
    """Whether the objective is that of the pooled rows. If not, it is the mean of the clients' own."""
    return weighs_by_samples(config) and (config.weighting == "pooled" or config.clients_per_round > 1)


def usual_tolerance(settings: Mapping[str, Any]) -> int:
    """A defence is asked for because someone may attack, whether or not an attacker is simulated."""
    defends = settings["aggregator"] != "mean" or settings["pre_aggregator"] or settings["filter"] == "kardam"
    return max(1, settings["byzantine"]) if defends and settings["recipe"] == "tuned" else settings["byzantine"]


def zeno_defaults(settings: Mapping[str, Any]) -> dict[str, float]:
    if settings["filter_rule"] == "code":
        return {"zeno_rho": 0.001, "zeno_slack": 0.0}
    return {"zeno_rho": zeno_rate(settings["primal_lr"]) / 50, "zeno_slack": 0.1}


def zeno_rate(primal_lr: float | str) -> float:
    """The rate for which the paper's ρ is meant."""
    return ZENO_RATE if isinstance(primal_lr, str) else primal_lr


def versions_kept(config: "Config") -> int:
    """Of how many models a late update may come. The code of Zeno++ counts delays from 0 to --max-delay."""
    return config.max_delay + 1 if (config.filter, config.filter_rule) == ("zeno++", "code") else config.max_delay


def fewest_replies(config: "Config") -> int:
    return _after_drop_outs(config, config.clients_per_round)


def candidates_needed(config: "Config") -> int:
    """The fewest that leave the run's rules enough replies, whoever drops out."""

    def are_enough(candidates: int) -> bool:
        return not _too_few(config, _after_drop_outs(config, candidates), config.tolerate)

    return bisect.bisect_left(range(sys.maxsize), True, lo=1, key=are_enough)


def replies_needed(config: "Config") -> int:
    """The fewest with which the run's rules work."""
    cohort = config.clients_per_round
    return next((replies for replies in range(1, cohort) if not _too_few(config, replies, config.tolerate)), cohort)


def check_combinations(config: "Config") -> None:
    if config.step_epsilon and not config.clip:
        raise InputError("--step-epsilon scales its noise by --clip, which is 0. Give a --clip such as 0.01.")
    if config.filter != "none" and not config.max_delay:
        raise InputError(f"--filter {config.filter} judges updates that arrive one by one. Add --max-delay.")
    if not config.max_delay:
        return
    if config.clients_per_round != 1:
        raise InputError("with --max-delay, updates arrive one by one. Leave --clients-per-round out.")
    if is_robust(config):
        raise InputError("with --max-delay, an aggregator has one reply to work on. Use --filter zeno++ or kardam.")
    if config.byzantine and (config.attack in NEED_HONEST_REPLIES or config.attack_factor == "search"):
        attack = config.attack if config.attack in NEED_HONEST_REPLIES else "a search for its factor"
        raise InputError(
            f"with --max-delay, an attacker sees no honest reply, which {attack} needs. "
            "Use --attack sign_flip, label_flip, gaussian or nan, with a fixed factor."
        )


def check_counts(config: "Config") -> None:
    """Once a resumed run has filled in its settings, and the data has settled the number of clients."""
    clients, f = config.clients, config.tolerate
    if config.epsilon and config.dp == "none":
        raise InputError("--epsilon alone protects nothing. Add --dp example or --dp client, or give --epsilon 0.")
    if config.byzantine >= clients:
        raise InputError(f"--byzantine {config.byzantine} leaves none of the {clients} clients honest. Lower it.")
    if config.filter == "kardam" and clients <= 3 * f:
        raise InputError(
            f"kardam needs more than {3 * f} clients to tolerate {f}, and there are {clients}. "
            f"Give --tolerate {(clients - 1) // 3} or less, or use --filter zeno++."
        )
    fewest = fewest_replies(config)
    if is_robust(config) and (problem := _too_few(config, fewest, f)):
        dropping = " after drop-outs" * (fewest < config.clients_per_round)
        possible = next((less for less in reversed(range(min(f, fewest))) if not _too_few(config, fewest, less)), None)
        fixes = ["raise --clients-per-round"] * (config.clients_per_round < clients)
        fixes += ["lower --drop-ratio"] * bool(dropping)
        fixes += ["choose another rule"] if possible is None else [f"give --tolerate {possible} or less"]
        fix = ", or ".join(fixes).capitalize()
        raise InputError(f"{problem}, and a round may have {fewest} replies{dropping}. {fix}.")
    rows = _rows_left(config, config.clients_per_round)
    if config.aggregator in ("mda", "brute") and math.comb(rows, f) > MOST_SUBSETS:
        raise InputError(
            f"mda would compare more than {MOST_SUBSETS:,} subsets to leave {f} of {rows} replies out. "
            "Lower --clients-per-round or --tolerate, or use multi_krum."
        )


def caveats(config: "Config") -> list[str]:
    unsafe = "--step-epsilon reproduces an experiment, and gives no privacy guarantee. For one, use --dp."
    return [unsafe] * bool(config.step_epsilon) + _weak_defences(config)


def _weak_defences(config: "Config") -> list[str]:
    if not (is_robust(config) or config.filter == "kardam"):
        return []
    if config.aggregator == "mean" and config.pre_aggregator:
        return ["a pre-aggregator is meant to feed a robust rule, and --aggregator is mean."]
    present = config.byzantine if config.max_delay else min(config.byzantine, config.clients_per_round)
    if present > config.tolerate:
        return [f"there may be {present} hostile clients, more than --tolerate {config.tolerate}."]
    if not config.tolerate and config.aggregator not in IGNORE_F:
        return [f"with --tolerate 0, {config.aggregator} expects no hostile client. Say how many it must withstand."]
    return []


def _after_drop_outs(config: "Config", candidates: int) -> int:
    return candidates - max(0, math.ceil(config.drop_ratio * candidates) - 1)


def _too_few(config: "Config", replies: int, f: int) -> str:
    for index, name in enumerate([*config.pre_aggregator, config.aggregator]):
        rows, needed = _rows_left(config, replies, index), 2 * f + (3 if name.endswith("krum") else 1)
        if rows < needed and name not in ("mean", "bucketing"):
            unit = "replies" if rows == replies else f"buckets of {config.bucket_size}"
            return f"{name} needs {needed} {unit} to tolerate {f} hostile"
    return ""


def _rows_left(config: "Config", replies: int, after: int | None = None) -> int:
    return math.ceil(replies / config.bucket_size ** list(config.pre_aggregator[:after]).count("bucketing"))
