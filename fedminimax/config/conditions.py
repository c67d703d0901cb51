"""When a setting has an effect."""

from collections.abc import Callable
from typing import Any

from fedminimax.config.code_digests import is_own
from fedminimax.config.data_kinds import AT_SITES, kind_of
from fedminimax.config.input_scaling import has_any_units, why_as_given
from fedminimax.config.migrations import depends_on_conventions
from fedminimax.errors import flag

# Takes the run's settings. Says why the setting has no effect on that run, or nothing if it has one.
Condition = Callable[[Any], str]


def always(config: Any) -> str:
    return ""


def at_sites(config: Any) -> str:
    return "" if config.dataset in AT_SITES else "the clients are simulated"


def has_conventions(config: Any) -> str:
    return "" if depends_on_conventions(vars(config)) else "the releases read this data and this model alike"


def may_scale_inputs(config: Any) -> str:
    return why_as_given(vars(config)) if has_any_units(vars(config)) else "the inputs are no arrays or images of yours"


def own(part: str) -> Condition:
    return lambda config: "" if is_own(getattr(config, part)) else f"{flag(part)} names no code of yours"


def on(*switches: str) -> Condition:
    return lambda config: "" if any(getattr(config, name) for name in switches) else f"{flag(switches[0])} is off"


def either(*conditions: Condition) -> Condition:
    return lambda config: conditions[0](config) if all(each(config) for each in conditions) else ""


def both(first: Condition, second: Condition) -> Condition:
    return lambda config: first(config) or second(config)


def lists(name: str, item: str) -> Condition:
    return lambda config: "" if item in getattr(config, name) else f"{flag(name)} has no {item}"


def equals(name: str, *accepted: str) -> Condition:
    return lambda config: "" if getattr(config, name) in accepted else f"{flag(name)} is {getattr(config, name)}"


def data_is(*kinds: str, otherwise: str) -> Condition:
    """`kinds` may also hold the names of built-in datasets."""
    return lambda config: "" if config.dataset in kinds or kind_of(config.dataset) in kinds else otherwise
