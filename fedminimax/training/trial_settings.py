"""The settings with which a run is tried on made-up rows, before anything is known of the real ones."""

from typing import Any

from fedminimax.config import Config
from fedminimax.config.catalog import ALGORITHMS, ALL_MODELS, GENERATED_BY, TASKS
from fedminimax.config.roles import Role
from fedminimax.config.settings import with_role

# The kind of data that the made-up rows count as. It needs no encoding.
TRIAL_KIND = "npz"


def trial_shape(config: Config) -> tuple[int, ...]:
    """Return the shape of a made-up row. Every built-in model takes small images, but the one for CAN logs."""
    return (8, 1, 32) if config.model == "can-cnn" else (1, 28, 28)


def for_any_data(config: Config) -> Config:
    """Return the settings without what depends on the data: labels, trained weights, and code for one shape."""
    changes: dict[str, Any] = {"positive": ("1",) if config.positive else (), "init": "", "freeze": ()}
    # The trial's network may lack the layers that are named, and a task that allows fine-tuning allows those too.
    changes |= {"personal": (), "fine_tune_steps": config.fine_tune_steps or len(config.personal)}
    used = TASKS.load(config.task).settings if config.task in TASKS else ()
    if "constraint" in used:
        changes |= {"constraint": "false_positive_rate"}
    if config.fair_groups != "clients":
        changes |= {"fair_groups": "classes"}
    if config.task not in TASKS:
        changes |= {"task": "auc", "task_args": {}, "loss": "auc_square"}
        if config.algorithm not in ALGORITHMS:  # It may need that very task.
            changes |= {"algorithm": "Local_SGDA", "algorithm_args": {}}
    if config.task not in TASKS or str(config.model) not in ALL_MODELS or config.model in GENERATED_BY:
        changes |= {"model": "small-gan" if "latent_size" in used else "linear", "model_args": {}}
    if "latent_size" in used and ("model" in changes or "model" not in config.given):
        changes |= {"batch_norm": "group"}  # The generator that the data calls for may have no BatchNorm.
    # --init is left out, but not the network that it names.
    return config.replace(**{name: getattr(config, name) for name in with_role(Role.LENT)} | changes)
