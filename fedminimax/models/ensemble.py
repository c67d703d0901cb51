"""The network for tables that finds its own capacity: members of four kinds, and a blend of their outputs.

No one penalty or shape serves every table, and a tenth of a small table cannot choose among them. So there is a member
of each kind for each fold of the training rows, and it never learns from that fold. The blend learns each kind's share
from just those rows, which is stacking (Wolpert, 1992; Breiman, 1996). Its scale calibrates the probabilities.
The model's answer is the mean of the folds' blends.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedminimax.errors import InputError
from fedminimax.models.classifiers import Shape, widths_of
from fedminimax.models.curves import Curves
from fedminimax.models.tabular import Knots, as_places, knots_of


class Kind(NamedTuple):
    name: str
    # Its hidden layers. A deep kind has more if the user gives more widths.
    depth: int
    # A factor on --l2.
    penalty: float
    has_knots: bool = False
    has_gates: bool = False

    def widths_for(self, inputs: int, embedded: int, hidden: Sequence[int], outputs: int) -> list[int]:
        """`embedded` is the number of inputs that the knots add."""
        by_depth: tuple[Sequence[int], ...] = (
            [],
            [math.ceil(hidden[0] / 2)],
            hidden if len(hidden) > 1 else [*hidden, *hidden],
        )
        return [inputs + embedded * self.has_knots, *by_depth[self.depth], outputs]


GATED = Kind("gated", depth=2, penalty=0.05, has_gates=True)
KINDS = (
    Kind("linear", depth=0, penalty=0.03),
    Kind("shallow", depth=1, penalty=1),
    GATED,
    Kind("embedded", depth=2, penalty=0.1, has_knots=True),
)
# Gates and shares move so many times as far as their weights, so that they settle within a run. The loss is steep in
# the blend's scale, which therefore moves slowly.
GATE_GAIN, SHARE_GAIN, SCALE_GAIN = 3, 2, 0.3
# First weights lie within these over √inputs. He's bound keeps a signal's size, and a member starts by saying little.
HIDDEN_REACH, LAST_REACH = math.sqrt(6), 0.3
# The loss is the steeper in a last layer the wider that is. A wider one steps as if it had so many inputs.
STEEPEST_WIDTH = 8


class Dense(nn.Module):
    """A dense layer for each fold. It takes [rows, inputs] or [rows, folds, inputs], and gives the latter form.

    Gates scale whole inputs, so the layer soon learns to ignore the columns that say nothing.
    """

    def __init__(self, folds: int, inputs: int, outputs: int, kind: Kind, is_first: bool, is_last: bool) -> None:
        super().__init__()
        # The weights count times this, and so step at its square times the rate.
        self.gain = min(1, math.sqrt(STEEPEST_WIDTH / inputs)) if is_last and not is_first else 1
        self.penalty, bound = kind.penalty * self.gain**2, 1 / math.sqrt(inputs)
        reach = (LAST_REACH if is_last else HIDDEN_REACH) * bound / self.gain
        self.weight = nn.Parameter(torch.empty(folds, outputs, inputs).uniform_(-reach, reach))
        self.bias = nn.Parameter(torch.empty(folds, outputs).uniform_(-bound, bound))
        self.gates = nn.Parameter(torch.zeros(folds, inputs)) if kind.has_gates and is_first else None

    def forward(self, x: Tensor) -> Tensor:
        gates = None if self.gates is None else self.gates[None]
        return self.of_clients(x[None], self.weight[None], self.bias[None], gates)[0]

    def of_clients(self, x: Tensor, weight: Tensor, bias: Tensor, gates: Tensor | None = None) -> Tensor:
        """Each tensor has a first dimension of clients. Rows come last in memory, so the next layer needs no copy."""
        if self.gain != 1:
            weight = weight * self.gain
        if gates is not None:
            weight = weight * (1 + GATE_GAIN * gates).unsqueeze(2)
        if x.dim() == 3:
            y = torch.baddbmm(bias.flatten(1)[..., None], weight.flatten(1, 2), x.mT)
        else:
            y = torch.baddbmm(bias.flatten(0, 1)[..., None], weight.flatten(0, 1), x.permute(0, 2, 3, 1).flatten(0, 1))
        return y.view(*bias.shape, x.shape[1]).permute(0, 3, 1, 2)


class Blend(nn.Module):
    """It takes the members' outputs side by side, as [rows, kinds · folds · outputs].

    In training it hands them on, followed by each fold's blend, since every one of those has a loss of its own.
    """

    penalty = 0.0

    def __init__(self, folds: int) -> None:
        super().__init__()
        self.folds, self.members = folds, len(KINDS) * folds
        self.shares, self.log_scale = nn.Parameter(torch.zeros(len(KINDS))), nn.Parameter(torch.zeros(1))
        self._keeps_folds_apart = False

    def forward(self, x: Tensor) -> Tensor:
        parts = x[None], self.shares[None], self.log_scale[None]
        if self.training:
            return self.of_clients(*parts)[0]
        blends = self._blends(*parts)[0].unflatten(1, (self.folds, -1))
        return blends if self._keeps_folds_apart else blends.mean(1)

    def of_clients(self, x: Tensor, shares: Tensor, log_scale: Tensor) -> Tensor:
        # A blend learns from the rows that its members leave out, so it must pass no gradient back to them.
        blends = self._blends(x.detach(), shares, log_scale).to(x.dtype)
        return torch.cat([x, blends], 2).unflatten(2, (self.members + self.folds, -1))

    @contextmanager
    def keeping_folds_apart(self) -> Iterator[None]:
        """Within it, an evaluation gives [rows, folds, outputs]."""
        self._keeps_folds_apart = True
        try:
            yield
        finally:
            self._keeps_folds_apart = False

    def _blends(self, x: Tensor, shares: Tensor, log_scale: Tensor) -> Tensor:
        weights = (SHARE_GAIN * shares).softmax(-1) * (SCALE_GAIN * log_scale).exp()
        return (x.unflatten(2, (len(KINDS), -1)) * weights[:, None, :, None]).sum(2)


class Ensemble(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, hidden: Sequence[int], folds: int, knots: Knots | None, curves: Curves | None
    ) -> None:
        """The curves add to the outputs of the gated members."""
        super().__init__()
        self.knots, self.curves = knots, curves
        embedded = knots.width if knots else 0
        self.members = nn.ModuleDict(
            {kind.name: _members(kind, folds, kind.widths_for(inputs, embedded, hidden, outputs)) for kind in KINDS}
        )
        self.blend = Blend(folds)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        embedded = self.knots(x) if self.knots else x
        members = {kind: self.members[kind.name](embedded if kind.has_knots else x) for kind in KINDS}
        if self.curves:
            members[GATED] = members[GATED] + self.curves(x)
        outputs: Tensor = self.blend(torch.cat([each.flatten(1) for each in members.values()], 1))
        return outputs

    def heads(self) -> list[str]:
        """Return the names of the layers that together stand for another network's last one."""
        last_places = {name: len(list(layers.children())) - 1 for name, layers in self.members.items()}
        return [*(f"members.{name}.{place}" for name, place in last_places.items()), "blend"]


def _members(kind: Kind, folds: int, widths: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for place, sides in enumerate(pairwise(widths)):
        layers += [Dense(folds, *sides, kind, is_first=place == 0, is_last=place == len(widths) - 2), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def table_ensemble(
    input_shape: Shape,
    outputs: int,
    hidden: int | Sequence[int] = 64,
    folds: int = 1,
    knots: int = 0,
    pieces: int = 0,
    numbers: int | Sequence[int] = (),
) -> nn.Module:
    """`numbers` are the places of the inputs that get knots, and curves of so many pieces."""
    if not (widths := widths_of(hidden)):
        raise InputError("--model-args: an ensemble needs a hidden width. For none, give --model linear.")
    if not isinstance(folds, int) or folds < 1:
        raise InputError(f"--model-args: folds takes a whole number from 1 up; got {folds!r}.")
    if not isinstance(pieces, int) or pieces < 0 or pieces % 2:
        raise InputError(f"--model-args: pieces takes 0, or an even number above it; got {pieces!r}.")
    numbers = as_places(numbers)
    curves = Curves(numbers, pieces, folds, outputs, GATED.penalty) if pieces and numbers else None
    return Ensemble(math.prod(input_shape), outputs, widths, folds, knots_of(numbers, knots, is_scaled=True), curves)


def blend_of(network: nn.Module) -> Blend | None:
    return next((layer for layer in network.modules() if isinstance(layer, Blend)), None)


def penalty_factors(network: nn.Module) -> dict[Tensor, float]:
    """Return the factor on the penalties of each weight that has one."""
    layers = (layer for layer in network.modules() if isinstance(layer, Dense | Blend | Curves))
    return {weight: layer.penalty for layer in layers for weight in layer.parameters()}


def weights_in_a_fold(inputs: int, embedded: int, hidden: int, outputs: int) -> int:
    layers = (sides for kind in KINDS for sides in pairwise(kind.widths_for(inputs, embedded, [hidden], outputs)))
    return sum(map(math.prod, layers))
