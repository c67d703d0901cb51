"""Shorter local steps where the rate is too high for a client, and no round can be undone.

Under `--dp client` the server cannot see that a round has run away. It is safe by clipping, but a client's own layers
are not clipped. On a quadratic of curvature L, a step at the rate η changes the gradient by ηL times its length, and
the steps diverge once that is over 2. Such a step is cut by that ratio, which takes it to the minimum.
"""

import torch
from torch import Tensor

# A step has overshot by the first ratio if the gradient has turned about, and by the second in any case.
DIVERGING, RUNAWAY = 2, 30


class Steadying:
    """Serves the steps that one group of clients takes in a row."""

    def __init__(self) -> None:
        # For each client, the direction of the step that is on trial, and the factor on its rate.
        self._last: Tensor | None = None
        self._factors: Tensor | float = 1.0

    def __call__(self, directions: Tensor) -> Tensor:
        """Return each client's next direction. If its last step has overshot, that takes most of the step back."""
        last, earlier = self._last, self._factors
        if last is None:
            self._last = directions.clone()
            return directions
        ratios = (directions - last).norm(dim=1, keepdim=True) / last.norm(dim=1, keepdim=True)
        has_turned = (directions * last).sum(1, keepdim=True) < 0
        has_overshot = ratios.isfinite() & (ratios > torch.where(has_turned, DIVERGING, RUNAWAY))
        self._factors = torch.where(has_overshot, earlier / ratios, earlier)
        self._last = torch.where(has_overshot, last, directions)
        return self._last * torch.where(has_overshot, self._factors - earlier, earlier)
