"""Where a run's settings came from, which its folds and baselines must know.

A resumed run takes every stored setting as given. Its parts have other rows and clients, so they must work out for
themselves what the run once did, such as a table's penalty. They are then the same whether or not it was stopped.
"""

from fedminimax.config import Config
from fedminimax.config.settings import SETTINGS

# The names of the settings that the first command has `given`, of those that the data then `settled`, and of the
# `model_args` that it added.
Origins = dict[str, list[str]]

# This stands in where a run has no record, for a part that has begun and so has values of its own.
UNRECORDED: Origins = {"given": list(SETTINGS), "settled": ["l2"], "model_args": ["knots", "numbers"]}


def origins_of(asked: Config, assembled: Config) -> Origins:
    # An algorithm's arguments are settled by its code, and not by the data.
    left_out = SETTINGS.keys() - asked.given - {"model_args", "algorithm_args"}
    return {
        "given": sorted(asked.given),
        "settled": sorted(name for name in left_out if getattr(asked, name) != getattr(assembled, name)),
        "model_args": sorted(assembled.model_args.keys() - asked.model_args.keys()),
    }


def as_begun(config: Config, origins: Origins) -> Config:
    """Return a run's settings without those that its first command left out."""
    if not origins:
        return config
    config = unsettled(config, origins)
    defaults = {name for name in config.given.difference(origins["given"]) if SETTINGS[name].fixed}
    while True:
        begun = config.replace(**dict.fromkeys(defaults))
        # The run keeps a default that has changed since, and others may follow from it.
        changed = {name for name in defaults if getattr(begun, name) != getattr(config, name)}
        if not changed:
            return begun
        defaults -= changed


def unsettled(config: Config, origins: Origins) -> Config:
    """Return the settings without what the data has settled."""
    changes: dict[str, object] = dict.fromkeys(origins["settled"])
    if "model_args" in config.given:
        added = origins["model_args"]
        changes["model_args"] = {key: value for key, value in config.model_args.items() if key not in added}
    return config.replace(**changes)
