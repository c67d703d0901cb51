"""A count, such as a patient's visits, under a Poisson loss: --task examples/counts.py:Counts

The network gives the logarithm of the expected count. Its metrics follow from sums over the rows, so the task also runs
at masked sites and under --dp, and gets a report and a card.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fedminimax import Batch, Config, Losses, Mean, Point, Task


def deviance(log_rates: Tensor, counts: Tensor) -> Tensor:
    log_rates = log_rates.squeeze(-1)
    return 2 * (torch.xlogy(counts, counts) - counts * log_rates - counts + log_rates.exp())


class Counts(Task):
    label_kind = "number"

    def __init__(self, config: Config, dataset: Any, most: float = 20) -> None:
        """A private run's figures count no row's deviance or count as more than `most`."""
        super().__init__(config, dataset)
        self.bounds = (0, most)
        self.model = self.classifier(outputs=1)
        self.primal, self.dual = {"network": self.model}, {}

    def losses(self, point: Point, batch: Batch) -> Losses:
        return Losses(deviance(point.run("network", batch.inputs), batch.targets) / 2)

    def held_out_statistics(self) -> dict[str, Mean]:
        return {
            "deviance": Mean(deviance, direction="min", bounds=self.bounds),
            "observed": Mean(lambda log_rates, counts: counts, bounds=self.bounds),
            "expected": Mean(lambda log_rates, counts: log_rates.exp(), bounds=self.bounds),
        }

    def metrics_from(self, values: Mapping[str, Any]) -> dict[str, float]:
        # A ratio of pooled sums is exact at real sites, where a mean of the sites' ratios would not be.
        ratio = values["observed"].mean / values["expected"].mean
        return {"deviance": values["deviance"].mean, "observed_to_expected": ratio}
