"""A classifier under limits on its rates (Cotter et al., JMLR 2019).

    min over the network, max over λ:  loss + Σⱼ λⱼ·cⱼ − slack·|λⱼ|

cⱼ is one group's rate less that of all, among the positives, the negatives or all rows. With the pooled counts of each
group's labels it is a sum over rows, so a client may hold one group. The network descends it with the sigmoid for its
call, while λ ascends the calls themselves. One signed λⱼ stands for both sides of a limit, so nothing is projected:
clients that hold one group would each clip it differently.

Under a budget of alerts, c is the false-positive rate less its limit, and the loss is that of the positives alone.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import softplus

from fedminimax.config import Config
from fedminimax.config.step_counts import usual_steps
from fedminimax.data import Dataset, Partition
from fedminimax.data.dataset import CELL
from fedminimax.errors import InputError, OneClassError
from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.metrics.binary import Decision, wilson_interval
from fedminimax.tasks import shortfalls
from fedminimax.tasks.classify import Classify
from fedminimax.tasks.grouped import Grouped, Standings
from fedminimax.tasks.groups import Classes, ColumnValues
from fedminimax.tasks.scoring import as_rows, default_positive, logit
from fedminimax.tasks.task import Batch, Evaluation, Losses, LossScale, Point
from fedminimax.utils.text import counted, quoted, some

BUDGET, ALL = "false_positive_rate", "(all)"
# Each rate, and the sides of the label that it is taken over.
RATES = {"true_positive_rate": (True,), "false_positive_rate": (False,), "positive_rate": (False, True)}
LIMITED = {
    "equal_opportunity": ["true_positive_rate"],
    "equalised_odds": ["true_positive_rate", "false_positive_rate"],
    "demographic_parity": ["positive_rate"],
    BUDGET: ["false_positive_rate"],
}
# In a round, λ moves by about this times its violation.
PACE = 0.15
# A rate over fewer training rows is mostly chance, and is left free.
FEWEST_ROWS = 20


class Constrained(Grouped):
    settings = (*Classify.settings, "dual_lr", "constraint", "protected", "slack")
    loss_names = ("cross_entropy",)
    directions: Mapping[str, str] = {"violation": "min", "recall": "max"}
    accuracy_is_second = may_stop_early = False

    def __init__(self, config: Config, dataset: Dataset) -> None:
        self.is_budget = config.constraint == BUDGET
        if not (self.is_budget or dataset.subgroups):
            raise InputError(f"--constraint {config.constraint} needs groups. Name a table's column with --protected.")
        super().__init__(config, dataset)
        if self.is_positive is None:
            raise InputError("--task constrained needs one label with two sides. Name the --positive ones.")
        self.limit = config.max_fpr or config.slack if self.is_budget else config.slack
        # For each of `groups`, its group and whether it is positive. Rows too rare to be named are in neither.
        self.cells: dict[str, tuple[str, bool]] = {}
        if dataset.subgroups:
            from fedminimax.data.tabular.labels import classes_of  # It imports polars.

            self.groups = ColumnValues(dataset.subgroups, dataset.subgroup_sizes())
            for name in dataset.subgroups:
                group, _, label = name.partition(CELL)
                if label and (place := classes_of([label], dataset.classes, True)[0]) is not None:
                    self.cells[name] = (group, bool(self.is_positive[place]))
        else:
            self.groups = Classes(dataset, self.target_of)
            self.cells = {name: (ALL, bool(side)) for side, name in enumerate(self.groups.names)}

    def defaults(self, config: Config, dataset: Dataset) -> dict[str, Any]:
        has_two = len(dataset.classes) == 2 and not (config.positive or dataset.multilabel)
        return super().defaults(config, dataset) | ({"positive": default_positive(dataset)} if has_two else {})

    def meet(self, partition: Partition) -> None:
        super().meet(partition)
        names, sizes = self.groups.names, self.groups.sizes

        def members(rate: str, group: str) -> np.ndarray:
            cells = (self.cells.get(name, ("", None)) for name in names)
            return np.array([side in RATES[rate] and group in (ALL, own) for own, side in cells])

        def share(rate: str, group: str) -> np.ndarray:
            """What a called row of each cell adds to the rate, in a mean over all rows."""
            return members(rate, group) * sizes.sum() / max(1, sizes[members(rate, group)].sum())

        groups = [ALL] if self.is_budget else sorted({group for group, _ in self.cells.values()})
        wanted = [(rate, group) for rate in LIMITED[self.config.constraint] for group in groups]
        self.limited = [pair for pair in wanted if sizes[members(*pair)].sum() >= FEWEST_ROWS]
        if not self.limited or (len(groups) < 2 and not self.is_budget):
            raise OneClassError(
                f"no two groups have {FEWEST_ROWS} training rows to take a rate over. Check --protected."
            )
        if free := dict.fromkeys(quoted(group) for _, group in sorted({*wanted} - {*self.limited})):
            self.warnings.append(f"too few training rows give a rate of {some(free)}, so that rate is not limited.")
        rows = [share(rate, group) - (not self.is_budget) * share(rate, ALL) for rate, group in self.limited]
        self.coefficients = torch.tensor(np.stack(rows, 1), dtype=torch.float32, device=self.device)
        self.for_recall = torch.tensor(share("true_positive_rate", ALL), dtype=torch.float32, device=self.device)
        self.multipliers = nn.Parameter(torch.zeros(len(self.limited)))
        self.dual = {"multipliers": self.multipliers}
        if self.is_budget:  # At λ = 1 the two sides weigh alike, as they do in its loss.
            self.loss_scale = LossScale(2 * math.log(2), 2 * math.log(2))
        self.summary += f"; {self.config.constraint} within {self.limit:g}: {counted(len(self.limited), 'limit')}"

    def dual_rate(self, primal_rate: float) -> float:
        return PACE / usual_steps(self.config)

    def losses(self, point: Point, batch: Batch) -> Losses:
        outputs, multipliers = as_rows(point.run("network", batch.inputs), batch.labels), point["multipliers"][:, None]
        scores, cells = logit(outputs), self.groups.of_batch(batch)
        alike = self.as_in_the_pool(torch.ones_like(scores), batch)
        parts = alike.unsqueeze(-1) * self.coefficients[cells].to(scores.dtype)
        violations = (multipliers * parts).sum(-1) * (scores > 0)
        if self.is_budget:  # Here λ is the logarithm of the multiplier, which spans orders of magnitude.
            of_negatives = (multipliers.exp() * parts).sum(-1) * softplus(scores)
            primal = alike * self.for_recall[cells] * softplus(-scores) + of_negatives
            return Losses(primal, multipliers.sum(-1) - violations / self.limit)
        primal = self.loss(outputs, self.target_of[batch.labels]) + (multipliers * parts).sum(-1) * scores.sigmoid()
        return Losses(primal, self.limit * multipliers.abs().sum(-1) - violations)

    def metrics_of_groups(self, standings: Standings) -> dict[str, float]:
        counts = self._counts(standings)
        rates = {pair: called / rows for pair, (called, rows) in counts.items()}
        gaps = [
            abs(rates[rate, group] - (not self.is_budget) * rates[rate, ALL])
            for rate, group in self.limited
            if (rate, group) in rates
        ]
        found = {"violation": max(0.0, max(gaps) - self.limit) if gaps else math.nan}
        return found | ({"recall": rates.get(("true_positive_rate", ALL), math.nan)} if self.is_budget else {})

    def report_of_groups(self, standings: Standings) -> dict[str, Any]:
        groups: dict[str, dict[str, Any]] = defaultdict(dict)
        for (rate, group), (called, rows) in sorted(self._counts(standings).items()):
            groups[group][rate] = {"value": called / rows, "interval": wilson_interval(called, rows), "rows": rows}
        violation = self.metrics_of_groups(standings)["violation"]
        about = {
            "kind": self.config.constraint,
            "limit": self.limit,
            "violation": None if math.isnan(violation) else violation,
        }
        return {"constraint": about | {"groups": dict(groups)}}

    def merit(self, evaluation: Evaluation) -> float:
        """The validation rows show a violation only roughly, so a small one does not rule a model out."""
        gain, violation = (evaluation.metrics.get(name, math.nan) for name in (self._gain, "val_violation"))
        return gain - (10 if self.is_budget else 2) * (0 if math.isnan(violation) else violation)

    @property
    def _gain(self) -> str:
        return "val_recall" if self.is_budget else "val_accuracy"

    def decision_from(self, validation: BinaryScores) -> Decision | None:
        """The limits hold for the calls at a logit of 0, so calibration must not move the threshold."""
        fitted = validation.fitted()
        return fitted and fitted._replace(threshold=float(fitted.probability(np.zeros(1))[0]))

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        """A limit may well cost more accuracy than the model has over the commonest class."""
        return shortfalls.against_chance(report) if "test" in report else ""

    def _counts(self, standings: Standings) -> dict[tuple[str, str], list[int]]:
        """For each rate and group, the rows that are called positive, and all of them."""
        counts: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0])
        for name, (accuracy, rows) in standings.items():
            if name in self.cells and rows:
                group, side = self.cells[name]
                for pair in ((rate, whose) for rate in RATES if side in RATES[rate] for whose in {group, ALL}):
                    counts[pair][0] += round(rows * (accuracy if side else 1 - accuracy))
                    counts[pair][1] += rows
        return dict(counts)
