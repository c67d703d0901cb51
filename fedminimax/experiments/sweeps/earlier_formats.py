"""The defaults of a sweep that an earlier release began.

Its remaining runs keep them, or they could not be compared with the finished ones.
"""

from typing import Any

from fedminimax.config import Config
from fedminimax.config.input_scaling import fits_scale
from fedminimax.config.settings import SETTINGS
from fedminimax.config.values import AUTO

PAPERS_RULES = ("score", "ema", "model", "batch_size", "positive_share", "r1", "beta1", "server_beta1")


def implied_by_format(format: int, config: Config) -> dict[str, Any]:
    """Return the settings that such a sweep's run has, and that `config` has not."""
    if format > 2:
        return {}
    implied = implied_by_the_rate(config) if format == 1 else {}
    if config.model == "table-ensemble" and "model" not in {*config.given, *implied}:
        implied["model"] = "table-net"
    if fits_scale(vars(config)):
        implied["scale_inputs"] = False
    if not SETTINGS["cell_rules"].when(config):
        implied["cell_rules"] = 1
    return implied


def implied_by_the_rate(config: Config) -> dict[str, Any]:
    """In format 1, a given rate brought the papers' rules with it."""
    if config.recipe != "tuned":
        return {}
    if config.primal_lr == AUTO:
        # A user's own task and `saddle` were averaged too.
        return {} if config.personal or "ema" in config.given else {"ema": 0.99}
    published = config.replace(recipe="published")
    names = [*PAPERS_RULES, "weighting"] if published.weighting == "samples" else PAPERS_RULES
    implied = {name: getattr(published, name) for name in names if getattr(published, name) != getattr(config, name)}
    if published.model == "table-net":
        # Once these are given, the table's size does not settle them.
        implied |= {"l2": config.l2, "patience": config.patience}
    return {name: value for name, value in implied.items() if not SETTINGS[name].when(config)}
