"""Which late updates the server takes. A worker's gradient g is its update over −η·Kᵢ, for each player."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedminimax.compute.engine import Engine
from fedminimax.compute.game import Buffers
from fedminimax.config.aggregation import ZENO_RATE, zeno_rate
from fedminimax.config.specs import Spec
from fedminimax.errors import InputError
from fedminimax.federation.aggregators import rules
from fedminimax.federation.capabilities import OUTSIDE_EPSILON, Capability, Feature
from fedminimax.federation.channel import STATISTICS, Gathered
from fedminimax.federation.messages import Rates, Request
from fedminimax.tasks.batch import AT_SERVER, Batch
from fedminimax.utils.inputs import in_precision
from fedminimax.utils.memory import upload
from fedminimax.utils.randomness import stream

FILTER = Feature(
    "`--filter`",
    lambda filter: filter != "none",
    needs={Capability.LATE_UPDATES: "--filter {filter} judges updates that arrive one by one. Add --max-delay 10."},
)
SERVERS_FIELD = Feature(
    "`--filter` zeno++, server_only",
    lambda filter: filter in ("zeno++", "server_only"),
    needs={
        Capability.PLAIN_STEPS: "--filter {filter} steps by its own field's length. Give --optimiser sgd.",
        Capability.EXACT_STATISTICS: "--filter {filter} steers the model by exact gradients on the validation rows, "
        "which are neither clipped nor given noise" + OUTSIDE_EPSILON,
    },
)


@dataclass(frozen=True, kw_only=True)
class FilterSpec(Spec):
    filter: str
    filter_rule: str
    task: str
    primal_lr: float | str
    refresh_every: int
    server_batch_size: int
    zeno_rho: float
    zeno_slack: float
    clients: int
    tolerate: int
    seed: int


class Arrival(NamedTuple):
    client: int
    round: int
    rates: tuple[float, float]
    steps: int
    update: Tensor
    # The model from which the client started, and how many versions ago that was.
    start: Tensor
    delay: int
    # The server's model now.
    z: Tensor
    buffers: Buffers
    # The floating buffers as one row, and the client's change to it. None if the model has none.
    statistics_of: Callable[[Buffers], Tensor]
    statistics_change: Tensor | None


class Verdict(NamedTuple):
    accepted: bool
    update: Tensor
    statistics_change: Tensor | None


class Filter:
    """Takes every update."""

    def __init__(self, spec: FilterSpec, engine: Engine) -> None:
        self._spec, self._engine = spec, engine
        self.is_on = spec.filter != "none"
        self.memory: dict[str, Any] = {}

    def judge(self, arrival: Arrival) -> Verdict:
        return Verdict(True, arrival.update, arrival.statistics_change)

    def _gradient(self, arrival: Arrival) -> Tensor:
        steps = -arrival.steps * self._engine.game.per_rate(*arrival.rates).double()
        return torch.where(steps == 0, 0, arrival.update / steps)


class ServerOnly(Filter):
    """The baseline: takes no update, and steps along its own field v whenever that is refreshed."""

    def __init__(self, spec: FilterSpec, engine: Engine) -> None:
        super().__init__(spec, engine)
        if "validation_share" not in engine.game.task.settings:
            raise InputError(f"--task {spec.task} has no rows for the server to hold. Use --filter kardam or none.")
        if not (rows := engine.game.task.dataset.validation):
            raise InputError(f"--filter {spec.filter} needs rows at the server. Give --validation-share 0.05.")
        self._rows = rows

    def judge(self, arrival: Arrival) -> Verdict:
        refreshed, statistics_change = self._refresh(arrival)
        rates = self._engine.game.per_rate(*arrival.rates)
        return Verdict(False, -rates * self.memory["field"] * refreshed, statistics_change)

    def _refresh(self, arrival: Arrival) -> tuple[bool, Tensor | None]:
        """Whether v is new, and the change to the buffers. Only the server's own passes move those."""
        spec, game, old = self._spec, self._engine.game, arrival.buffers
        new, period = old, arrival.round // spec.refresh_every
        if refreshed := period != self.memory.get("period"):
            order = stream(spec.seed, "server's batch", period).permutation(len(self._rows))
            rows = upload(order[None, : spec.server_batch_size], game.task.device)
            inputs, place = in_precision(self._rows.inputs(rows), game.dtype), (arrival.round, AT_SERVER, 0)
            batch = Batch.of(self._rows, inputs, rows, [0], spec.seed, place)
            measured = self._engine.measure(arrival.z[None], batch, {name: old[name][None] for name in old})
            self.memory, new = {"period": period, "field": measured.field[0]}, measured.buffers
        if arrival.statistics_change is None:
            return refreshed, None
        return refreshed, (arrival.statistics_of(new) - arrival.statistics_of(old)).nan_to_num_(0).to(game.dtype)


class Zeno(ServerOnly):
    """Zeno++ (Xie, Koyejo, Gupta, ICML 2020): g is scaled to ‖v‖, and taken if η·⟨v, g⟩ − ρ·‖g‖² ≥ −η·ε."""

    def judge(self, arrival: Arrival) -> Verdict:
        statistics_change = self._refresh(arrival)[1]
        v, sent = self.memory["field"].double(), self._gradient(arrival)
        scale = torch.nan_to_num(v.norm() / sent.norm(), nan=0, posinf=0)
        g, rates = scale * sent, self._engine.game.per_rate(*arrival.rates)
        eta = arrival.rates[0]
        accepted = bool(v @ (rates * g) - self._cost(eta, sent, g) >= -eta * self._spec.zeno_slack)
        update = (-arrival.steps * rates * g * accepted).to(arrival.update.dtype)
        return Verdict(accepted, update, statistics_change)

    def _cost(self, eta: float, sent: Tensor, scaled: Tensor) -> Tensor:
        # Once η fell below ρ, nothing would pass.
        rho = self._spec.zeno_rho * eta / zeno_rate(self._spec.primal_lr)
        return rho * scaled @ scaled


class ZenoAsCoded(Zeno):
    """As in its authors' code, the ‖g‖ that costs is the one that was sent. So a long update does not pass."""

    def _cost(self, eta: float, sent: Tensor, scaled: Tensor) -> Tensor:
        return self._spec.zeno_rho * eta / ZENO_RATE * (sent @ sent)


class Kardam(Filter):
    """Damaskinos, El Mhamdi, Guerraoui, Patra, Taziki, ICML 2018: a Lipschitz filter, a frequency filter, damping.

    The Lipschitz filter divides by the last move, so after one short move it refuses every noisy gradient for good,
    and before there are coefficients it takes anything. Hence two additions: it is waived after n refusals in a row,
    and g must always lie among the workers' latest gradients.
    """

    def judge(self, arrival: Arrival) -> Verdict:
        memory, g, n, f = self.memory, self._gradient(arrival), self._spec.clients, self._spec.tolerate
        workers: dict[str, dict[str, Any]] = memory.setdefault("workers", {})
        own = workers.setdefault(str(arrival.client), {})
        self._note_coefficient(own, g, arrival.start)
        own["gradient"] = g

        recent, refusals = memory.get("recent", []), memory.get("refusals", n)
        accepted = arrival.client not in recent and (refusals >= n or self._is_smooth(g)) and self._is_usual(g)
        update = arrival.update * accepted / (1 + arrival.delay)
        memory["refusals"] = 0 if accepted else refusals + 1
        if accepted:
            memory |= {"recent": self._barred([arrival.client, *recent]), "gradient": g, "move": float(update.norm())}
        if arrival.statistics_change is None:
            return Verdict(accepted, update, None)
        # The filters say nothing of buffers, so those are the median of what each worker last proposed.
        statistics = arrival.statistics_of(arrival.buffers).nan_to_num(posinf=0, neginf=0)
        own["statistics"] = statistics + arrival.statistics_change
        proposed = [workers.get(str(client), {}).get("statistics", statistics) for client in range(n)]
        return Verdict(accepted, update, rules.median(torch.stack(proposed), f) - statistics)

    def _note_coefficient(self, own: dict[str, Any], g: Tensor, start: Tensor) -> None:
        if own and (moved := float((start - own["start"]).norm())):
            own["coefficient"] = float((g - own["gradient"]).norm()) / moved
        own["start"] = start

    def _barred(self, senders: list[int]) -> list[int]:
        """No f workers own more than f of the last 2f + 1 accepted updates just when all are by different ones."""
        return senders[: 2 * self._spec.tolerate]

    def _is_smooth(self, g: Tensor) -> bool:
        workers = self.memory["workers"].values()
        coefficients = sorted(worker["coefficient"] for worker in workers if "coefficient" in worker)
        if not coefficients:
            return True
        quantile = coefficients[math.ceil(len(coefficients) * self._quantile()) - 1]
        return float((g - self.memory["gradient"]).norm()) <= quantile * self.memory["move"]

    def _quantile(self) -> Fraction:
        return Fraction(self._spec.clients - self._spec.tolerate, self._spec.clients)

    def _is_usual(self, g: Tensor) -> bool:
        """Whether it is not one of the f furthest from their median."""
        latest = torch.stack([worker["gradient"] for worker in self.memory["workers"].values()])
        f = self._spec.tolerate
        distances = rules.norms(torch.cat([g[None], latest]), centre=rules.median(latest, f))
        return len(latest) > 2 * f and bool(distances[0] <= distances[1:].kthvalue(len(latest) - f).values)


class KardamAsCoded(Kardam):
    """As in its authors' code: each worker's largest recent coefficient, the 2/3 quantile, and no frequency filter.

    There a coefficient compares a worker's gradient with its own last, while the test compares it with another's. The
    two differ by the workers' data, so nearly every honest update fails. Here a coefficient is the test's own ratio.
    """

    COEFFICIENTS_KEPT = 25

    def _note_coefficient(self, own: dict[str, Any], g: Tensor, start: Tensor) -> None:
        if move := self.memory.get("move"):
            ratio = float((g - self.memory["gradient"]).norm()) / move
            own["ratios"] = [*own.get("ratios", []), ratio][-self.COEFFICIENTS_KEPT :]
            own["coefficient"] = max(own["ratios"])

    def _barred(self, senders: list[int]) -> list[int]:
        return []

    def _quantile(self) -> Fraction:
        return Fraction(2, 3)


class Screening:
    """Puts the one late reply of a round before a filter."""

    def __init__(self, filter: Filter, work_of: Callable[[Request, int], tuple[Rates, int]]) -> None:
        """`work_of` gives the rates and the number of steps with which a client answers a request."""
        self.filter, self._work_of = filter, work_of

    def screened(
        self, request: Request, replies: Gathered, results: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], bool]:
        """What the server adds in the place of the reply, and whether it counts as accepted."""
        assert replies.lateness
        client, statistics = int(replies.clients[0]), (replies.statistics_of, results.get(STATISTICS))
        rates, steps = self._work_of(request, client)
        verdict = self.filter.judge(
            Arrival(
                client, request.round, rates, steps, results["update"], *replies.lateness, request.buffers, *statistics
            )
        )
        if not verdict.accepted:
            results = {name: torch.zeros_like(row) for name, row in results.items()}
        results["update"] = verdict.update
        if verdict.statistics_change is not None:
            results[STATISTICS] = verdict.statistics_change
        return results, verdict.accepted


def filter_for(spec: FilterSpec, engine: Engine) -> Filter:
    filters = {"none": Filter, "zeno++": Zeno, "kardam": Kardam, "server_only": ServerOnly}
    if spec.filter_rule == "code":
        filters |= {"zeno++": ZenoAsCoded, "kardam": KardamAsCoded}
    return filters[spec.filter](spec, engine)
