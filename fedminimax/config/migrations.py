"""Settings that runs of format 1 did not store, with the values that make such a run go on as it began."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fedminimax.config.code_digests import is_own

Settings = Mapping[str, Any]


class Added(NamedTuple):
    earlier: Any
    # Whether a run with these stored settings uses it. A run stores only what it uses.
    is_used: Callable[[Settings], bool]
    # Whether a new run that is made from such a run's config.toml takes it too.
    is_inherited: bool = True


ADDED = {
    "score": Added("sigmoid", lambda stored: "score_start" in stored),
    "prevalence": Added("pooled", lambda stored: "score_start" in stored),
    "scaling": Added("exact", lambda stored: "categorical" in stored),
    # It never travels to sites, whose study is of format 1 if it lacks scaling too.
    "strict": Added(False, lambda stored: "categorical" in stored and "scaling" not in stored, is_inherited=False),
    "strata": Added(
        False, lambda stored: stored.get("aggregator", "mean") != "mean" or bool(stored.get("pre_aggregator"))
    ),
    "filter_rule": Added("paper", lambda stored: stored.get("filter") in ("zeno++", "kardam")),
    "stage_anchor": Added("start", lambda stored: stored.get("algorithm") in ("CODA_Plus", "CODASCA")),
    "clip_value": Added(0, lambda stored: stored.get("algorithm") in ("CODA_Plus", "CODASCA")),
    "model_output": Added("logits", lambda stored: is_own(stored.get("model", ""))),
    "statistics_epsilon": Added(0, lambda stored: stored.get("dp", "none") != "none", is_inherited=False),
    # It never travels to sites, whose study is of format 1 if it lacks model_output too.
    "whole_files": Added(False, lambda stored: "pixel_range" in stored and "model_output" not in stored),
}


def completed(stored: Settings, for_a_new_run: bool = False) -> dict[str, Any]:
    """A run's stored settings, of any format, as this release would store them."""
    wanted = ((name, added) for name, added in ADDED.items() if added.is_inherited or not for_a_new_run)
    # The stored ones keep their order, so that a file that is written back stays the same.
    return {**stored} | {name: added.earlier for name, added in wanted if name not in stored and added.is_used(stored)}


def as_in_format_1(settings: Settings) -> dict[str, Any]:
    """Without what `completed` adds. A digest of these stays the same from release to release."""
    return {name: value for name, value in settings.items() if name not in ADDED or value != ADDED[name].earlier}
