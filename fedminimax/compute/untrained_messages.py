"""What the user is told of weights that would never train: their names, the likely cause and the fix."""

from collections.abc import Collection
from itertools import accumulate

from torch import Tensor, nn

from fedminimax.compute.game import Game, Slot
from fedminimax.compute.weight_trials import Call
from fedminimax.models.adapters import uncompiled_name
from fedminimax.models.copying import reachable
from fedminimax.models.shared_memory import sharing_memory
from fedminimax.utils.text import some

MOST_NAMED = 3


def layers_of(game: Game, numbers: Collection[int]) -> dict[str, list[int]]:
    """Return these slots under the names of the largest layers that have no other slot."""

    def enclosing(slot: Slot) -> list[str]:
        return list(accumulate(_name(game, slot).split("."), lambda path, word: f"{path}.{word}"))

    others = {name for number, slot in enumerate(game.slots) if number not in numbers for name in enclosing(slot)}
    layers: dict[str, list[int]] = {}
    for number in sorted(numbers):
        *outer, own = enclosing(game.slots[number])
        name = next((name for name in outer if name not in others), own)
        layers.setdefault(name, []).append(number)
    return layers


def _name(game: Game, slot: Slot) -> str:
    """The weights of the run's model have the names that --freeze takes."""
    is_the_model = game.networks.get(slot.part) is game.task.model
    return uncompiled_name(slot.name if is_the_model else f"{slot.part}.{slot.name}".strip("."))


def of_cut(game: Game, numbers: set[int], calls: dict[Tensor, Call]) -> str:
    slots = [game.slots[number] for number in sorted(numbers)]
    names = some((_name(game, slot) for slot in slots), MOST_NAMED)
    if (call := calls.get(slots[0].parameter)) and not call.has_gradients:
        cause = (
            "The layer runs without gradients, as under torch.no_grad() or in a re-entrant checkpoint whose inputs "
            "need none. Drop the no_grad, or checkpoint with use_reentrant=False"
        )
    else:
        cause = (
            "The path to the loss is cut or flat, as by detach(), .data, NumPy, argmax, rounding or a softmax over "
            "one chosen score. Make it differentiable"
        )
    can_freeze = all(game.networks.get(slot.part) is game.task.model for slot in slots) and len(slots) < len(game.slots)
    flag = f", or give --freeze {','.join(layers_of(game, numbers))}" if can_freeze else ""
    return (
        f"the loss depends on {names}, which no gradient reaches and which would never train. {cause}. "
        f"To keep such weights fixed, call requires_grad_(False) on them{flag}."
    )


def of_recast(game: Game) -> str:
    """Of weights whose type is not that of the others, with which they train as one vector."""
    slots = [slot for slot in game.slots if slot.parameter in game.recast]
    complex_ones = [slot for slot in slots if game.recast[slot.parameter].is_complex]
    names = some((_name(game, slot) for slot in complex_ones or slots), MOST_NAMED)
    if complex_ones:
        return (
            f"the imaginary part of {names} would never train, since all weights train as one vector of real numbers. "
            "Hold torch.view_as_real(w) as the parameter, and call torch.view_as_complex on it in the forward method."
        )
    first, came_as = _name(game, game.slots[0]), game.recast[slots[0].parameter]
    return (
        f"all weights train in the type of {first}, {game.dtype}, and {names} came as {came_as}. "
        "Give them one type, as with model.float(), and compute in that."
    )


def of_computed(paths: Collection[str]) -> str:
    return (
        f"the loss depends on {some(sorted(map(uncompiled_name, paths)), MOST_NAMED)}, which was computed once from a "
        "weight, so it is no parameter and would never train. Put the whole expression inside nn.Parameter(...), or "
        "compute it in the forward method. To keep it fixed, call detach() on it."
    )


def of_deadlock(game: Game, numbers: Collection[int]) -> str:
    names = some((_name(game, game.slots[number]) for number in sorted(numbers)), MOST_NAMED)
    return (
        f"{names} start at zero and give each other a gradient of zero, so they would never train. Start one of them "
        "at random values, as LoRA does with its A. To keep such weights fixed, call requires_grad_(False) on them."
    )


def of_zero_start(game: Game, numbers: Collection[int]) -> str:
    names = some(layers_of(game, numbers), MOST_NAMED)
    return f"{names} starts at zero, where no trial batch gives it a gradient, and may stay there. Start it elsewhere."


def of_shared_memory(game: Game) -> str:
    """Of weights that are tied only by their memory, if any of them trains."""
    for slot in game.slots:
        if names := sharing_memory(slot.parameter):
            return (
                f"{some(map(uncompiled_name, names), MOST_NAMED)} are separate parameters in the same memory, which "
                "training would untie. Give both layers the one parameter, as in b.weight = a.weight, or use "
                "a.weight.t() in the forward method."
            )
    return ""


def of_strays(game: Game, strays: list[Tensor], paths: dict[Tensor, str], calls: dict[Tensor, Call]) -> str:
    """Of weights that the losses use, and that belong to no player."""
    given = game.task.config.model
    originals = given.named_parameters() if isinstance(given, nn.Module) else ()
    if names := [uncompiled_name(name) for name, weight in originals if weight in set(strays)]:
        return (
            f"the run trains a copy of the model, and that copy still uses the original's {some(names, MOST_NAMED)}, "
            "which would never train. Reach each layer through self, and not through a global variable."
        )

    def is_fixed(weight: Tensor) -> bool:
        """A network in evaluation mode beside the model, such as a teacher, is not meant to train."""
        return weight in calls and not calls[weight].is_training and weight not in set(game.task.model.parameters())

    def name(weight: Tensor) -> str:
        owner = f" in a {type(calls[weight].layer).__name__}" if weight in calls else ""
        return paths.get(weight) or f"a weight of shape {tuple(weight.shape)}{owner}"

    if not (names := sorted(name(weight) for weight in strays if not is_fixed(weight))):
        return ""
    return (
        f"the loss depends on {some(names, MOST_NAMED)}, which is not among any player's parameters and would never "
        "train. Hold layers in an nn.ModuleList or nn.ModuleDict and tensors as nn.Parameter, and list a task's parts "
        "in its primal or dual. To keep such weights fixed, call requires_grad_(False) on them."
    )


def attribute_paths(game: Game) -> dict[Tensor, str]:
    """Return the attribute in which the model, another network or the task holds each tensor that wants a gradient."""
    paths: dict[Tensor, str] = {}
    for root in (vars(game.task), game.networks, game.task.model):
        paths |= {value: path for path, value in reachable(root) if isinstance(value, Tensor) and value.requires_grad}
    return paths


def of_unused(game: Game, numbers: Collection[int]) -> str:
    names = some(layers_of(game, numbers), MOST_NAMED)
    return f"no loss on a trial batch depends on {names}, which trains only where another batch uses it."


def of_nothing_to_train(game: Game) -> str:
    names = some(layers_of(game, range(len(game.slots))), MOST_NAMED)
    return f"no loss depends on {names}, so nothing would train. Compute the losses from it."
