"""Clients under `--dp example`. An algorithm's method runs on them unchanged."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedminimax.compute.examples import ExampleClipper
from fedminimax.data.dataset import Indices
from fedminimax.federation.clients import Clients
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


class PrivateExamples(Clients):
    """Every field is a noisy sum of clipped per-example fields, as in DP-SGD. No loss and no buffer leaves."""

    def __init__(self, budget: Budget, clipper: ExampleClipper, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._budget, self._clipper, self._place = budget, clipper, (self._request.round, self._request.phase)
        self._noise = Noise(self._ids, lambda client: budget.secret.stream("noise", *self._place, client))
        self._sizes = np.array([len(rows) for rows in self._rows], dtype=np.int64)
        self._expected = np.minimum(self._sizes, self._spec.batch_size)
        # For each draw, how many fields have been taken on it.
        self._uses: list[int] = []
        self._full_fields = 0
        # Latent noise and dropout go by a row's place, so they too must be secret.
        self._seed = int(budget.secret.stream("modules", *self._place).integers(2**32))

    def batches(self, steps: int) -> Iterator[Batch]:
        nothing = torch.empty(len(self), 0)
        rngs = [self._budget.secret.stream("batches", *self._place, client, len(self._uses)) for client in self._ids]
        for _ in range(steps):
            counts = [rng.binomial(n, b / n) for rng, n, b in zip(rngs, self._sizes, self._expected, strict=True)]
            chosen = [
                rng.choice(n, count, replace=False) for rng, n, count in zip(rngs, self._sizes, counts, strict=True)
            ]
            self._uses.append(0)
            yield Draw(nothing, nothing, self._ids, self._seed, (*self._place, len(self._uses) - 1), chosen=chosen)

    def batch_of_round(self) -> Batch:
        """A fresh draw in each phase, since the accountant takes the phases' draws for independent."""
        return next(self.batches(1))

    def field(self, z: Tensor, batch: Batch, *, track: bool = True) -> Tensor:
        assert isinstance(batch, Draw), "under --dp example, a batch must come from clients.batches"
        self._uses[batch.place[2]] += 1
        return self._private_mean(z, batch.chosen, batch.place[2], self._expected, all_rows=False)

    def field_change(self, z: Tensor, start: Tensor, batch: Batch) -> Tensor:
        return self.field(z, batch).sub_(self.field(start, batch))

    def full_field(self, z: Tensor, *, track: bool = False) -> Tensor:
        self._full_fields += 1
        return self._private_mean(z, list(map(np.arange, self._sizes)), 0, self._sizes, all_rows=True)

    def package(self, reply: Reply) -> Replies:
        releases = Counter(filter(None, self._uses)) + Counter({ALL_ROWS: self._full_fields})
        return Replies(self._ids, reply.vectors, {}, {}, self._gradients, releases, self._noise.seconds)

    def _private_mean(self, z: Tensor, chosen: list[Indices], step: int, counts: Indices, all_rows: bool) -> Tensor:
        """The sum is divided by the expected count, since the true one is secret."""
        z, bound = z.expand(len(self), -1), self._spec.optimiser.clip
        total = self._clipped_sum(z, chosen, step) if self._ids else torch.zeros_like(z)
        total = self._noise.added(total, [bound * self._budget.multiplier(client, all_rows) for client in self._ids])
        self._gradients += int(counts.sum()) * self.game.task.gradients_per_sample
        return self._engine.penalise(total.div_(self._on_device(counts)[:, None]), z)

    def _clipped_sum(self, z: Tensor, chosen: list[Indices], step: int) -> Tensor:
        members, places = np.repeat(np.arange(len(self)), list(map(len, chosen))), np.concatenate(chosen)
        rows = np.concatenate([own[some] for own, some in zip(self._rows, chosen, strict=True)])
        total, size = torch.zeros_like(z), self._clipper.at_a_time
        for piece in (slice(start, start + size) for start in range(0, len(rows), size)):
            owners = members[piece]
            ids, spanned = [self._ids[owner] for owner in owners], slice(owners[0], owners[-1] + 1)
            taken, phase = self._planned(rows[piece, None]), self._request.phase
            inputs = self._fetch(taken, phase, [step] * len(taken))
            batch = self._batch(inputs, taken, ids, phase, step, examples=places[piece].tolist())
            buffers = {name: buffer.expand(len(ids), *buffer.shape) for name, buffer in self._request.buffers.items()}
            total[spanned] += self._clipper.clipped_sum(z[spanned], owners - owners[0], batch, buffers)
        return total
