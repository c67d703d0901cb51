"""Single replies: non-finite ones are dropped, a rule takes the rest, and a filter judges a late one."""

import itertools
import math
import time
from collections import Counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data.dataset import Indices
from fedminimax.errors import InputError
from fedminimax.federation.aggregators import Aggregate, Aggregator, rules
from fedminimax.federation.aggregators.defence import Defence
from fedminimax.federation.aggregators.filters import Screening
from fedminimax.federation.aggregators.strata import Strata
from fedminimax.federation.channel import COUNTERS, Channel, Gathered, Mask, rows_of
from fedminimax.federation.load import TOLD, winsorised
from fedminimax.federation.messages import Cohort, Memory, Request
from fedminimax.utils.memory import upload


class RobustAggregator(Aggregator):
    """Every rank gathers all the replies and comes to the same result. Some of the cohort may fail to answer."""

    def __init__(
        self,
        defence: Defence,
        strata: Strata,
        z: Tensor,
        memory: Memory,
        *,
        attackers: int = 0,
        logs_study: bool = False,
        screening: Screening | None = None,
    ) -> None:
        """`attackers` is how many are simulated, and `screening` is for updates that arrive one by one."""
        super().__init__()
        self._defence, self._strata, self._start, self._memory = defence, strata, z, memory
        self._attackers, self._logs_study, self._screening = attackers, logs_study, screening
        self._tally: Counter[str] = Counter()
        self._seconds: Counter[str] = Counter()
        self._observed: dict[str, float] = {}

    def collect(self, channel: Channel, request: Request, cohort: Cohort) -> Aggregate:
        replies = channel.gather(request, cohort)
        if len(self._strata) > 1:
            self._check_strata(request, replies.clients)
        started, hostile, finite = time.perf_counter(), replies.hostile, _finite(replies)
        results, accepted = self._judge(request, replies, finite)
        if self._screening and accepted.any():
            results, passed = self._screening.screened(request, replies, results)
            accepted = accepted & passed
        self._seconds.update(replies.seconds | {"aggregation": time.perf_counter() - started})

        self._note(hostile, finite, accepted)
        reports = self._reports(replies, results, honest=finite & ~hostile) | self._told(replies, accepted)
        if self._logs_study and "update" in results:
            updates, loss = replies.rows["update"], float(reports.get("train_loss", math.nan))
            sides = (rows_of(updates, ~hostile & finite), rows_of(updates, hostile))
            self._observed = {"train_loss": loss, **observed(*sides, results["update"])}
        clients, (vectors, changes) = replies.clients, replies.shaped(results)
        return Aggregate(vectors, changes, reports, replies.gradients, replies.releases, clients, clients[accepted])

    def peek(self, channel: Channel, request: Request, cohort: Cohort) -> dict[str, Tensor]:
        replies = channel.gather(request, cohort, undisturbed=True)
        return self._reports(replies, {}, _finite(replies))

    def trial(self, request: Request, replies: Gathered, name: str, stratum: int, rows: Tensor) -> Tensor:
        """What would become of these rows of a whole stratum. Nothing is changed."""
        weights = self._weights(replies, self._strata.among(replies.clients)[stratum])
        return self._aggregate(request, name, stratum, weights, self._defence.tolerate, rows)

    def end_round(self, z: Tensor) -> None:
        seconds = {f"{name}_seconds": float(value) for name, value in self._seconds.items()}
        self.study = self._observed and {**self._observed, "distance": float((z - self._start).norm()), **seconds}
        self._observed = {}
        self._seconds.clear()

    def figures(self) -> dict[str, float]:
        tally = self._tally
        if not self._screening:
            return {"dropped_replies": tally["dropped"]}
        accepted = tally["honest accepted"] + tally["hostile accepted"]
        return {
            "dropped_replies": tally["dropped"],
            "accepted_share": accepted / max(1, tally["honest"] + tally["hostile"]),
            "false_positives": (tally["honest"] - tally["honest accepted"]) / max(1, tally["honest"]),
            "false_negatives": tally["hostile accepted"] / max(1, tally["hostile"]),
        }

    def state_dict(self) -> dict[str, Any]:
        of_filter = {"filter": self._screening.filter.memory} if self._screening else {}
        return {"tally": self._tally, **of_filter}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tally = Counter(state["tally"])
        if self._screening:
            self._screening.filter.memory = state["filter"]

    def _check_strata(self, request: Request, clients: Indices) -> None:
        """Real sites may be revoked or refuse. To go on without a stratum would be to unlearn its label."""
        needed = self._defence.replies_needed(sum(self._strata.quotas))
        for name, inside in zip(self._strata.names, self._strata.among(clients), strict=True):
            if inside.sum() < needed:
                raise InputError(
                    f"round {request.round + 1} ({request.method}) needs {needed} replies from the stratum "
                    f"{name!r}, and only {inside.sum()} came. Bring its sites back, or start a run without them."
                )

    def _judge(self, request: Request, replies: Gathered, finite: Mask) -> tuple[dict[str, Tensor], Mask]:
        """A row for each name, and whose replies count as accepted."""
        tolerate, dropped = self._defence.tolerate, int((~finite).sum())
        strata = [inside & finite for inside in self._strata.among(replies.clients)]
        if not all(inside.any() for inside in strata):
            # More than the attackers can explain: the model has diverged, which the trainer sees by the NaN.
            value = torch.nan if dropped > max(tolerate, self._attackers) else 0
            results = {name: rows.new_full(rows.shape[1:], value) for name, rows in replies.rows.items()}
            return results, np.zeros_like(finite)
        results, f = {}, max(0, tolerate - dropped)  # All f may be in any one stratum.
        for name, rows in replies.rows.items():
            within = []
            for stratum, inside in enumerate(strata):
                weights = self._weights(replies, inside)
                within.append(self._aggregate(request, name, stratum, weights, f, rows_of(rows, inside)))
                if self._defence.remembers:
                    self._memory[self._key(request, name, stratum)] = within[-1].clone()
            results[name] = self._combined(within)
        return results, finite

    def _aggregate(
        self, request: Request, name: str, stratum: int, weights: NDArray[Any], f: int, rows: Tensor
    ) -> Tensor:
        robust = self._defence.is_robust
        if name == COUNTERS:  # The mean of counters is no counter.
            return rules.median(rows, f) if robust else rows[0]
        if not robust:
            return _mean(weights, rows)
        previous = self._memory.get(self._key(request, name, stratum))
        return self._defence.aggregate(rows, f, previous, (request.round, request.phase))

    def _combined(self, within: list[Tensor]) -> Tensor:
        if len(within) == 1:
            return within[0]
        return upload(self._strata.shares, within[0].device, within[0].dtype) @ torch.stack(within)

    def _key(self, request: Request, name: str, stratum: int) -> str:
        return f"{request.phase}: {name}" + (f" in stratum {stratum}" if stratum else "")

    def _note(self, hostile: Mask, finite: Mask, accepted: Mask) -> None:
        counted = {"dropped": ~finite, "hostile": hostile, "honest": ~hostile}
        counted |= {"hostile accepted": hostile & accepted, "honest accepted": ~hostile & accepted}
        self._tally.update({name: int(mask.sum()) for name, mask in counted.items()})

    def _reports(self, replies: Gathered, results: dict[str, Tensor], honest: Mask) -> dict[str, Tensor]:
        """The log speaks of the honest clients, as far as they are known."""
        if not ("train_loss" in replies.reports and honest.any()):
            return {}
        weights = self._weights(replies, honest)
        logged = {name: values for name, values in replies.reports.items() if name not in TOLD}
        reports = {name: _mean(weights, rows_of(values, honest)) for name, values in logged.items()}
        if "update" in results:
            updates = rows_of(replies.rows["update"], honest)
            squares = (updates - _mean(weights, updates)).norm(dim=1).square()
            reports |= {"update_norm": results["update"].norm(), "client_drift": _mean(weights, squares).sqrt()}
        return reports

    def _told(self, replies: Gathered, accepted: Mask) -> dict[str, Tensor]:
        """A client whose steps went non-finite is dropped, but is heard here, so that the rate comes down."""
        if not (told := {name: values for name, values in replies.reports.items() if name in TOLD}):
            return {}
        heard = torch.stack(list(told.values())).isfinite().all(0).cpu().numpy()
        if self._screening and self._screening.filter.is_on:  # One reply has no others to be held against.
            heard &= accepted
        if not heard.any():
            return {}
        weights, f = self._weights(replies, heard), self._defence.tolerate
        return {name: _mean(weights, winsorised(rows_of(values, heard), f)) for name, values in told.items()}

    def _weights(self, replies: Gathered, chosen: Mask) -> NDArray[Any]:
        return self._strata.weights(replies.clients[chosen]) if len(self._strata) > 1 else replies.weights[chosen]


def _mean(weights: NDArray[Any], rows: Tensor) -> Tensor:
    return upload(weights / weights.sum(), rows.device, rows.dtype) @ rows


def _finite(replies: Gathered) -> Mask:
    finite = np.ones(len(replies.clients), dtype=bool)
    for rows in (*replies.rows.values(), *(values[:, None] for values in replies.reports.values())):
        finite &= torch.stack(rows.aminmax(dim=1)).isfinite().all(0).cpu().numpy()
    return finite


def observed(honest: Tensor, hostile: Tensor, aggregate: Tensor) -> dict[str, float]:
    """What Guerraoui, Gupta, Pinot, Rouault and Stephan (2021) log of each step. NaN where a side has no rows."""
    groups = {"honest": honest.double(), "attack": hostile.double()}
    vectors = {name: rows.mean(0) for name, rows in groups.items()} | {"aggregate": aggregate.double()}
    lengths = {name: vector.norm() for name, vector in vectors.items()}
    figures = {f"{name}_norm": length for name, length in lengths.items()}
    figures |= {f"{name}_max": vector.abs().max() for name, vector in vectors.items()}
    for one, other in itertools.combinations(vectors, 2):
        figures[f"{one}_{other}_cosine"] = vectors[one] @ vectors[other] / (lengths[one] * lengths[other])
    for name, rows in groups.items():
        figures[f"{name}_spread"] = (rows - vectors[name]).norm() / math.sqrt(max(0, len(rows) - 1))
    return dict(zip(figures, torch.stack(list(figures.values())).tolist(), strict=True))
