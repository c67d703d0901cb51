"""What an algorithm provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from dataclasses import dataclass, fields, replace
from inspect import get_annotations
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

from torch import Tensor

from fedminimax.compute.game import Game
from fedminimax.compute.store import Shape
from fedminimax.config.settings import SETTINGS
from fedminimax.config.user_code import call_with
from fedminimax.errors import InputError, flag
from fedminimax.federation import Capability, Clients, Reply, Server


@dataclass(frozen=True)
class State:
    """All that the server remembers between rounds, and so all that a checkpoint holds of an algorithm.

    A subclass adds fields, each a tensor or a number.

    Args:
        z: The parameters of both players, as one vector.

    >>> @dataclass(frozen=True)
    ... class WithVelocity(State):
    ...     velocity: torch.Tensor
    >>> WithVelocity(z=torch.ones(2), velocity=torch.zeros(2)).z
    tensor([1., 1.])
    """

    z: Tensor

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, Tensor | int | float | None):
                kind = type(value).__name__
                raise InputError(
                    f"the state's {name} is a {kind}, which no checkpoint holds. Use a tensor or a number."
                )


S = TypeVar("S", bound=State)


@dataclass(frozen=True)
class Algorithm(ABC, Generic[S]):
    """A federated algorithm. Subclass it as a frozen dataclass, whose fields are its settings and all that it holds.

    A field that is named like a flag, such as `prox`, takes that flag's value, and its default becomes the flag's. Any
    other field comes from `--algorithm-args`. The automatic rate needs no code of yours. You may also subclass a
    built-in one, as in `from fedminimax.algorithms import CODASCA`, and it then keeps that one's defaults.

    Methods to write:
        round(state, server): Runs on the server, and returns the next `State`.
        METHOD(clients, **arguments): Runs on a group of `Clients` when `round` asks for it, and returns a `Reply`. It
            knows only its arguments and `clients.state`.
        start(z): Optional. Returns the first state.
        rate_scale(round): Optional. Returns a multiplier on the local rates.

    Attributes:
        local_steps: On a client, its own number of steps. On the server, the middle of `--local-steps`.
        client_state: The names of the vectors like z that each client keeps between rounds. They start at zero.
        fields_sent: The names of the reply's vectors that estimate a field, by default `field`. `--compress` sends how
            those have changed, and treats any other as a change of which nothing may be lost.

    >>> @dataclass(frozen=True)
    ... class LocalSteps(Algorithm):
    ...     def round(self, state, server):
    ...         answer = server.ask(self.train, start=state.z)
    ...         return State(server.step(state.z, answer["update"]))
    ...
    ...     def train(self, clients, start):
    ...         z = clients.copies_of(start)
    ...         for batch in clients.batches(self.local_steps):
    ...             z = clients.step(z, clients.field(z, batch))
    ...         return Reply(update=z - start)
    >>> result = train(Config(algorithm=LocalSteps, rounds=2))
    """

    # On a client, its own count. On the server, the middle of --local-steps.
    local_steps: int

    # What each client keeps between rounds. Each starts at zero, with the shape that `state_shape` gives.
    client_state: ClassVar[tuple[str, ...]] = ()
    # The vectors that estimate a field, and so do not shrink as training converges. Compression treats them apart.
    fields_sent: ClassVar[tuple[str, ...]] = ("field",)
    # What it needs of a run, each with the refusal of a run that lacks it.
    needs: ClassVar[Mapping[Capability, str]] = {}

    @classmethod
    def settings(cls) -> list[str]:
        return [field.name for field in fields(cls) if field.name in SETTINGS]

    @classmethod
    def own_defaults(cls, given: Set[str]) -> dict[str, Any]:
        """A field's default takes the place of its flag's, unless that flag is `given`."""
        defaults = {name: getattr(cls, name, None) for name in set(cls.settings()) - given}
        return {name: value for name, value in defaults.items() if value is not None}

    @classmethod
    def of(cls, settings: Mapping[str, Any], arguments: Mapping[str, Any]) -> Self:
        """`settings` are for the fields that are named like flags, and `arguments` for the others."""
        if "__dataclass_fields__" not in vars(cls) and set(get_annotations(cls)) - {
            "client_state",
            "fields_sent",
            "needs",
        }:
            raise InputError(f"{cls.__name__} declares settings. Decorate it with @dataclass(frozen=True).")
        if name := min(set(arguments) & set(settings), default=""):
            raise InputError(f"--algorithm-args: {name} has a flag of its own. Give it as {flag(name)}.")
        return call_with("algorithm", cls, {**settings, **arguments})

    def state_shape(self, name: str, game: Game) -> Shape:
        """The shape of what one client keeps under this name of `client_state`. By default it is that of z."""
        return (game.size,)

    def taking(self, steps: int) -> Self:
        """The algorithm as clients with this many local steps run it."""
        return replace(self, local_steps=steps)

    def start(self, z: Tensor) -> S:
        return cast(S, State(z))

    @abstractmethod
    def round(self, state: S, server: Server) -> S: ...

    def rate_scale(self, round: int) -> float:
        """The algorithm's own multiplier on the local rates in a round, counted from 0."""
        return 1.0

    def survey(self, clients: Clients, start: Tensor) -> Reply:
        """Take no step, only report on one batch. The trainer asks this for round 0's training loss."""
        clients.field(start, next(clients.batches(1)))
        return Reply()
