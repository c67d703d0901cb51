"""From a column of numbers or dates to its inputs. `encoding` documents the fields, whose defaults are format 1's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedminimax.data.tabular.notation import Floats

DAY = 86_400
WEEK = 7 * DAY
# The Gregorian calendar's mean year.
YEAR = 31_556_952


@dataclass(frozen=True)
class Scaling:
    mean: float = 0.0
    scale: float = 1.0
    # In standard deviations. This one only keeps a wild new value finite in float32.
    limit: float = 1e5
    knee: float = 0.0
    level: bool = True
    cycles: Sequence[int] = ()
    spikes: Sequence[float] = ()

    @classmethod
    def of(cls, column: Mapping[str, Any]) -> Self:
        own: dict[str, Any] = {name: column[name] for name in FIELDS if name in column}
        return cls(cycles=tuple(own.pop("cycles", ())), spikes=tuple(own.pop("spikes", ())), **own)

    def stored(self) -> dict[str, Any]:
        return vars(self) | {"cycles": list(self.cycles), "spikes": list(self.spikes)}

    @property
    def width(self) -> int:
        return self.level + 2 * len(self.cycles) + len(self.spikes)

    def scores(self, values: Floats) -> Floats:
        """Before they are limited."""
        return ((np.arcsinh(values / self.knee) if self.knee else values) - self.mean) / self.scale

    def ordinary(self, values: Floats) -> NDArray[np.bool_]:
        ordinary = ~np.isnan(values)
        for spike in self.spikes:
            ordinary &= values != spike
        return ordinary

    def inputs(self, values: Floats) -> Iterator[Floats]:
        ordinary = self.ordinary(values)
        if self.level:
            yield np.where(ordinary, np.clip(self.scores(values), -self.limit, self.limit), 0)
        for period in self.cycles:
            angles = np.fmod(values, period) * (2 * np.pi / period)
            yield np.where(ordinary, np.sin(angles), 0)
            yield np.where(ordinary, np.cos(angles), 0)
        for spike in self.spikes:
            yield np.equal(values, spike).astype(float)


FIELDS = [field.name for field in fields(Scaling)]
