"""A validation's settings, as they travel to the sites."""

import json
from collections.abc import Mapping
from typing import Any

from fedminimax.config import Config, stored
from fedminimax.config.roles import Role
from fedminimax.config.settings import with_role
from fedminimax.errors import InputError, flag
from fedminimax.privacy.accounting import gaussian_multiplier
from fedminimax.privacy.mechanism import FOR_THRESHOLDS, Mechanism
from fedminimax.privacy.secret import Secret
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites import terms
from fedminimax.sites.validation.sheet import FOR_SLICES, FOR_WHOLE, part_of
from fedminimax.training.forecast import Needed

# Those that travel to the sites.
PRIVACY = ("fewest_rows", "secure_aggregation", "dp", "epsilon", "delta", "privacy_seed")
SHARED = ("label", "positive", "missing", "group_column", "time_format", *PRIVACY)
# The coordinator alone uses these. The time column travels among the slicings.
LOCAL = ("time_column", "seed", "out", "overwrite", "charts", "device", "dataset")
# The model's run lends these, since the sites' rows have the columns that training had.
LENT = ("group_column", "time_column", "time_format")
# The settings of the model's run with which a site builds its network and reads rows for it.
OF_MODEL = {
    *with_role(Role.NETWORK | Role.LENT),
    "task",
    "task_args",
    "base_task",
    "positive",
    "missing",
    "scale_inputs",
    "max_fpr",
}


def check(config: Config) -> None:
    if unused := sorted(config.given - {*SHARED, *LOCAL}):
        raise InputError(f"--validate trains nothing, and takes the model as it is. Leave {flag(unused[0])} out.")
    if config.dp == "client":
        raise InputError("a validation's figures cannot hide a whole site. Give --dp example.")
    if (config.dp == "none") != (not config.epsilon):
        raise InputError("a private validation needs both --dp example and --epsilon. Give both, or neither.")


def study_of(config: Config, model_settings: Mapping[str, Any]) -> pb.Study:
    settings = {name: json.dumps(stored.plain(getattr(config, name))) for name in SHARED}
    of_model = {name: value for name, value in model_settings.items() if name in OF_MODEL and name in terms.SHARED}
    of_model |= {name: stored.without_folders(of_model[name]) for name in ("model", "task")}
    study = pb.Study(settings=settings, given=sorted(config.given.intersection(SHARED)))
    study.validation.model_settings.update({name: json.dumps(value) for name, value in of_model.items()})
    return study


def mechanism_of(config: Config, key: str) -> Mechanism:
    """Return the one that all of a site's releases share. `key` is that of the site's noise."""
    deviation = gaussian_multiplier(config.epsilon, (1 - FOR_THRESHOLDS) * config.delta)
    return Mechanism(Secret(config.privacy_seed or key), deviation, FOR_THRESHOLDS * config.delta)


def forecast(config: Config, sites: int, columns: int) -> str:
    whole, each = (
        Needed.at(part_of(mechanism_of(config, ""), share, columns), sites) for share in (FOR_WHOLE, FOR_SLICES)
    )
    of_slices = f", and those of a subgroup or period {each}" if columns else ""
    return (
        f"At ε = {config.epsilon:g}, the figures of {sites} sites take {whole} rows of each class over all of "
        f"them{of_slices}."
    )
