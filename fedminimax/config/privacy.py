"""What a run's ε covers, as far as that follows from its settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from fedminimax.config.data_kinds import AT_SITES, TABULAR, kind_of
from fedminimax.errors import InputError

if TYPE_CHECKING:
    from fedminimax.config.settings import Config

# The sub-folder for all that ε does not cover.
PRIVATE = "private"
DEALS_BY_LABELS = ("label", "dirichlet", "shards")
# Of --epsilon. Gaussian releases add up in squares, so a third costs the training some 7% more noise.
FOR_COLUMNS_AND_LABELS, FOR_LABELS_ALONE = 1 / 3, 1 / 10


class Coverage(Protocol):
    """The settings, or any spec that holds these two."""

    @property
    def dp(self) -> str: ...
    @property
    def statistics_epsilon(self) -> float: ...


def covers_statistics(settings: Coverage) -> bool:
    """Whether nothing that may be shared is exact. Otherwise ε covers at most the weights."""
    return settings.dp != "none" and settings.statistics_epsilon > 0


def has_private_part(settings: Coverage, dataset: object) -> bool:
    """A coordinator needs none, since it hears nothing that is exact."""
    return covers_statistics(settings) and dataset not in AT_SITES


def working_folder(run: Path, config: "Config") -> Path:
    """Where a run keeps its checkpoints and its exact figures."""
    return run / PRIVATE if has_private_part(config, config.dataset) else run


def fits_columns(settings: Mapping[str, Any]) -> bool:
    return kind_of(settings["dataset"]) in TABULAR and not settings["image_column"]


def usual_statistics_epsilon(settings: Mapping[str, Any]) -> float:
    if settings["dp"] == "none":
        return 0
    return float(
        f"{settings['epsilon'] * (FOR_COLUMNS_AND_LABELS if fits_columns(settings) else FOR_LABELS_ALONE):.3g}"
    )


def check_privacy(config: "Config") -> None:
    if not config.epsilon:
        raise InputError("--dp needs --epsilon, the budget of the whole run. Give one, such as --epsilon 3.")
    if not config.clip:
        raise InputError("--dp scales its noise by --clip, which is 0. Give one such as --clip 1.")
    if config.step_epsilon:
        raise InputError("--step-epsilon gives no guarantee, and --dp adds noise of its own. Give --step-epsilon 0.")
    if config.baselines or (config.folds and not config.fold):
        given, fix = ("--baselines", "--baselines false") if config.baselines else ("--folds", "one --fold")
        raise InputError(f"{given} trains on the same rows again, which --epsilon does not cover. Give {fix}.")
    if config.dp == "example" and config.local_epochs:
        raise InputError("--dp example samples each batch anew, so there are no epochs. Give --local-steps instead.")
    if config.partition == "shared":
        raise InputError(
            "--partition shared gives each row to every client, which --epsilon does not cover. Change it."
        )
    if config.statistics_epsilon >= config.epsilon:
        raise InputError("--statistics-epsilon is a part of --epsilon, and leaves none for training. Lower it.")
    if covers_statistics(config) and (exact := _exact_use_of_rows(config)):
        raise InputError(
            f"{exact}, which --epsilon does not cover. Leave it out, or declare all but the training public with "
            "--statistics-epsilon 0."
        )


def _exact_use_of_rows(config: "Config") -> str:
    if config.patience:
        return "--patience stops by the exact validation figures"
    if config.filter in ("zeno++", "server_only"):
        return f"--filter {config.filter} steers the model by exact gradients on the validation rows"
    if config.partition in DEALS_BY_LABELS and kind_of(config.dataset) != "named":  # A named dataset is public.
        return f"--partition {config.partition} lets one row's label move other rows between clients"
    if config.imratio:
        return "--imratio keeps a number of rows that tells the exact count of negatives"
    if config.task == "fair" and config.fair_groups not in ("classes", "clients"):
        return f"--fair-groups {config.fair_groups} makes a group of every value of a column, however rare"
    return ""
