"""The transport to sites whose replies are masked."""

from typing import Any, NamedTuple

import numpy as np
import torch

from fedminimax.federation.aggregators import Aggregate
from fedminimax.federation.messages import Cohort, Request
from fedminimax.sites import masks
from fedminimax.sites.coordinator.secure_sum import Question, SecureSum
from fedminimax.sites.coordinator.transport import MOST_GRADIENTS, SiteTransport
from fedminimax.sites.masks.answers import like_reply, public_bounds, reply_in


class Earlier(NamedTuple):
    request: Request
    mean: Aggregate


class MaskedTransport(SiteTransport):
    def __init__(self, sums: SecureSum, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sums = sums
        # A site that was not there at the start stands with the mean, wherever it is not a member.
        self._planned_rows = dict(zip(self._names, self._sizes.tolist(), strict=True))
        # The phases of this round that changed nothing at the sites, and those of the last if it was undone.
        self._collected: dict[str, Earlier] = {}
        self._undone: dict[str, Earlier] = {}
        self._is_undone = False

    def mean(self, request: Request, cohort: Cohort) -> Aggregate:
        (blank,) = self._worker.answer(request, np.empty(0, np.int64))
        like, budget = self._worker.store.blank, self._worker.budget
        clients = {self._names[client]: client for client in cohort.clients.tolist()}
        if earlier := self._to_repeat(request, clients):
            self._collected[request.phase] = earlier
            return earlier.mean._replace(vectors=_copies(earlier.mean.vectors), gradients=torch.tensor(0), releases={})
        shapes, reports = like_reply(blank, like.dtype, public_bounds(self._worker, request, blank.shapes))
        tensors, ask = self._asking(request)
        question = Question(
            f"round {request.round + 1} ({request.method})",
            request.round,
            list(clients),
            tensors,
            lambda name: {"ask": ask(self._names.index(name))},
            shapes,
            request.phase,
            fewest=max(masks.FEWEST_SITES, budget.sharers if budget else 0),
            rows=self._planned_rows,
        )
        total = self._sums.total(question)
        answered, rows = np.array(list(map(self._names.index, total.answers))), self._rows()
        for client, (name, answer) in zip(answered.tolist(), total.answers.items(), strict=True):
            self._note(client, answer)
            self._sizes[client] = rows.get(name, self._sizes[client])  # Until now, a late site stood with the mean.
        gradients = torch.tensor(sum(min(each.reply.gradients, MOST_GRADIENTS) for each in total.answers.values()))
        vectors, changes, means = reply_in(total.addend, reports, like)
        mean = Aggregate(vectors, changes, means, gradients, blank.releases, answered, answered)
        if "update" not in vectors and not any(each.reply.remembers for each in total.answers.values()):
            self._collected[request.phase] = Earlier(request, mean._replace(vectors=_copies(vectors)))
        return mean

    def undo(self) -> None:
        super().undo()
        self._is_undone = True

    def commit(self, round: int) -> None:
        super().commit(round)
        self._undone, self._collected, self._is_undone = self._collected if self._is_undone else {}, {}, False
        if self._sums.store:
            self._sums.store.keep_from(self._kept_round(round), self.best_round)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"sizes": dict(self._sums.sizes)}

    def load_state_dict(self, state: dict[str, Any], round: int) -> None:
        super().load_state_dict(state, round)
        self._sums.sizes = dict(state["sizes"])

    def _rows(self) -> dict[str, int]:
        return {member.name: member.rows for member in self._dispatcher.manager.roster()}

    def _to_repeat(self, request: Request, cohort: dict[str, int]) -> Earlier | None:
        """An undone round comes back to the same point. Other sites' fields there would show the difference."""
        if not (earlier := self._undone.get(request.phase)):
            return None
        before, now = (self._asking(each)[0] for each in (earlier.request, request))
        if before.keys() != now.keys() or not all(before[name].equal(now[name]) for name in now):
            return None
        is_sure_of_the_same = not self._dispatcher.manager.rules.quorum and {*earlier.mean.answered} == {
            *cohort.values()
        }
        return None if is_sure_of_the_same else earlier


def _copies(vectors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: vector.clone() for name, vector in vectors.items()}
