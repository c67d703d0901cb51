"""What the games over groups of rows share. Their figures follow from each group's counts, which add up over sites."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from fedminimax.config import Config
from fedminimax.config.aggregation import evens_out_sizes, weighs_rows_alike
from fedminimax.data import Partition
from fedminimax.data.partition import are_even
from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.metrics.binary import Decision, Flags
from fedminimax.statistics.groups import GroupAccuracies, Standings
from fedminimax.statistics.statistic import HeldOut, Measured, Scored, Statistics, Values
from fedminimax.tasks.batch import AT_SERVER, Batch
from fedminimax.tasks.classify import Classify
from fedminimax.tasks.disclosure import Disclosure
from fedminimax.tasks.groups import Groups
from fedminimax.utils.memory import upload

# The name of the statistic that has each group's standing.
GROUPS = "groups"


class Grouped(Classify):
    groups: Groups
    # Whether the groups' metric is the one that the task is judged by.
    accuracy_is_second: ClassVar[bool] = True

    @classmethod
    def disclosure(cls, config: Config) -> Disclosure:
        return super().disclosure(config).with_kind(GroupAccuracies)

    @abstractmethod
    def metrics_of_groups(self, standings: Standings) -> dict[str, float]:
        """NaN where undefined."""

    @abstractmethod
    def report_of_groups(self, test: Measured) -> dict[str, Any]: ...

    def meet(self, partition: Partition) -> None:
        super().meet(partition)
        is_plain_mean = evens_out_sizes(self.config) and are_even(partition.sizes)
        is_pooled = weighs_rows_alike(self.config) and not is_plain_mean
        self.client_factors = np.ones(len(partition)) if is_pooled else partition.sizes / partition.sizes.mean()

    def as_in_the_pool(self, factors: Tensor, batch: Batch) -> Tensor:
        """`factors` times what makes every row count alike in the federation's mean, whatever its client weighs."""
        if batch.place[1] == AT_SERVER:
            return factors
        return factors * upload(self.client_factors[batch.clients], factors.device, factors.dtype)[:, None]

    def held_out_statistics(self) -> Statistics:
        return {**super().held_out_statistics(), GROUPS: self.statistic_of_groups()}

    def statistic_of_groups(self) -> GroupAccuracies:
        groups = self.groups
        return GroupAccuracies(
            groups.names, lambda rows: groups.standings(rows.samples, self.hits(rows)), overlap=int(groups.are_counted)
        )

    def hits(self, rows: Scored) -> Flags:
        return self.is_right(rows.outputs, rows.targets).cpu().numpy()

    def metrics_from(self, values: Values) -> dict[str, float]:
        plain = super().metrics_from(values)
        own = self.metrics_of_groups(values[GROUPS]) if GROUPS in values else {}
        return own | plain if self.accuracy_is_second else plain | own

    def decision_from(self, validation: BinaryScores) -> Decision | None:
        """The groups are judged by the calls at the cut, so calibration must not move the threshold."""
        fitted = validation.fitted()
        return fitted and self.at_the_cut(fitted)

    def at_the_cut(self, decision: Decision) -> Decision:
        return decision.at_cut(self.cut)

    def cut_at_site(self, pooled: Decision, validation: BinaryScores) -> float:
        """The groups were judged, and any limits hold, at the study's cut alone."""
        return pooled.cut

    def report_of(self, held_out: HeldOut, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        of_groups = self.report_of_groups(held_out.test) if GROUPS in held_out.test.values else {}
        return of_groups | super().report_of(held_out, decisions)
