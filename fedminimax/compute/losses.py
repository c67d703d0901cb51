"""A task's losses at a point. Of an ensemble, each member and each blend gets the task's loss by itself."""

import torch
from torch import Tensor

from fedminimax.compute.game import Game
from fedminimax.errors import InputError
from fedminimax.models.ensemble import Blend
from fedminimax.tasks import Batch, Losses
from fedminimax.tasks.cross_fitting import FOLD, parts_for
from fedminimax.tasks.task import Point


def losses_at(game: Game, point: Point, batch: Batch) -> Losses:
    """Return each player's loss for each client and sample."""
    if not game.blends:
        return _checked(game, point, batch)
    blend, *_ = game.blends.values()
    weights = _weights(blend, batch).to(game.dtype)
    primal, dual, logged = _checked(game, _OfMembers(point, game.blends), batch.for_members(weights.shape[-1]))

    def mean(losses: Tensor) -> Tensor:
        return (losses.unflatten(1, weights.shape[1:]) * weights).sum(-1)

    return Losses(mean(primal), None if dual is None else mean(dual), logged)


def _checked(game: Game, point: Point, batch: Batch) -> Losses:
    found = game.task.losses(point, batch)
    if isinstance(found, Tensor):
        raise InputError("the task's losses returns a tensor. Wrap it, as in `return Losses(loss)`.")
    losses = Losses(*found)
    if losses.primal.dim() != 2 or len(losses.primal) != len(batch.labels):
        raise InputError(
            f"the task's losses have shape {tuple(losses.primal.shape)}. Give one for each client and sample."
        )
    return losses


class _OfMembers:
    """A point at which an ensemble gives a row of outputs for each sample and member, the blends included.

    The task's other variables descend the mean of those rows' losses. Each member descends the whole of its own, so
    that a rate means what it does for a single network.
    """

    def __init__(self, point: Point, blends: dict[str, Blend]) -> None:
        self._point, self._blends = point, blends

    def __getitem__(self, variable: str) -> Tensor:
        return self._point[variable]

    def run(self, network: str, inputs: Tensor, *, track: bool = True) -> Tensor:
        if network not in self._blends:
            return self._point.run(network, inputs, track=track)
        learners = self._blends[network].members + 1
        outputs = self._point.run(network, _with_gradient_times(1 / learners, inputs), track=track)
        return _with_gradient_times(learners, outputs).flatten(1, 2)


def _with_gradient_times(factor: float, x: Tensor) -> Tensor:
    return x.detach().lerp(x, factor) if x.requires_grad else x


def _weights(blend: Blend, batch: Batch) -> Tensor:
    """Return the weight of each member's and each blend's loss, as [clients, samples, members + folds]."""
    if FOLD in batch.fields:
        share = 1 / parts_for(blend.folds)
        is_left_out = batch.fields[FOLD].unsqueeze(-1) == torch.arange(blend.folds, device=batch.labels.device)
        of_members, of_blends = ~is_left_out / (1 - share), is_left_out / (share * blend.folds)
    else:  # Every member learns these rows, so they say nothing of the blend.
        of_members = torch.ones(*batch.labels.shape[:2], blend.folds, device=batch.labels.device)
        of_blends = torch.zeros_like(of_members)
    return torch.cat([*[of_members] * (blend.members // blend.folds), of_blends], -1) / (blend.members + 1)
