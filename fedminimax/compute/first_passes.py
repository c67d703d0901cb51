"""What a user's layers do on their first batch: set themselves up, or size a buffer to it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fedminimax.compute.game import Game
from fedminimax.compute.trial_pass import trial_batch, trial_losses
from fedminimax.errors import InputError
from fedminimax.models.adapters import uncompiled_name
from fedminimax.models.traces import Snapshot, traceless
from fedminimax.utils.randomness import borrowed_generators

# A summary of each weight, buffer and plain attribute, by its layer and its name.
Key = tuple[nn.Module, str]
State = dict[Key, Any]
# Two batches, by their rows. Made-up trial rows are only two.
ONE, OTHER = (0, 1), (-1, -1)
FLAG_VALUES = {"0.0", "1.0"}


def settle_layers(game: Game) -> str:
    """Let each layer that sets itself up in its first pass do so. Returns the fault, if one does that by the rows."""
    with borrowed_generators(0, game.task.device), torch.enable_grad():
        try:
            _find_scratch(game)
            return _initialise(game)
        except _PassError:  # The engine's own trial says what is wrong.
            return ""


class _PassError(Exception):
    """The task's losses have failed."""


def _losses(game: Game, rows: Sequence[int]) -> Tensor:
    """One pass in training, from the state that the networks are in."""
    batch = trial_batch(game, rows)
    try:
        return trial_losses(game, *game.read(), batch)[0].detach()
    except Exception as error:
        raise _PassError from error


def _find_scratch(game: Game) -> None:
    """A buffer that takes each batch's shape, as a spiking neuron's potential does, is no part of the model."""
    if not game.read_buffers():
        return
    shapes = []
    with traceless(*game.networks.values()):
        # A table that grows to the largest batch keeps its shape when a smaller one follows.
        for rows in ((0, 1, 0), ONE):
            _losses(game, rows)
            shapes.append({name: buffer.shape for name, buffer in game.read_buffers().items()})
    if not (names := [name for name, shape in shapes[1].items() if shapes[0].get(name, shape) != shape]):
        return
    if saved := [name for name in names if name in game.saved_names()]:
        raise InputError(
            f"the buffer {saved[0]} takes the shape of each batch, so it can be neither averaged nor saved. "
            "Register it with persistent=False."
        )
    game.scratch.update(names)
    if not torch.allclose(_losses_after(game, ONE), _losses_after(game, OTHER), equal_nan=True):
        raise InputError(
            f"the buffer {names[0]} carries each row's state into the next batch, which has other rows and may be "
            "another client's. Set it to zero at the start of the model's forward method."
        )


def _losses_after(game: Game, rows: Sequence[int]) -> Tensor:
    """Return the losses on one batch, where only the scratch buffers and plain attributes have seen another before."""
    z, buffers = game.read()
    with traceless(*game.networks.values()):
        _losses(game, rows)
        game.write(z, buffers)
        return _losses(game, ONE)


def _initialise(game: Game) -> str:
    start = _state(game)
    first, once = _first_pass(game, start, ONE, OTHER)
    if not once:
        return ""
    # A running maximum may be final after one batch too, but not in both orders.
    other_first, other_once = _first_pass(game, start, OTHER, ONE)
    if not (once := once & other_once):
        return ""
    snapshot = Snapshot(game.networks.values())
    _losses(game, ONE)
    snapshot.restore(besides={layer for layer, _ in once})
    # Where a flag has flipped, a buffer may go on learning from the values that it was initialised with.
    flagged = {key[0] for key in once if {start.get(key), first[key]} == FLAG_VALUES}
    by_rows = _differing(first, other_first)
    faulty = {key for key in by_rows if key in once or (key[0] in flagged and _is_registered(key))}
    return _of_initialising(game, faulty) if faulty else ""


def _first_pass(game: Game, start: State, rows: Sequence[int], next_rows: Sequence[int]) -> tuple[State, set[Key]]:
    """Return the state after a first pass, and what that pass has changed and a second one has not."""
    with traceless(*game.networks.values()):
        _losses(game, rows)
        first = _state(game)
        if not (changed := _differing(start, first)):
            return first, set()
        _losses(game, next_rows)
        return first, changed - _differing(first, _state(game))


def _of_initialising(game: Game, keys: set[Key]) -> str:
    name, layer = next(pair for pair in _layers(game) if any(pair[1] is layer for layer, _ in keys))
    attribute = min(attribute for owner, attribute in keys if owner is layer)
    return (
        f"{uncompiled_name(f'{name}.{attribute}'.strip('.'))} is initialised from the first batch that its "
        f"{type(layer).__name__} sees. Each client would do that with its own rows, and a mean of the results fits "
        "none. Turn that initialisation off, or run the module once in training mode, on rows that all clients may "
        "know, before you give it."
    )


def _layers(game: Game) -> Iterator[tuple[str, nn.Module]]:
    for part, network in game.networks.items():
        yield from network.named_modules(prefix="" if network is game.task.model else part)


def _state(game: Game) -> State:
    state: State = {}
    for _, layer in _layers(game):
        values = [*vars(layer).items(), *layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
        for name, value in values:
            if isinstance(value, Tensor):
                with suppress(RuntimeError, ValueError):  # A lazy layer that is never run holds it.
                    state[layer, name] = _summary(value.detach())
            elif isinstance(value, int | float):
                state[layer, name] = repr(float(value))
    return state


def _summary(tensor: Tensor) -> str:
    """It is text, so that a NaN equals itself."""
    if tensor.numel() == 1:
        return repr(float(tensor))
    values = tensor if tensor.dtype == torch.float64 else tensor.float()
    return repr([values.sum().item(), values.norm().item()])


def _differing(before: State, after: State) -> set[Key]:
    return {key for key, value in after.items() if before.get(key) != value}


def _is_registered(key: Key) -> bool:
    layer, name = key
    return name not in vars(layer)
