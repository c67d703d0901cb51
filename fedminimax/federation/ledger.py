"""What the server has counted."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Ledger:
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
