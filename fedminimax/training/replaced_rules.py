"""What to tell of a half-finished run that an earlier release trained by other rules."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedminimax.compute.engine import Engine
from fedminimax.config.code_digests import is_own
from fedminimax.models.adapters import conversions_of
from fedminimax.models.modes import overrides_train
from fedminimax.tasks.gan.spread import keeps_spread


def replaced_rules(engine: Engine, saved: Mapping[str, Any]) -> list[str]:
    """`saved` is the state from which the run goes on."""
    changes = list(_changes(engine)) if saved["predates_conventions"] else []
    if engine.game.clipping.dual_bounds is not None and "clips_apart" not in saved["server"]["budget"]:
        changes.append("the two players' fields are clipped apart, and an automatic rate may be higher")
    if engine.game.clipping.weights and "flips_labels" not in saved["server"]["budget"]:
        changes.append("the limits may train a row towards the other label, and an automatic dual rate is higher")
    if "auto_rate" in saved["server"] and not saved["server"]["outcome"]:
        changes.append("the automatic rate goes on from where it stood under a new rule")
    if keeps_spread(engine.game.task.config) and engine.game.task.config.dp != "example" and saved["predates_spread"]:
        changes.append("the generator is penalised when its images vary less than a client's own")
    if not changes:
        return []
    return [f"an earlier release began this run. From here on, {'; '.join(changes)}."]


def _changes(engine: Engine) -> Iterator[str]:
    config = engine.game.task.config
    layers = [layer for network in engine.game.networks.values() for layer in network.modules()]
    # The method of a Hugging Face model only chooses kernels.
    if own := [layer for layer in layers if overrides_train(layer) and not hasattr(layer, "save_pretrained")]:
        yield f"{type(own[0]).__name__}.train() is called after each evaluation"
    if ending := conversions_of(engine.game.task.model).get("ending"):
        yield f"its model's final {ending} is undone"
    if is_own(config.model) or is_own(config.task):
        yield (
            "any Hugging Face model in it trains with dropout on, frozen layers stay in evaluation mode, and weights "
            "get their gradients through closures, re-entrant checkpoints and direct use too"
        )
