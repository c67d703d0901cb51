"""Single replies: attackers forge theirs, non-finite ones are dropped, and a rule takes the rest."""

import math
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.compute.game import Game
from fedminimax.config import Config
from fedminimax.config.aggregation import USUAL_FACTORS, is_robust
from fedminimax.config.catalog import ATTACKS
from fedminimax.data.dataset import Indices
from fedminimax.distributed.communicator import Communicator
from fedminimax.errors import InputError
from fedminimax.federation import sampling
from fedminimax.federation.aggregators import attacks, diagnostics, rules
from fedminimax.federation.aggregators.defence import Defence
from fedminimax.federation.aggregators.gathered import COUNTERS, Gathered
from fedminimax.federation.aggregators.mean import Aggregate, MeanAggregator
from fedminimax.federation.aggregators.strata import Strata
from fedminimax.federation.load import TOLD, winsorised
from fedminimax.federation.messages import Request, Transport
from fedminimax.utils.memory import upload
from fedminimax.utils.randomness import stream

Mask = NDArray[np.bool_]


class RobustAggregator(MeanAggregator):
    """Every rank gathers all the replies and comes to the same result. Some of the cohort may fail to answer."""

    def __init__(
        self,
        config: Config,
        game: Game,
        client_sizes: Indices,
        communicator: Communicator,
        strata: Strata | None = None,
    ) -> None:
        super().__init__(config, game, client_sizes, communicator)
        self.strata, self._defence = strata or self.strata, Defence.of(config)
        self._start = game.read()[0]
        self._previous: dict[str, Tensor] = {}
        self._previous_at_start: dict[str, Tensor] = {}
        self._tally: Counter[str] = Counter()
        self._seconds: Counter[str] = Counter()
        self._observed: dict[str, float] = {}

    def collect(self, transport: Transport, request: Request, cohort: Indices) -> Aggregate:
        started = time.perf_counter()
        groups = list(transport.deliver(request, cohort))
        noise_seconds, releases = sum(group.noise_seconds for group in groups), groups[0].releases
        replies = Gathered(groups, self._like, self.wire, self._communicator)
        del groups
        gathered = time.perf_counter()
        if len(self.strata) > 1:
            self._check_strata(request, replies.clients)

        hostile = np.isin(replies.clients, sampling.hostile_clients(self._config))
        if hostile.any():
            for name in replies.rows:
                self._forge(request, replies, name, hostile)
        forged = time.perf_counter()
        finite = _finite(replies)
        results, accepted = self._judge(request, replies, finite)
        seconds = {"gradients": gathered - started - noise_seconds, "noise": noise_seconds}
        self._seconds.update(seconds | {"aggregation": time.perf_counter() - forged})

        self._note(hostile, finite, accepted)
        reports = self._reports(replies, results, honest=finite & ~hostile) | self._told(replies, accepted)
        if self._config.study and "update" in results:
            updates, loss = replies.rows["update"], float(reports.get("train_loss", math.nan))
            sides = (_some(updates, ~hostile & finite), _some(updates, hostile))
            self._observed = {"train_loss": loss, **diagnostics.observed(*sides, results["update"])}
        clients = replies.clients
        return Aggregate(*replies.shaped(results), reports, replies.gradients, releases, clients, clients[accepted])

    def peek(self, transport: Transport, request: Request, cohort: Indices) -> dict[str, Tensor]:
        replies = Gathered(list(transport.deliver(request, cohort)), self._like, self.wire, self._communicator)
        return self._reports(replies, {}, _finite(replies))

    def undo(self) -> None:
        self._previous = dict(self._previous_at_start)

    def end_round(self, z: Tensor) -> None:
        self._previous_at_start = dict(self._previous)
        seconds = {f"{name}_seconds": float(value) for name, value in self._seconds.items()}
        self.study = self._observed and {**self._observed, "distance": float((z - self._start).norm()), **seconds}
        self._observed = {}
        self._seconds.clear()

    def figures(self) -> dict[str, float]:
        return {"dropped_replies": self._tally["dropped"]}

    def state_dict(self) -> dict[str, Any]:
        return {"previous": self._previous, "tally": self._tally}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._previous, self._tally = state["previous"], Counter(state["tally"])
        self._previous_at_start = dict(self._previous)

    def _check_strata(self, request: Request, clients: Indices) -> None:
        """Real sites may be revoked or refuse. To go on without a stratum would be to unlearn its label."""
        needed = self._defence.replies_needed(self._config.clients_per_round)
        for name, inside in zip(self.strata.names, self.strata.among(clients), strict=True):
            if inside.sum() < needed:
                raise InputError(
                    f"round {request.round + 1} ({request.method}) needs {needed} replies from the stratum "
                    f"{name!r}, and only {inside.sum()} came. Bring its sites back, or start a run without them."
                )

    def _judge(self, request: Request, replies: Gathered, finite: Mask) -> tuple[dict[str, Tensor], Mask]:
        """A row for each name, and whose replies count as accepted."""
        config, dropped = self._config, int((~finite).sum())
        strata = [inside & finite for inside in self.strata.among(replies.clients)]
        if not all(inside.any() for inside in strata):
            # More than the attackers can explain: the model has diverged, which the trainer sees by the NaN.
            value = torch.nan if dropped > max(config.tolerate, config.byzantine) else 0
            results = {name: rows.new_full(rows.shape[1:], value) for name, rows in replies.rows.items()}
            return results, np.zeros_like(finite)
        results, f = {}, max(0, config.tolerate - dropped)  # All f may be in any one stratum.
        for name, rows in replies.rows.items():
            within = []
            for stratum, inside in enumerate(strata):
                within.append(self._aggregate(request, name, stratum, replies.clients[inside], f, _some(rows, inside)))
                if self._defence.remembers:
                    self._previous[self._key(request, name, stratum)] = within[-1].clone()
            results[name] = self._combined(within)
        return results, finite

    def _aggregate(self, request: Request, name: str, stratum: int, clients: Indices, f: int, rows: Tensor) -> Tensor:
        robust = is_robust(self._config)
        if name == COUNTERS:  # The mean of counters is no counter.
            return rules.median(rows, f) if robust else rows[0]
        if not robust:
            return self._mean(clients, rows)
        previous = self._previous.get(self._key(request, name, stratum))
        return self._defence.aggregate(rows, f, previous, (request.round, request.phase))

    def _combined(self, within: list[Tensor]) -> Tensor:
        if len(within) == 1:
            return within[0]
        return upload(self.strata.shares, within[0].device, within[0].dtype) @ torch.stack(within)

    def _key(self, request: Request, name: str, stratum: int) -> str:
        return f"{request.phase}: {name}" + (f" in stratum {stratum}" if stratum else "")

    def _forge(self, request: Request, replies: Gathered, name: str, hostile: Mask) -> None:
        """The attackers know the strata, and aim at the rule in their own."""
        rng = stream(self._config.seed, "attack", request.round, request.phase, name)
        for stratum, inside in enumerate(self.strata.among(replies.clients)):
            if hostile[inside].any():
                clients, f = replies.clients[inside], self._config.tolerate
                aggregate = partial(self._aggregate, request, name, stratum, clients, f)
                self._forge_among(replies.rows[name], inside, hostile & inside, aggregate, rng)

    def _forge_among(
        self, rows: Tensor, inside: Mask, hostile: Mask, aggregate: Callable[[Tensor], Tensor], rng: np.random.Generator
    ) -> None:
        config, mask = self._config, upload(hostile, rows.device)
        own = rows[mask]  # A copy, which forging leaves as it is.
        # With no honest client among them, the attackers go by what they computed themselves.
        honest = own if hostile[inside].all() else _some(rows, inside & ~hostile)
        scene = attacks.Scene(honest, own, rng)
        forgery, usual = ATTACKS.load(config.attack)(scene), USUAL_FACTORS.get(config.attack, 0)

        def harm(factor: float) -> float:
            rows[mask] = forgery(factor)
            return float((aggregate(_some(rows, inside)) - scene.mean).norm().nan_to_num(-1))

        if isinstance(config.attack_factor, str):
            rows[mask] = forgery(usual and attacks.most_harmful(harm, usual, config.search_probes))
        else:
            rows[mask] = forgery(config.attack_factor or usual)

    def _note(self, hostile: Mask, finite: Mask, accepted: Mask) -> None:
        counted = {"dropped": ~finite, "hostile": hostile, "honest": ~hostile}
        counted |= {"hostile accepted": hostile & accepted, "honest accepted": ~hostile & accepted}
        self._tally.update({name: int(mask.sum()) for name, mask in counted.items()})

    def _reports(self, replies: Gathered, results: dict[str, Tensor], honest: Mask) -> dict[str, Tensor]:
        """The log speaks of the honest clients, as far as they are known."""
        if not ("train_loss" in replies.reports and honest.any()):
            return {}
        clients = replies.clients[honest]
        logged = {name: values for name, values in replies.reports.items() if name not in TOLD}
        reports = {name: self._mean(clients, _some(values, honest)) for name, values in logged.items()}
        if "update" in results:
            updates = _some(replies.rows["update"], honest)
            squares = (updates - self._mean(clients, updates)).norm(dim=1).square()
            reports |= {"update_norm": results["update"].norm(), "client_drift": self._mean(clients, squares).sqrt()}
        return reports

    def _told(self, replies: Gathered, accepted: Mask) -> dict[str, Tensor]:
        """A client whose steps went non-finite is dropped, but is heard here, so that the rate comes down."""
        if not (told := {name: values for name, values in replies.reports.items() if name in TOLD}):
            return {}
        heard = torch.stack(list(told.values())).isfinite().all(0).cpu().numpy()
        if self._config.filter != "none":  # One reply has no others to be held against.
            heard &= accepted
        if not heard.any():
            return {}
        clients, f = replies.clients[heard], self._config.tolerate
        return {name: self._mean(clients, winsorised(_some(values, heard), f)) for name, values in told.items()}

    def _mean(self, clients: Indices, rows: Tensor) -> Tensor:
        weights = self.strata.weights(clients) if len(self.strata) > 1 else self.weights[clients]
        return upload(weights / weights.sum(), rows.device, rows.dtype) @ rows


def _finite(replies: Gathered) -> Mask:
    finite = np.ones(len(replies.clients), dtype=bool)
    for rows in (*replies.rows.values(), *(values[:, None] for values in replies.reports.values())):
        finite &= torch.stack(rows.aminmax(dim=1)).isfinite().all(0).cpu().numpy()
    return finite


def _some(rows: Tensor, chosen: Mask) -> Tensor:
    return rows if chosen.all() else rows[upload(chosen, rows.device)]
