"""What a run's ε covers, as far as that follows from its settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from fedminimax.config.catalog import TABULAR
from fedminimax.config.data_kinds import AT_SITES, kind_of
from fedminimax.errors import InputError

if TYPE_CHECKING:
    from fedminimax.config.settings import Config

# The sub-folder for all that ε does not cover.
PRIVATE = "private"
# Of --epsilon. Gaussian releases add up in squares, so a third costs the training some 7% more noise.
FOR_COLUMNS_AND_LABELS, FOR_LABELS_ALONE = 1 / 3, 1 / 10
# A run with limits also counts its groups and its calls, and a generator its spellings. With this, their encodings are
# as good as any other.
WITH_FURTHER_COUNTS = 1 / 2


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
    share = FOR_COLUMNS_AND_LABELS if fits_columns(settings) else FOR_LABELS_ALONE
    tasks = (settings["task"], settings["base_task"])
    if "constrained" in tasks or ("gan" in tasks and fits_columns(settings)):
        share = WITH_FURTHER_COUNTS
    return float(f"{settings['epsilon'] * share:.3g}")


def check_privacy(config: "Config") -> None:
    if not config.epsilon:
        raise InputError("--dp needs --epsilon, the budget of the whole run. Give one, such as --epsilon 3.")
    if not config.clip:
        raise InputError("--dp scales its noise by --clip, which is 0. Give one such as --clip 1.")
    if config.statistics_epsilon >= config.epsilon:
        raise InputError("--statistics-epsilon is a part of --epsilon, and leaves none for training. Lower it.")
