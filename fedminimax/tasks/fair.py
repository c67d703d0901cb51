"""Agnostic federated learning (Mohri, Sivek, Suresh, ICML 2019): a classifier for the group that it serves worst.

    min over the network, max over y on the simplex:  Σ_g y_g·loss_g

loss_g is the mean over group g's n_g training rows, wherever they lie. A row of client i enters the federation's mean
with the share ωᵢ/nᵢ, where ωᵢ is the client's weight and nᵢ its size. So its loss is multiplied by

    y_g/n_g · nᵢ/ωᵢ

Nothing here is counted within a batch, which may therefore lack any group.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedminimax.config import Config
from fedminimax.config.step_counts import usual_steps
from fedminimax.data import Dataset, Partition
from fedminimax.data.needs import Columns, RowNeeds
from fedminimax.errors import InputError
from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.metrics.binary import Decision
from fedminimax.metrics.local_decision import cut_for_false_alerts
from fedminimax.statistics.groups import Standings
from fedminimax.statistics.statistic import HeldOut, Measured, Values
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.classify import Classify
from fedminimax.tasks.disclosure import Disclosure
from fedminimax.tasks.grouped import GROUPS, Grouped
from fedminimax.tasks.groups import Classes, ClientGroups, ColumnValues, Groups
from fedminimax.tasks.task import FEWEST_OF_A_SIDE, Clipping, Losses, Point
from fedminimax.utils.memory import upload
from fedminimax.utils.text import counted

# A group's weight moves in a round by about this, times its excess loss, over the number of groups squared.
WEIGHTS_PACE = 1.2
# Where each row's field is clipped, its loss counts up to this many times that of an untrained network.
LARGEST_LOSS = 4


class Fair(Grouped):
    settings = (*Classify.settings, "dual_lr", "fair_groups")
    directions: Mapping[str, str] = {"worst_accuracy": "max"}

    @classmethod
    def row_needs(cls, config: Config) -> RowNeeds:
        by_column = config.fair_groups not in ("classes", "clients")
        column = Columns(config.fair_groups, "--fair-groups") if by_column else None
        return replace(super().row_needs(config), subgroup_column=column, client_sizes=True)

    @classmethod
    def disclosure(cls, config: Config) -> Disclosure:
        shown = "by --fair-groups clients this site's own loss and accuracy"
        return replace(super().disclosure(config), unmasked=(shown,) if config.fair_groups == "clients" else ())

    def __init__(self, config: Config, dataset: Dataset) -> None:
        if dataset.multilabel:
            raise InputError("--task fair needs one class for each row, and there are several labels. Name one.")
        if config.fair_groups == "clients" and config.filter in ("zeno++", "server_only"):
            raise InputError(
                f"--filter {config.filter} takes a field on the server's rows, which are in no client's group. "
                "Use --filter kardam, or other --fair-groups."
            )
        super().__init__(config, dataset)

    def meet(self, partition: Partition) -> None:
        self.groups = self._groups(partition)
        sizes, trained = self.groups.sizes, self.groups.sizes > 0
        count, rows = int(trained.sum()), int(sizes.sum())
        self.weights = nn.Parameter(torch.full((count,), 1 / count, dtype=torch.float64))
        self.dual = {"weights": self.weights}
        # A group without training rows has no weight: it borrows another's place, and counts for nothing.
        self.place_of = upload((trained.cumsum() - 1).clip(min=0), self.device)
        self.group_factors = upload(trained * rows / sizes.clip(min=1), self.device)
        super().meet(partition)
        if count < 2 and self.dataset.subgroups:
            self.warnings.append("no two groups have enough rows to be named, so all the rows count as one group.")
        if self.config.fair_groups == "classes":  # The game weighs them alike, however common they are.
            self.loss_scale = self.loss_scale._replace(constant=self.loss_scale.untrained)
        self.summary += f"; {counted(count, 'group')} by {self.config.fair_groups}"

    def under_clipping(self) -> Clipping:
        sizes = self.groups.sizes
        largest = LARGEST_LOSS * self.loss_scale.untrained * self.client_factors.max()
        return Clipping(torch.from_numpy(largest * int(sizes.sum()) / sizes[sizes > 0]))

    def dual_rate(self, primal_rate: float) -> float:
        """With more groups, each weight is smaller and each step on it larger."""
        return WEIGHTS_PACE / (usual_steps(self.config) * len(self.weights) ** 2)

    def _groups(self, partition: Partition) -> Groups:
        dataset, kind = self.dataset, self.config.fair_groups
        if kind == "clients":
            clients = ClientGroups(dataset, partition)
            if partition.names is not None and not clients.are_counted:
                self.warnings.append(
                    "the test rows name no client, so a client's accuracy is estimated from its mix of classes, "
                    "and shows no other difference between clients."
                )
            return clients
        if kind == "classes":
            return Classes(dataset, self.target_of)
        if not dataset.subgroups:
            raise InputError(f"--fair-groups {kind} would be a column, which needs a table. Give classes or clients.")
        return ColumnValues(dataset.subgroups, dataset.subgroup_sizes())

    def losses(self, point: Point, batch: Batch) -> Losses:
        y, groups = point["weights"], self.groups.of_batch(batch)
        factors = self.as_in_the_pool(self.group_factors[groups].to(y.dtype), batch)
        return Losses(y.gather(1, self.place_of[groups]) * factors * super().losses(point, batch).primal)

    def project(self, variables: Mapping[str, Tensor]) -> None:
        project_onto_simplex(variables["weights"])

    def metrics_of_groups(self, standings: Standings) -> dict[str, float]:
        """A group that the noise hides may be the worst."""
        if not all(standings[name].is_clear for name in self._trained_groups() if name in standings):
            return {"worst_accuracy": np.nan}
        return {"worst_accuracy": min((each.accuracy for each in standings.values() if each.is_clear), default=np.nan)}

    def metrics_at_threshold(self, values: Values, validation: Measured | None) -> dict[str, float]:
        """The groups have been counted at a score of 0, which does not show their accuracy at another threshold."""
        moved = super().metrics_at_threshold(values, validation)
        return moved | {"worst_accuracy": np.nan} if moved and GROUPS in values else moved

    def can_choose(self) -> bool:
        """The worst accuracy rests on one group's validation rows, and is as often as not the smallest group's."""
        groups = self.groups if self.groups.are_counted else Classes(self.dataset, self.target_of)
        share = sum(map(len, self.validating_splits)) / len(self.dataset.train)
        return super().can_choose() and share * int(groups.sizes[groups.sizes > 0].min()) >= FEWEST_OF_A_SIDE

    def against_majority(self, final: Mapping[str, float]) -> str:
        gives_way = self.config.fair_groups == "classes" and final["worst_accuracy"] > 0  # To its rare classes.
        return "" if gives_way else super().against_majority(final)

    def decision_from(self, validation: BinaryScores) -> Decision | None:
        return validation.fitted(self.config.max_fpr) if self.config.max_fpr else super().decision_from(validation)

    def cut_at_site(self, pooled: Decision, validation: BinaryScores) -> float:
        max_fpr = self.config.max_fpr
        return cut_for_false_alerts(pooled, validation, max_fpr) if max_fpr else pooled.cut

    def report_of(self, held_out: HeldOut, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        report = super().report_of(held_out, decisions)
        if self.labels.count and self.config.max_fpr:
            return report | {"threshold_by": "max_fpr"}
        # A model of an earlier release has the threshold of the highest F1.
        is_at_the_cut = all(math.isclose(each.cut, self.cut, abs_tol=1e-6) for each in decisions if each)
        return report | {"threshold_by": "groups"} if self.labels.count and is_at_the_cut else report

    def report_of_groups(self, test: Measured) -> dict[str, Any]:
        standings = {name: standing for name, standing in test.values[GROUPS].items() if standing.is_clear}
        weights = dict(zip(self._trained_groups(), self.weights.tolist(), strict=True))
        groups = {}
        for name in {**weights, **standings}:
            accuracy, rows, noise = standings.get(name, (None, None, 0))
            groups[name] = {"accuracy": accuracy, "rows": rows, "weight": weights.get(name)}
            if noise:
                groups[name]["noise"] = noise / rows
        return {"groups": groups}

    def _trained_groups(self) -> list[str]:
        return [name for name, size in zip(self.groups.names, self.groups.sizes, strict=True) if size]


def project_onto_simplex(rows: Tensor) -> None:
    """Move each row to its nearest point of the simplex, in place.

    That point is max(0, row − θ), where θ is the largest of (sum of the k highest entries − 1)/k over all k.
    """
    rows -= rows.amax(-1, keepdim=True)  # It moves no result, and keeps huge entries from swallowing the 1.
    counts = torch.arange(1, rows.shape[-1] + 1, device=rows.device)
    candidates = (rows.sort(-1, descending=True).values.cumsum(-1) - 1) / counts
    rows.sub_(candidates.amax(-1, keepdim=True)).clamp_(min=0)
