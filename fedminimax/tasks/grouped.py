"""What the games over groups of rows share. Their figures follow from each group's counts, which add up over sites."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from fedminimax.config.aggregation import weighs_rows_alike
from fedminimax.data import Partition, Samples
from fedminimax.data.partition import are_even
from fedminimax.metrics.accumulators import Standing
from fedminimax.tasks.batch import AT_SERVER, Batch
from fedminimax.tasks.classify import Classify
from fedminimax.tasks.groups import Groups
from fedminimax.tasks.task import Evaluation
from fedminimax.utils.memory import upload

Standings = Mapping[str, Standing]


class Grouped(Classify):
    groups: Groups
    # Whether the groups' metric is the one that the task is judged by.
    accuracy_is_second: ClassVar[bool] = True

    @abstractmethod
    def metrics_of_groups(self, standings: Standings) -> dict[str, float]:
        """NaN where undefined."""

    @abstractmethod
    def report_of_groups(self, standings: Standings) -> dict[str, Any]: ...

    def can_be_standings(self, rows: Mapping[str, int], most: int) -> bool:
        """Whether a site with `most` rows can have standings of these names and sizes."""
        return rows.keys() <= set(self.groups.names) and sum(rows.values()) <= most

    def meet(self, partition: Partition) -> None:
        is_plain_mean = self.config.weighting == "pooled" and are_even(partition.sizes)
        is_pooled = weighs_rows_alike(self.config) and not is_plain_mean
        self.client_factors = np.ones(len(partition)) if is_pooled else partition.sizes / partition.sizes.mean()

    def as_in_the_pool(self, factors: Tensor, batch: Batch) -> Tensor:
        """`factors` times what makes every row count alike in the federation's mean, whatever its client weighs."""
        if batch.place[1] == AT_SERVER:
            return factors
        return factors * upload(self.client_factors[batch.clients], factors.device, factors.dtype)[:, None]

    def evaluate(self, samples: Samples) -> Evaluation:
        outputs = self.outputs(self.model, samples)
        plain, own = self.evaluate_outputs(outputs, samples), self.metrics_of_groups(self._standings(outputs, samples))
        undefined = tuple(name for name, value in own.items() if np.isnan(value))
        metrics = own | plain.metrics if self.accuracy_is_second else plain.metrics | own
        return replace(plain, metrics=metrics, undefined=undefined)

    def report(self) -> dict[str, Any]:
        return self.report_of_groups(self.standings(self.dataset.test)) | super().report()

    def standings(self, samples: Samples) -> dict[str, Standing]:
        return self._standings(self.outputs(self.model, samples), samples)

    def _standings(self, outputs: Tensor, samples: Samples) -> dict[str, Standing]:
        return self.groups.standings(samples, self.is_right(outputs, samples.labels).cpu().numpy())
