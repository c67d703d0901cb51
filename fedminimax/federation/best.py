"""The best model so far, by validation."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fedminimax.federation.game import Buffers


@dataclass
class Best:
    # None until a model is judged.
    round: int | None = None
    merit: float = -math.inf
    z: Tensor | None = None
    buffers: Buffers = field(default_factory=dict)
    evaluations_since: int = 0

    def consider(self, round: int, merit: float, z: Tensor, buffers: Buffers) -> bool:
        """Whether this model is the new best. A higher merit is better, and NaN never is."""
        if not merit > self.merit:
            self.evaluations_since += 1
            return False
        self.round, self.merit, self.z, self.buffers, self.evaluations_since = round, merit, z, buffers, 0
        return True

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
