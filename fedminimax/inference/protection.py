"""What a model's card may say about privacy, and what it must add so as not to promise too much."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedminimax.config.catalog import is_hub_name


def protection(settings: Mapping[str, Any], spent: float | None, has_exact_figures: bool) -> Iterator[str]:
    """Yield the card's sentences. `spent` is the training's ε, if the run has logged it."""
    if settings.get("dp", "none") == "none":
        yield "The model was trained without differential privacy, so it may reveal training rows."
    elif settings.get("privacy_seed"):
        yield (
            "The model is not private. Its noise follows from --privacy-seed, which is stored with the run, so whoever "
            "has the run can take the noise off."
        )
    else:
        yield from _guarantee(settings, spent, has_exact_figures)
    if settings.get("secure_aggregation"):
        yield "The sites' updates were masked, so the coordinator saw only their sums."


def _guarantee(settings: Mapping[str, Any], spent: float | None, has_exact_figures: bool) -> Iterator[str]:
    covers_statistics = bool(settings.get("statistics_epsilon"))
    # The figures of held-out rows have the whole budget, however little of it the training has spent.
    epsilon = settings["epsilon"] if covers_statistics or spent is None else spent
    unit = "row" if settings["dp"] == "example" else "client"
    scope = "all that the run shares" if covers_statistics else "the weights alone"
    yield f"Each {unit} is protected with ε = {epsilon:.3g} and δ = {settings['delta']:g}, for {scope}."
    if unit == "row":
        yield "A person with several rows is protected less."
    else:
        yield "The server that trained the model is trusted."
    if settings.get("init") and not is_hub_name(settings["init"]):
        yield "ε does not cover what the starting model had learnt."
    if has_exact_figures or not covers_statistics:
        yield "This page has exact figures, which ε does not cover."
