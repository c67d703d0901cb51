"""Which late updates the server takes. A worker's gradient g is its update over −η·K, for each player."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedminimax.aggregation import rules
from fedminimax.config import Config
from fedminimax.errors import InputError
from fedminimax.federation.engine import Engine
from fedminimax.federation.game import Buffers
from fedminimax.memory import upload
from fedminimax.randomness import stream
from fedminimax.tasks import Batch


class Arrival(NamedTuple):
    client: int
    round: int
    rates: tuple[float, float]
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

    def __init__(self, config: Config, engine: Engine) -> None:
        self._config, self._engine = config, engine
        self.memory: dict[str, Any] = {}

    def judge(self, arrival: Arrival) -> Verdict:
        return Verdict(True, arrival.update, arrival.statistics_change)

    def _gradient(self, arrival: Arrival) -> Tensor:
        steps = -self._config.local_steps * self._engine.game.per_player(*arrival.rates).double()
        return torch.where(steps == 0, 0, arrival.update / steps)


class ServerOnly(Filter):
    """The baseline: takes no update, and steps along its own field v whenever that is refreshed."""

    def __init__(self, config: Config, engine: Engine) -> None:
        super().__init__(config, engine)
        if not (rows := engine.game.task.dataset.validation):
            raise InputError(f"--filter {config.filter} needs rows at the server. Give --validation-share 0.05.")
        self._rows = rows

    def judge(self, arrival: Arrival) -> Verdict:
        refreshed, statistics_change = self._refresh(arrival)
        rates = self._engine.game.per_player(*arrival.rates)
        return Verdict(False, -rates * self.memory["field"] * refreshed, statistics_change)

    def _refresh(self, arrival: Arrival) -> tuple[bool, Tensor | None]:
        """Whether v is new, and the change to the buffers. Only the server's own passes move those."""
        config, game, old = self._config, self._engine.game, arrival.buffers
        new, period = old, arrival.round // config.refresh_every
        if refreshed := period != self.memory.get("period"):
            order = stream(config.seed, "server's batch", period).permutation(len(self._rows))
            rows = upload(order[None, : config.server_batch_size], game.task.device)
            inputs, place = self._rows.inputs(rows).to(game.dtype), (arrival.round, "server", 0)
            batch = Batch(inputs, self._rows.labels[rows], [0], config.seed, place)
            measured = self._engine.measure(arrival.z[None], batch, {name: old[name][None] for name in old})
            self.memory, new = {"period": period, "field": measured.field[0]}, measured.buffers
        if arrival.statistics_change is None:
            return refreshed, None
        return refreshed, (arrival.statistics_of(new) - arrival.statistics_of(old)).nan_to_num_(0).to(game.dtype)


class Zeno(ServerOnly):
    """Zeno++ (Xie, Koyejo, Gupta, ICML 2020): g is scaled to ‖v‖, and taken if η·⟨v, g⟩ − ρ·‖g‖² ≥ −η·ε."""

    def judge(self, arrival: Arrival) -> Verdict:
        config, statistics_change = self._config, self._refresh(arrival)[1]
        v, g = self.memory["field"].double(), self._gradient(arrival)
        scale = torch.nan_to_num(v.norm() / g.norm(), nan=0, posinf=0)
        g, rates = scale * g, self._engine.game.per_player(*arrival.rates)
        accepted = bool(v @ (rates * g) - config.zeno_rho * g @ g >= -arrival.rates[0] * config.zeno_slack)
        update = (-config.local_steps * rates * g * accepted).to(arrival.update.dtype)
        return Verdict(accepted, update, statistics_change)


class Kardam(Filter):
    """Damaskinos, El Mhamdi, Guerraoui, Patra, Taziki, ICML 2018: a Lipschitz filter, a frequency filter, damping."""

    def judge(self, arrival: Arrival) -> Verdict:
        memory, g, f = self.memory, self._gradient(arrival), self._config.tolerate
        workers: dict[str, dict[str, Any]] = memory.setdefault("workers", {})
        own = workers.setdefault(str(arrival.client), {})
        if own and (moved := float((arrival.start - own["start"]).norm())):
            own["coefficient"] = float((g - own["gradient"]).norm()) / moved
        own |= {"gradient": g, "start": arrival.start}

        # No f workers own more than f of the last 2f + 1 accepted updates just when all those are by different ones.
        recent = memory.get("recent", [])
        accepted = arrival.client not in recent and self._is_smooth(g, workers)
        update = arrival.update * accepted / (1 + arrival.delay)
        if accepted:
            memory |= {"recent": [arrival.client, *recent][: 2 * f], "gradient": g, "move": float(update.norm())}
        if arrival.statistics_change is None:
            return Verdict(accepted, update, None)
        # The filters say nothing of buffers, so those are the median of what each worker last proposed.
        statistics = arrival.statistics_of(arrival.buffers).nan_to_num(posinf=0, neginf=0)
        own["statistics"] = statistics + arrival.statistics_change
        proposed = [
            workers.get(str(client), {}).get("statistics", statistics) for client in range(self._config.clients)
        ]
        return Verdict(accepted, update, rules.median(torch.stack(proposed), f) - statistics)

    def _is_smooth(self, g: Tensor, workers: dict[str, dict[str, Any]]) -> bool:
        n, f = self._config.clients, self._config.tolerate
        coefficients = sorted(worker["coefficient"] for worker in workers.values() if "coefficient" in worker)
        if not (coefficients and self.memory.get("move")):
            return True
        quantile = coefficients[math.ceil(len(coefficients) * (n - f) / n) - 1]
        return float((g - self.memory["gradient"]).norm()) / self.memory["move"] <= quantile


FILTERS = {"none": Filter, "zeno++": Zeno, "kardam": Kardam, "server_only": ServerOnly}
