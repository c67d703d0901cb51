"""The transport to real sites.

A site names each new state after the instruction that made it, and each request says which state to start from.
So a reply that came late, was rejected or was undone by a restart leaves no trace, and no site needs to hear of it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedminimax.config.specs import Spec
from fedminimax.config.values import AUTO
from fedminimax.data import Partition
from fedminimax.data.dataset import Indices
from fedminimax.errors import InputError
from fedminimax.federation.messages import Replies, Request
from fedminimax.federation.worker import Worker
from fedminimax.runs.storage.checkpoint_files import KEPT
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.coordinator.client_proxy import ClientProxy, instruction
from fedminimax.sites.coordinator.dispatcher import Dispatcher, Poll
from fedminimax.sites.wire import MalformedError, Message, check_like, frames, out_of, under

MOST_GRADIENTS = 1 << 40


@dataclass(frozen=True, kw_only=True)
class TransportSpec(Spec):
    checkpoints: bool
    compress: str
    primal_lr: float | str


class SiteTransport:
    # The round whose evaluation the study's report may need again.
    best_round: int | None = None

    def __init__(
        self, dispatcher: Dispatcher, spec: TransportSpec, partition: Partition, fewest: int, worker: Worker
    ) -> None:
        """`fewest` is the number of replies without which no phase can go on. `worker` has no rows."""
        self._dispatcher, self._spec, self._fewest, self._worker = dispatcher, spec, fewest, worker
        self._names, self._sizes = [partition.name(client) for client in range(len(partition))], partition.sizes
        self._committed = [0] * len(partition)
        self._staged: dict[int, int] = {}
        # The round and the states of each checkpoint that is kept. The start needs none.
        self._checkpoints: list[tuple[int, list[int]]] = [(0, self._committed)]
        self._named: set[str] = set()

    def deliver(self, request: Request, cohort: Indices) -> Iterator[Replies]:
        # On an empty group, the algorithm and the transforms show what a reply must look like.
        (blank,) = self._worker.answer(request, np.empty(0, np.int64))
        expected = under("vectors", {name: _a_row_of_nan(rows) for name, rows in blank.vectors.items()})
        expected |= under("buffers", {name: _a_row_of_nan(rows) for name, rows in blank.buffer_changes.items()})
        clients = {self._names[client]: client for client in cohort.tolist()}
        tensors, ask = self._asking(request)
        instructions = {name: instruction(tensors, ask=ask(client)) for name, client in clients.items()}
        title, read = f"round {request.round + 1} ({request.method})", partial(self._read, blank, expected, clients)
        poll = self._dispatcher.gather(
            Poll(title, instructions, read, sum(tensor.nbytes for tensor in expected.values()))
        )
        if len(poll.answers) + len(poll.malformed) < min(self._fewest, len(cohort)):
            why = poll.why_too_few
            raise InputError(f"{title} needs {self._fewest} replies, and only {len(poll.answers)} can come. {why}")
        self._named = poll.malformed
        for name, client in clients.items():
            if name in poll.answers:
                yield poll.answers.pop(name)
            elif name in poll.malformed:
                nothing = pb.Reply(reports=dict.fromkeys(blank.reports, math.nan))
                yield replace(self._replies(blank, client, expected, nothing), is_malformed=True)

    def reject(self, clients: Indices) -> None:
        for client in clients.tolist():
            self._staged.pop(client, None)
            if self._names[client] not in self._named:
                self._dispatcher.journal.note(self._names[client], "is rejected", "its reply is not finite")

    def undo(self) -> None:
        self._staged.clear()

    def commit(self, round: int) -> None:
        self._committed = [self._staged.pop(client, state) for client, state in enumerate(self._committed)]

    def saved(self, round: int) -> None:
        self._checkpoints = [*self._checkpoints, (round, self._committed)][-KEPT:]

    def states(self) -> dict[str, int]:
        """Return the name of each site's state after the last round. It is 0 while a site has none."""
        return dict(zip(self._names, self._committed, strict=True))

    def state_dict(self) -> dict[str, Any]:
        return {"states": self._committed, "earlier": self._checkpoints[-1]}

    def load_state_dict(self, state: dict[str, Any], round: int) -> None:
        self._committed = state["states"]
        self._checkpoints = [state["earlier"], (round, self._committed)]

    def _kept_round(self, round: int) -> int:
        """The earliest that a restarted coordinator may come back to."""
        return self._checkpoints[0][0] if self._spec.checkpoints else round

    def _asking(self, request: Request) -> tuple[dict[str, Tensor], Callable[[int], pb.Ask]]:
        """The request's tensors, and the rest of it for each client."""
        arguments = {name: value for name, value in request.arguments.items() if isinstance(value, Tensor)}
        tensors = under("arguments", arguments) | under("buffers", request.buffers)
        scalars = {name: _scalar(value) for name, value in request.arguments.items() if not isinstance(value, Tensor)}

        def ask(client: int) -> pb.Ask:
            return pb.Ask(
                method=request.method,
                round=request.round,
                phase=request.phase,
                scalars=scalars,
                state=self._staged.get(client, self._committed[client]),
                kept_states=[self._committed[client], *(states[client] for _, states in self._checkpoints)],
                kept_round=self._kept_round(request.round),
                rate=request.rates.primal if self._spec.primal_lr == AUTO else 0,
            )

        return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, ask

    def _read(
        self,
        blank: Replies,
        expected: dict[str, Tensor],
        clients: dict[str, int],
        proxy: ClientProxy,
        answer: Message[pb.Answer],
    ) -> Replies:
        reply, client = answer.message.reply, clients[proxy.name]
        check_like(answer.tensors, expected)
        if set(reply.reports) != set(blank.reports) or reply.gradients > MOST_GRADIENTS:
            raise MalformedError("other reports than were expected")
        self._note(client, answer.message)
        self._sizes[client] = proxy.rows("train")  # Until now, a late site stood with the mean.
        replies = self._replies(blank, client, dict(answer.tensors), reply)
        if not self._spec.compress:
            return replies
        # Beside a compressed vector, the names and the reports are no longer a trifle.
        framing = sum(map(len, frames(answer))) - sum(tensor.nbytes for tensor in answer.tensors.values())
        return replace(replies, framing_bytes=framing)

    def _note(self, client: int, answer: pb.Answer) -> None:
        if answer.reply.remembers:
            self._staged[client] = answer.reply.state or answer.number
        if answer.reply.forgot:
            why = "it starts from zero, which biases the variates"
            self._dispatcher.journal.note(self._names[client], "has lost its state", why)

    def _replies(self, blank: Replies, client: int, tensors: dict[str, Tensor], reply: pb.Reply) -> Replies:
        like = self._worker.store.blank
        tensors = {name: tensor.to(like.device) for name, tensor in tensors.items()}
        reports = {name: like.new_tensor([reply.reports[name]]) for name in blank.reports}
        parts: dict[str, Any] = {"vectors": out_of("vectors", tensors), "buffer_changes": out_of("buffers", tensors)}
        return replace(blank, clients=[client], reports=reports, gradients=reply.gradients, **parts)


def _a_row_of_nan(rows: Tensor) -> Tensor:
    value = math.nan if rows.is_floating_point() else 0
    return torch.tensor(value, dtype=rows.dtype).expand(1, *rows.shape[1:])


def _scalar(value: int | float | None) -> pb.Scalar:
    if value is None:
        return pb.Scalar()
    return pb.Scalar(whole=int(value)) if isinstance(value, int | np.integer) else pb.Scalar(real=value)
