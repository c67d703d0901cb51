"""Where a run's settings came from, which its folds and baselines must know.

A resumed run takes every stored setting as given. Its parts have other rows and clients, so they must work out for
themselves what the run once did, such as a table's penalty. They are then the same whether or not it was stopped.
"""

import math

from fedminimax.config import Config
from fedminimax.config.settings import SETTINGS
from fedminimax.runs.storage.folder import RunFolder
from fedminimax.tasks import Task
from fedminimax.tasks.table_defaults import for_table
from fedminimax.training.build import Components
from fedminimax.training.finishing import against_overfitting

# The names of the settings that the first command has `given`, of those that the data then `settled`, and of the
# `model_args` that it added.
Origins = dict[str, list[str]]


def note_origins(folder: RunFolder, asked: Config, components: Components) -> None:
    """Only the first launch knows them, since later ones are given the stored settings."""
    if not folder.origins:
        folder.origins = _likely_origins(components.task) if folder.found else origins_of(asked, components.config)


def origins_of(asked: Config, assembled: Config) -> Origins:
    # An algorithm's arguments are settled by its code, and not by the data.
    left_out = SETTINGS.keys() - asked.given - {"model_args", "algorithm_args"}
    return {
        "given": sorted(asked.given),
        "settled": sorted(name for name in left_out if getattr(asked, name) != getattr(assembled, name)),
        "model_args": sorted(assembled.model_args.keys() - asked.model_args.keys()),
    }


def _likely_origins(task: Task) -> Origins:
    """For a run that has no record. A value is taken to be settled if it is the one that the rows would settle."""
    config = task.config
    found = against_overfitting(task, highest_loss=math.inf)  # Such a run's penalty grew with its classes.
    settled = [name for name, value in found.items() if getattr(config, name) == value]
    unknotted = config.settled(model_args={key: value for key, value in config.model_args.items() if key != "knots"})
    is_usual = for_table(unknotted, task.dataset) == {"model_args": config.model_args}
    added = ["knots", "numbers"] if is_usual else ["numbers"] if config.model == "table-net" else []
    return {"given": sorted(config.given), "settled": settled, "model_args": added}


def as_begun(config: Config, origins: Origins) -> Config:
    """Return a run's settings without those that its first command left out."""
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
