"""A pass of the task's losses on the rows for trials, before any client has trained."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedminimax.compute.game import Buffers, Game
from fedminimax.compute.losses import losses_at
from fedminimax.compute.points import ResidentPoint
from fedminimax.tasks import Batch
from fedminimax.utils.inputs import in_precision
from fedminimax.utils.randomness import seed_all


def trial_batch(game: Game, rows: Sequence[int], trial: int = 0, round: int = 0) -> Batch:
    """Return one client's batch. The numbers of the rows wrap around."""
    samples = game.task.network_builder.trial_rows
    indices = torch.tensor([rows], device=game.task.device) % len(samples)
    inputs = in_precision(samples.inputs(indices), game.dtype)
    return Batch.of(samples, inputs, indices, [0], 0, (round, "trial", trial))


def trial_losses(game: Game, z: Tensor, buffers: Buffers, batch: Batch) -> list[Tensor]:
    """Return what each player descends, computed by the task's own modules in training mode."""
    _, _, trial = batch.place
    seed_all(trial, game.task.device)  # Layers that are skipped at random must be the same in each pass of a trial.
    primal, dual, _ = losses_at(game, ResidentPoint(game, {}, z, buffers, batch), batch)
    return [primal] if dual is None else [primal, dual]
