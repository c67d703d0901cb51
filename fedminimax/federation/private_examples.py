"""The field under `--dp example`. An algorithm's method runs on it unchanged."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedminimax.compute.examples import ExampleClipper
from fedminimax.data.dataset import Indices
from fedminimax.federation.field import Field
from fedminimax.federation.group import Group
from fedminimax.federation.messages import Replies, Reply
from fedminimax.federation.noise import Noise
from fedminimax.privacy.accounting import ALL_ROWS
from fedminimax.privacy.budget import Budget
from fedminimax.tasks import Batch


@dataclass(frozen=True, kw_only=True)
class Draw(Batch):
    """A Poisson sample of each client's rows. It shows an algorithm none of them."""

    # For each client, places among its rows.
    chosen: list[Indices]


class PrivateField(Field):
    """Every field is a noisy sum of clipped per-example fields, as in DP-SGD. No loss and no buffer leaves.

    Whatever is computed from these fields, by an algorithm or by a wrapper, is therefore within ε too.
    """

    def __init__(self, group: Group, budget: Budget, clipper: ExampleClipper) -> None:
        self._group = group
        self._budget = budget
        self._clipper = clipper
        self._place = (group.request.round, group.request.phase)
        self._noise = Noise(group.ids, lambda client: budget.secret.stream("noise", *self._place, client))
        # Latent noise and dropout go by a row's place, so they too must be secret.
        self._seed = int(budget.secret.stream("modules", *self._place).integers(2**32))
        self._sizes = group.sizes()
        self._expected = np.minimum(self._sizes, group.spec.batch_size)
        self.buffers = group.buffers(len(group))
        # For each draw, how many fields have been taken on it.
        self._uses: list[int] = []
        self._full_fields = 0
        self._gradients = 0

    def batches(self, steps: int) -> Iterator[Batch]:
        ids, nothing = self._group.ids, torch.empty(len(self._group), 0)
        rngs = [self._budget.secret.stream("batches", *self._place, client, len(self._uses)) for client in ids]
        for _ in range(steps):
            chosen = list(map(_poisson_sample, rngs, self._sizes, self._expected))
            self._uses.append(0)
            yield Draw(nothing, nothing, ids, self._seed, (*self._place, len(self._uses) - 1), chosen=chosen)

    def batch_of_round(self) -> Batch:
        """It is drawn afresh in each phase, since the accountant takes the phases' draws for independent."""
        return next(self.batches(1))

    def on_batch(self, z: Tensor, batch: Batch, track: bool) -> Tensor:
        assert isinstance(batch, Draw), "under --dp example, a batch must come from clients.batches"
        _, _, step = batch.place
        self._uses[step] += 1
        return self._private_mean(z, batch.chosen, step, self._expected, all_rows=False)

    def on_all_rows(self, z: Tensor, track: bool) -> Tensor:
        self._full_fields += 1
        return self._private_mean(z, list(map(np.arange, self._sizes)), 0, self._sizes, all_rows=True)

    def package(self, reply: Reply, logged: dict[str, Tensor]) -> Replies:
        releases = Counter(filter(None, self._uses)) + Counter({ALL_ROWS: self._full_fields})
        return Replies(self._group.ids, reply.vectors, {}, {}, self._gradients, releases, self._noise.seconds)

    def _private_mean(self, z: Tensor, chosen: list[Indices], step: int, counts: Indices, all_rows: bool) -> Tensor:
        """The sum is divided by the expected count, since the true one is secret."""
        group = self._group
        z = z.expand(len(group), -1)
        total = self._noisy(self._clipped_sum(z, chosen, step) if group.ids else torch.zeros_like(z), all_rows)
        self._gradients += int(counts.sum()) * group.game.task.gradients_per_sample
        return group.engine.penalise(self._clipper.restored(total).div_(group.on_device(counts)[:, None]), z)

    def _noisy(self, total: Tensor, all_rows: bool) -> Tensor:
        bound, clients = self._group.spec.optimiser.clip, self._group.ids
        return self._noise.added(total, [bound * self._budget.multiplier(client, all_rows) for client in clients])

    def _clipped_sum(self, z: Tensor, chosen: list[Indices], step: int) -> Tensor:
        group, total = self._group, torch.zeros_like(z)
        # For each example: its client's place in the group, its place among that client's rows, and its row.
        members = np.repeat(np.arange(len(group)), list(map(len, chosen)))
        places = np.concatenate(chosen)
        rows = np.concatenate([own[some] for own, some in zip(group.rows, chosen, strict=True)])
        for start in range(0, len(rows), self._clipper.at_a_time):
            piece = slice(start, start + self._clipper.at_a_time)
            owners = members[piece]
            ids, spanned = [group.ids[owner] for owner in owners], slice(owners[0], owners[-1] + 1)
            batch = group.batch_of(rows[piece, None], ids, step, self._seed, examples=places[piece].tolist())
            total[spanned] += self._clipper.clipped_sum(z[spanned], owners - owners[0], batch, group.buffers(len(ids)))
        return total


class NoiselessField(PrivateField):
    """The same clipped field for a model that stays with its client. ε does not cover it, so it must never be sent."""

    def _noisy(self, total: Tensor, all_rows: bool) -> Tensor:
        return total

    def package(self, reply: Reply, logged: dict[str, Tensor]) -> Replies:
        raise AssertionError("a field without noise may not be sent")


def _poisson_sample(rng: np.random.Generator, size: int, expected: int) -> Indices:
    """Return places below `size`, each of which is drawn by itself, so many on average."""
    return rng.choice(size, rng.binomial(size, expected / size), replace=False)
