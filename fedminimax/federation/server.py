"""What an algorithm's `round` works with. `ask` is the one way between server and clients."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedminimax.compute.game import Buffers, Game
from fedminimax.config.specs import Spec
from fedminimax.config.step_counts import steps_differ, usual_steps
from fedminimax.config.values import AUTO
from fedminimax.data.dataset import Indices
from fedminimax.errors import InputError
from fedminimax.federation import sampling
from fedminimax.federation.aggregators import Aggregator
from fedminimax.federation.aggregators.strata import Strata
from fedminimax.federation.auto_rate import RUNAWAY_LOAD, AutoRate
from fedminimax.federation.channel import Channel
from fedminimax.federation.load import START_LOSS, TOLD, LoadMeter, Phase, RateSpec
from fedminimax.federation.local_optimiser import RateSchedule
from fedminimax.federation.messages import Argument, Cohort, Memory, Rates, Reply, Request
from fedminimax.federation.outcome import Outcome, Start
from fedminimax.federation.sampling import Sampling, Weighting
from fedminimax.privacy.budget import Budget
from fedminimax.tasks.task import logged
from fedminimax.utils.randomness import stream


@dataclass(frozen=True)
class Answer:
    """Each named vector of the accepted replies, as their mean or by the run's aggregator."""

    vectors: Mapping[str, Tensor]
    accepted: int
    # The accepted clients' weight as a share of all clients': accepted / N when they weigh equally.
    share: float
    # The mean of their local steps. It follows from the settings, so no client can lie about it.
    steps: float

    def __getitem__(self, name: str) -> Tensor:
        return self.vectors[name]


class ServerCode(Protocol):
    """An algorithm, as far as the server knows it."""

    @property
    def client_state(self) -> tuple[str, ...]: ...

    def start(self, z: Tensor) -> Any: ...

    def round(self, state: Any, server: "Server") -> Any: ...

    def rate_scale(self, round: int) -> float: ...


@dataclass
class Ledger:
    """What the server has counted."""

    bytes_up: int = 0
    bytes_down: int = 0
    gradients: Tensor | int = 0
    # Tensors stay on their device until they are read, so that a round never waits for a GPU.
    sums: dict[str, Tensor] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def note(self, reports: Mapping[str, Tensor]) -> None:
        for name, value in reports.items():
            self.sums[name] = self.sums.get(name, 0) + value.double()
            self.counts[name] = self.counts.get(name, 0) + 1

    def totals(self) -> dict[str, int]:
        return {"bytes_up": self.bytes_up, "bytes_down": self.bytes_down, "gradients": int(self.gradients)}

    def take_means(self) -> dict[str, float]:
        """Each report's mean since this was last called."""
        return {name: self.sums.pop(name).item() / self.counts.pop(name) for name in list(self.sums)}


@dataclass(frozen=True, kw_only=True)
class ServerSpec(Spec):
    seed: int
    primal_lr: float | str
    dual_lr: float | str
    server_lr: float
    dual_server_lr: float
    server_momentum: float
    dampening: float
    schedule: RateSchedule
    rate: RateSpec
    sampling: Sampling
    # Of the clients.
    sizes: Indices
    weighting: Weighting
    strata: Strata


class Server:
    """What an algorithm's `round` works with. Every rank holds a copy and makes the same calls.

    Methods:
        ask(method, **arguments): Has this phase's clients run one of the algorithm's methods. The arguments are
            tensors, numbers or `None`. In the answer, `[name]` is the aggregate of that vector, `accepted` counts the
            clients, and `share` is their share of all clients.
        step(z, update): Returns z + `--server-lr` · update, projected.
        random(purpose): Returns a NumPy generator for this round. Draw from nothing else, or ranks will disagree.
        log(**scalars): Logs numbers. The mean of each between two evaluations becomes a column of `metrics.csv`.

    Attributes:
        round: The round, counted from 0.
        game: Its `x(z)` and `y(z)` are the players' parts of z, `join(x, y)` puts them together, and `per_player(a, b)`
            is a vector like z with a number for each player.

    >>> def round(self, state: State, server: Server) -> State:
    ...     answer = server.ask(self.train, start=state.z)
    ...     return State(server.step(state.z, answer["update"]))
    """

    def __init__(
        self,
        spec: ServerSpec,
        game: Game,
        channel: Channel,
        aggregator: Aggregator,
        budget: Budget | None = None,
        advance: Callable[[Tensor, Buffers], Buffers] | None = None,
    ) -> None:
        """`advance` moves the buffers after each round, where clients do not."""
        self.advance = advance
        self.game, self.channel, self.aggregator, self.budget = game, channel, aggregator, budget
        self.round = 0
        self.ledger = Ledger()
        self.auto_rate = AutoRate.starting(spec.rate, game.task.is_adversarial) if spec.primal_lr == AUTO else None
        self.buffers = game.read_buffers()
        self._spec, self.strata, self.weighting = spec, spec.strata, spec.weighting
        self._total_weight = int(self.weighting.in_objective.sum())
        self._asked: Counter[str] = Counter()
        self._velocity: Tensor | float = 0
        self._load_of = LoadMeter(spec.rate, game)
        self._outcome = Outcome(
            game,
            draws_clients=spec.sampling.clients_per_round < len(spec.sizes),
            # Privacy hides the loss, and an attacker decides what becomes of it.
            trusts_losses=spec.rate.dp == "none" and not spec.rate.is_undefended,
        )
        self._phases: list[Phase] = []
        self._parts = [aggregator, *channel.interferences]

    def play(self, code: ServerCode, state: Any) -> Any:
        """The algorithm's state after one more round."""
        state = self._steered(self.auto_rate, code, state) if self.auto_rate else code.round(state, self)
        if self.advance:
            self.buffers = self.advance(state.z, self.buffers)
        self.end_round(state.z)
        return state

    def ask(self, method: Callable[..., Reply], chances: Tensor | None = None, /, **arguments: Argument) -> Answer:
        """Have this phase's clients run one of the algorithm's methods. Only its name and the arguments travel.

        With `chances`, one for each client, the clients are drawn by them with replacement, and each draw weighs alike.
        """
        request, cohort = self._address(method, arguments, chances)
        pooled = self.aggregator.collect(self.channel, request, cohort)
        if self.budget:
            self.budget.charge(pooled.answered, pooled.releases)
        if len(pooled.accepted) < len(pooled.answered):
            self.channel.transport.reject(np.setdiff1d(pooled.answered, pooled.accepted))

        share = int(self.weighting.in_objective[pooled.accepted].sum()) / self._total_weight
        vectors = self.channel.finished(pooled.vectors, request, share)
        changes, answered = pooled.buffer_changes, len(pooled.answered)
        self.buffers = self.buffers | {name: _moved(name, self.buffers[name], changes[name]) for name in changes}
        sent = self.channel.reply_bytes
        self.ledger.bytes_up += answered * (sent + sum(self.buffers[name].nbytes for name in changes))
        self.ledger.bytes_up += self.channel.framing_bytes
        self.ledger.bytes_down += answered * request.nbytes
        self.ledger.gradients += pooled.gradients
        steps = self._mean_steps(pooled.accepted)
        told = {name: pooled.reports.pop(name) for name in TOLD if name in pooled.reports}
        self._phases.append(Phase(told, vectors.get("update"), steps))
        self.ledger.note(pooled.reports)
        return Answer(vectors, len(pooled.accepted), share, steps)

    def peek(self, method: Callable[..., Reply], /, **arguments: Argument) -> dict[str, float]:
        """The reports that asking would bring. Nothing is counted, and the buffers stay as they are."""
        if self.budget:
            return {}  # Private clients report nothing.
        reports = self.aggregator.peek(self.channel, *self._address(method, arguments))
        return {name: value.item() for name, value in reports.items()}

    def step(self, z: Tensor, update: Tensor) -> Tensor:
        """z + server rate · update, through the server's momentum, projected."""
        rate = self._spec.server_lr
        if momentum := self._spec.server_momentum:
            update = self._velocity = (1 - self._spec.dampening) * update + momentum * self._velocity
        return self.game.project(self.game.moved(z, update, rate, self._spec.dual_server_lr or rate))

    @property
    def rates(self) -> Rates:
        """This round's, before any schedule."""
        return self.rates_at(self.auto_rate.rate if self.auto_rate else float(self._spec.primal_lr))

    @property
    def last_rates(self) -> Rates:
        """Those of the round before."""
        return self.rates_at(self.auto_rate.last) if self.auto_rate else self.rates

    def rates_at(self, primal: float) -> Rates:
        dual = self._spec.dual_lr
        return Rates(primal, self.game.task.dual_rate(primal) if dual == AUTO else float(dual))

    @property
    def primal_rate(self) -> float:
        """The clients' primal rate in this round, before the algorithm's `rate_scale`."""
        return self._spec.schedule.at(self.round) * self.rates.primal

    @property
    def dual_rate(self) -> float:
        return self._spec.schedule.at(self.round) * self.rates.dual

    def random(self, purpose: str) -> np.random.Generator:
        """This round's generator for one of the algorithm's own draws."""
        return stream(self._spec.seed, "algorithm", self.round, purpose)

    def log(self, **scalars: Tensor | float) -> None:
        for name, value in scalars.items():
            if (number := torch.as_tensor(value, dtype=torch.float64).detach()).numel() != 1:
                raise InputError(f"server.log got {name} of shape {tuple(number.shape)}. Give one number.")
            self.ledger.note({logged(name): number.reshape(()).to(self.game.task.device)})

    def end_round(self, z: Tensor) -> None:
        if self.budget:
            self.budget.end_round()
        for part in self._parts:
            part.end_round(z)
        self.channel.transport.commit(self.round)
        self._asked.clear()
        self._phases.clear()
        self.round += 1

    def figures(self) -> dict[str, float]:
        """The server's own columns of metrics.csv."""
        return ({"epsilon": self.budget.spent()} if self.budget else {}) | self.aggregator.figures()

    def state_dict(self) -> dict[str, Any]:
        own = {"round": self.round, "buffers": self.buffers, "ledger": vars(self.ledger), "velocity": self._velocity}
        own |= {"auto_rate": vars(self.auto_rate), "outcome": self._outcome.state_dict()} if self.auto_rate else {}
        pool = {name: value for part in self._parts for name, value in part.state_dict().items()}
        return own | {
            "pool": pool | {"previous": self.channel.memory},
            "budget": self.budget and self.budget.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.budget:
            self.budget.load_state_dict(state["budget"])
        for part in self._parts:
            part.load_state_dict(state["pool"])
        self._remember(state["pool"].get("previous", {}))
        self.round, self.buffers, self.ledger = state["round"], state["buffers"], Ledger(**state["ledger"])
        self._velocity = state["velocity"]
        if self.auto_rate:
            self.auto_rate = AutoRate(**state["auto_rate"])
            if state["outcome"]:
                self._outcome.load_state_dict(state["outcome"])

    def _steered(self, auto_rate: AutoRate, code: ServerCode, state: Any) -> Any:
        """A round that sets the next one's rate. If it runs away it is undone, but for the bytes and ε that it cost."""
        before, undo = copy.deepcopy(state), self._undoing()  # An algorithm may change tensors in place.
        start = Start(self.round, auto_rate.rate, before.z, self.buffers)
        state, factor = code.round(state, self), self._spec.schedule.at(self.round, code.rate_scale(self.round))
        load = self._load(factor * start.rate) if state.z.sum().isfinite() else math.inf
        auto_rate.last = start.rate
        if not load:  # A refused update says nothing of the rate.
            return state
        if not load < RUNAWAY_LOAD:
            undo()
            if best := self._outcome.judge_runaway().back_to:
                return self._returned(auto_rate, before, best)
            auto_rate.back_off()
            return before
        verdict = self._outcome.judge(start, state.z)
        if verdict.back_to:
            return self._returned(auto_rate, state, verdict.back_to)
        auto_rate.observe(load, verdict, factor)
        return state

    def _undoing(self) -> Callable[[], None]:
        """Return what puts the server and the clients back as they are now."""
        buffers, velocity, memory = self.buffers, self._velocity, dict(self.channel.memory)
        sums, counts = dict(self.ledger.sums), dict(self.ledger.counts)

        def undo() -> None:
            self.buffers, self._velocity = buffers, velocity
            self.ledger.sums, self.ledger.counts = sums, counts
            self._remember(memory)
            self.channel.transport.undo()

        return undo

    def _load(self, rate: float) -> float:
        """Return the round's load. The loss at its start is noted first, since the load is measured against it."""
        if losses := [phase.told[START_LOSS] for phase in self._phases if START_LOSS in phase.told]:
            self._outcome.note(float(losses[0]))
        return max((self._load_of(phase, rate, self._outcome) for phase in self._phases), default=0)

    def _returned(self, auto_rate: AutoRate, state: Any, best: Start) -> Any:
        """Only x returns. The rest of the state must go on fitting what the clients keep."""
        auto_rate.back_off(self.round + 1 - best.round, best.rate)
        self.buffers, self._velocity = best.buffers, 0
        return replace(state, z=self.game.join(self.game.x(best.z), self.game.y(state.z)))

    def _remember(self, memory: Memory) -> None:
        self.channel.memory.clear()
        self.channel.memory.update(memory)

    def _mean_steps(self, clients: Indices) -> float:
        if not (steps_differ(self._spec.sampling) and len(clients)):
            return usual_steps(self._spec.sampling)
        if self.budget and self.budget.secret_cohorts:
            clients = np.arange(len(self._spec.sizes))  # The cohort's own mean would tell who was drawn.
        counts = sampling.step_counts(self._spec.sampling, self.round, clients, self._spec.sizes)
        return float(np.average(counts, weights=self.weighting.in_cohort[clients]))

    def _address(
        self, method: Callable[..., Reply], arguments: dict[str, Argument], chances: Tensor | None = None
    ) -> tuple[Request, Cohort]:
        if chances is not None and self.budget:
            raise InputError("the algorithm draws clients by chances of its own, which --dp cannot account for.")
        # Phases go by name, not by position, so that algorithms being compared train on the same clients and batches.
        name, budget = method.__name__, self.budget
        self._asked[name] += 1
        request = Request(name, self.round, f"{name} {self._asked[name]}", arguments, self.buffers, self.rates)
        place = self._spec.sampling, self.round, request.phase
        if chances is not None:
            if len(self.strata) > 1:
                raise InputError("the algorithm draws clients by chances of its own, not strata. Give --strata false.")
            # Each client answers once, and weighs as many times as it was drawn.
            draws = sampling.cohort(*place, chances=chances.cpu().double().numpy())
            return request, Cohort(*np.unique(draws, return_counts=True))
        secret = budget.secret if budget and budget.secret_cohorts else None
        clients = sampling.cohort(*place, secret, inclusion=self.weighting.inclusion, strata=self.strata)
        return request, Cohort(clients, self.weighting.in_cohort[clients])


def _moved(name: str, buffer: Tensor, change: Tensor) -> Tensor:
    """Buffers take the plain mean change: a server rate could drive a variance below zero."""
    if not buffer.is_floating_point():
        return (buffer.long() + change.round().long()).to(buffer.dtype)
    moved = buffer + change.to(buffer.dtype)
    return moved.clamp_(min=0) if name.endswith("running_var") else moved  # So could rounding, just.
