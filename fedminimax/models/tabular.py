"""The network for tables: an embedding of each number, and dense layers.

Trees win on tables because they bend each column freely. So does a piecewise-linear embedding (Gorishniy, Rubachev,
Babenko, NeurIPS 2022). Here a number is spread over its two nearest knots, and the first dense layer learns a vector
for each knot, as for each category. The knots lie evenly on the scaled column, so they tell nothing of the rows.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedminimax.errors import InputError
from fedminimax.models.classifiers import Shape, mlp

# The outermost knots lie so many deviations from a column's mean.
REACH = 3
MOST_KNOTS, MOST_KNOTS_IN_ALL, FEWEST_KNOTS = 24, 512, 4
KNOTS_AT_UNIT_GAIN = 3


class Knots(nn.Module):
    """The inputs as they are, and after them each number's weight on each knot."""

    def __init__(self, numbers: Sequence[int], count: int, gain: float = 1) -> None:
        super().__init__()
        self.numbers, self.count, self.gain = list(numbers), count, gain
        # Of what it adds to the inputs.
        self.width = count * len(numbers)
        self._spans = spans_of(numbers)

    def forward(self, x: Tensor) -> Tensor:
        places = (taken(x, self._spans).clamp(-REACH, REACH) + REACH) * ((self.count - 1) / (2 * REACH))
        distances = places.unsqueeze(-1) - torch.arange(self.count, dtype=x.dtype, device=x.device)
        weights = (1 - distances.abs()).relu().flatten(-2)
        return torch.cat([x, weights if self.gain == 1 else self.gain * weights], -1)


def taken(x: Tensor, spans: Sequence[tuple[int, int]]) -> Tensor:
    """Indexing by a list would upload it at each pass, which stalls a GPU and which a CUDA graph forbids."""
    return torch.cat([x.narrow(-1, start, length) for start, length in spans], -1)


def spans_of(places: Sequence[int]) -> list[tuple[int, int]]:
    """Return the start and the length of each stretch of consecutive places."""
    spans: list[tuple[int, int]] = []
    for place in places:
        if spans and place == sum(spans[-1]):
            start, length = spans.pop()
            spans.append((start, length + 1))
        else:
            spans.append((place, 1))
    return spans


def table_net(
    input_shape: Shape,
    outputs: int,
    hidden: int | Sequence[int] = 64,
    knots: int = 0,
    numbers: int | Sequence[int] = (),
) -> nn.Module:
    """`numbers` are the places of the inputs to embed. Without any, it is `mlp`."""
    embedding = knots_of(as_places(numbers), knots)
    network = mlp((math.prod(input_shape) + (embedding.width if embedding else 0),), outputs, hidden)
    if embedding:
        network.set_submodule("0", embedding)
    return network


def as_places(numbers: int | Sequence[int]) -> Sequence[int]:
    """A list of one reaches a model from the command line as a bare number."""
    return [numbers] if isinstance(numbers, int) else numbers


def knots_of(numbers: Sequence[int], count: int, is_scaled: bool = False) -> Knots | None:
    """Return the embedding that a model's arguments ask for, if they ask for one.

    The more knots there are, the fewer rows teach each. Scaling their weights up makes them learn as fast.
    """
    if not isinstance(count, int) or count < 0 or count == 1:
        raise InputError(f"--model-args: knots takes 0, or a whole number from 2 up; got {count!r}.")
    gain = math.sqrt(count / KNOTS_AT_UNIT_GAIN) if is_scaled else 1
    return Knots(numbers, count, gain) if count and numbers else None


def knots_for(wanted: int, numbers: int) -> int:
    """Return how many knots each of so many numbers gets."""
    count = min(MOST_KNOTS, wanted, MOST_KNOTS_IN_ALL // max(1, numbers))
    return count if count >= FEWEST_KNOTS and numbers else 0
