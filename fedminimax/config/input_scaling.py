"""Which runs fit a scale to their arrays or images."""

from collections.abc import Mapping
from typing import Any

from fedminimax.config.catalog import MODELS, TABULAR, is_hub_name
from fedminimax.config.data_kinds import kind_of

# Tables are scaled as they are read, and the named datasets and CAN logs come on a sound scale.
ON_A_SOUND_SCALE = (*TABULAR, "named", "can")


def has_any_units(settings: Mapping[str, Any]) -> bool:
    """Whether the inputs are the user's own arrays or images."""
    return bool(settings.get("image_column")) or kind_of(settings.get("dataset", "digits")) not in ON_A_SOUND_SCALE


def why_as_given(settings: Mapping[str, Any]) -> str:
    """Say why a run fits no scale, whatever its data is. Stored settings may lack any that the run does not use."""
    model = settings.get("model")
    if not (isinstance(model, str) and (model in MODELS or is_hub_name(model))):
        return "the network is no built-in classifier"
    if settings.get("init"):
        return "the network starts trained"
    return "" if settings.get("dp", "none") == "none" else "a scale that is taken from the rows is not private"


def fits_scale(settings: Mapping[str, Any]) -> bool:
    return settings["scale_inputs"] and not why_as_given(settings) and has_any_units(settings)


def may_be_points(settings: Mapping[str, Any]) -> bool:
    """Whether a generator's rows may be points or signals, whose scale is fitted wherever that may be taken."""
    is_free = settings["dp"] == "none" and not settings["init"]
    return is_free and kind_of(settings["dataset"]) in ("npz", "code")
