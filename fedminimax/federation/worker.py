"""The clients' side of a round: turns a request into replies, and encodes them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from fedminimax.compute.engine import Engine
from fedminimax.compute.examples import ExampleClipper
from fedminimax.compute.game import Game
from fedminimax.compute.personal import OWN, PersonalLayers
from fedminimax.compute.store import ClientStore, Shape, StateLayout
from fedminimax.config.step_counts import step_range
from fedminimax.data import Partition
from fedminimax.data.dataset import Indices
from fedminimax.federation.clients import Clients
from fedminimax.federation.field import ExactField, Field
from fedminimax.federation.group import Blur, ClientSpec, Group
from fedminimax.federation.grouping import groups, takes_unequal_steps
from fedminimax.federation.load import Overshoot
from fedminimax.federation.messages import Rates, Replies, Reply, Request
from fedminimax.federation.personal import PersonalField
from fedminimax.federation.private_examples import NoiselessField, PrivateField
from fedminimax.federation.sampling import step_counts
from fedminimax.federation.steadying import Steadying
from fedminimax.federation.transforms import ReplyTransform, Senders
from fedminimax.privacy.budget import Budget


class ClientCode(Protocol):
    """An algorithm, as far as a worker knows it. Its client methods are found by name."""

    @property
    def client_state(self) -> tuple[str, ...]: ...

    @property
    def fields_sent(self) -> tuple[str, ...]: ...

    def state_shape(self, name: str, game: Game) -> Shape: ...

    def rate_scale(self, round: int) -> float: ...

    def taking(self, steps: int) -> Self: ...


class Worker:
    def __init__(
        self,
        spec: ClientSpec,
        code: ClientCode,
        engine: Engine,
        partition: Partition,
        transforms: Sequence[ReplyTransform],
        layout: StateLayout,
        memory_bytes: int,
        personal: PersonalLayers,
        budget: Budget | None = None,
    ) -> None:
        self._spec, self._code, self._engine, self._partition, self._layout = spec, code, engine, partition, layout
        self.sampling, self.sizes = spec.sampling, partition.sizes
        self.transforms, self.store, self.budget = transforms, ClientStore(layout.blank, memory_bytes), budget
        self.personal = personal
        # A site sets this before each masked reply.
        self.blur: Blur | None = None
        # A z whose personal layers are those with which a client begins.
        self._first = engine.game.read()[0] if personal.state_size else None
        self._clipper = ExampleClipper(engine, spec.optimiser.clip) if budget and budget.protects_examples else None

    def rates(self, unscheduled: Rates, round: int) -> Rates:
        return unscheduled.times(self._spec.schedule.at(round, self._code.rate_scale(round)))

    def work_of(self, request: Request, client: int) -> tuple[Rates, int]:
        """The rates and the number of steps with which a client answers."""
        steps = step_counts(self.sampling, request.round, np.array([client]), self.sizes)
        return self.rates(request.rates, request.round), int(steps[0])

    def answer(self, request: Request, clients: Indices) -> Iterator[Replies]:
        answers = self._answers(request, clients)
        if not (self.budget and isinstance(self.sampling.local_steps, str)):
            return answers
        # Every client is charged for the most steps, as an empty group is, and so as in the dry run.
        (blank,) = self._answers(request, clients[:0])
        return (replace(replies, releases=blank.releases) for replies in answers)

    def clients(self, ids: list[int], steps: Indices, request: Request, state: dict[str, Tensor]) -> Clients:
        """Return a group as an algorithm's method gets it, with its field in the wrappers that the run asks for."""
        spec, rates = self._spec, self.rates(request.rates, request.round)
        group = Group(ids, steps, request, spec, self._engine, self._partition, self.blur)
        cohort = spec.sampling.clients_per_round
        overshoot = Overshoot(group.game, rates.primal, cohort, len(ids)) if spec.measures_load else None
        field: Field
        if self.budget and self._clipper:
            field = PrivateField(group, self.budget, self._clipper)
        else:
            field = ExactField(group, overshoot)
        if self._first is not None:
            weights, statistics = self.personal.unpacked(state[OWN], self._first, request.buffers)
            field = PersonalField(field, self.personal, weights, statistics, self.steadying())
        return Clients(group, field, state, rates, overshoot)

    def steadying(self) -> Steadying | None:
        """For steps that move a client's own model. Only a client-level private run cannot see them run away."""
        return Steadying() if self.budget and not self.budget.protects_examples else None

    def client_alone(self, request: Request, client: int, steps: int) -> Clients:
        """Return one client outside any round. It has no state, and its field has no noise even under --dp."""
        group = Group([client], np.array([steps]), request, self._spec, self._engine, self._partition)
        rates = self.rates(request.rates, max(0, request.round - 1))
        field: Field = ExactField(group, None)
        if self.budget and self._clipper:  # The rates, and the game itself, were fitted to rows that are clipped.
            field = NoiselessField(group, self.budget, self._clipper)
        return Clients(group, field, {}, rates, None)

    def _answers(self, request: Request, clients: Indices) -> Iterator[Replies]:
        for ids, steps in self._groups(request, clients):
            method = getattr(self._code.taking(int(steps[0])), request.method)
            state = self.state_of(ids)
            group = self.clients(ids, steps, request, state)
            reply: Reply = method(group, **request.arguments)
            shapes = {name: tuple(rows.shape[1:]) for name, rows in reply.vectors.items()}
            replies = replace(group.package(reply), shapes=shapes)
            senders = Senders(request, state | reply.state, self.budget)
            for transform in self.transforms:
                replies = transform.encode(replies, senders)
            if reply.state or any(kept is not state.get(name) for name, kept in senders.state.items()):
                for client, row in zip(ids, self._layout.pack(senders.state, len(ids)), strict=True):
                    self.store.stage(client, row)
            yield replies

    def _groups(self, request: Request, clients: Indices) -> Iterator[tuple[list[int], Indices]]:
        """Clients that step together, and their steps. An empty group has the most that there can be."""
        spec, sizes = self.sampling, self.sizes
        if not len(clients):
            yield [], np.array([max(step_range(spec))])
            return
        batch_sizes = np.minimum(sizes[clients], spec.batch_size)
        steps = step_counts(spec, request.round, clients, sizes)
        mixes = not self._clipper and takes_unequal_steps(self._code, request.method)
        for group in groups(batch_sizes, steps, self._engine.group_size, pads=self._spec.pads, mixes_steps=mixes):
            yield clients[group].tolist(), steps[group]

    def own_layers_in(self, state: Tensor) -> Tensor:
        """Return the part of one client's whole state that holds its personal layers. It is empty if there are none."""
        return self._layout.unpack(state[None])[OWN][0] if self.personal.state_size else state.new_empty(0)

    def state_of(self, ids: list[int]) -> dict[str, Tensor]:
        if not self._layout.shapes:
            return {}
        rows = torch.stack([self.store.read(client) for client in ids]) if ids else self.store.blank[None][:0]
        return self._layout.unpack(rows)
