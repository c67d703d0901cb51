"""A classifier under limits on its rates (Cotter et al., JMLR 2019).

    min over the network, max over λ:  loss + Σⱼ λⱼ·cⱼ − slack·|λⱼ|

cⱼ is one group's rate less that of all, among the positives, the negatives or all rows. With the pooled counts of each
group's labels it is a sum over rows, so a client may hold one group. The network descends it with the sigmoid for its
call, while λ ascends calls that are all but sharp. One signed λⱼ stands for both sides of a limit, so nothing is
projected: clients that hold one group would each clip it differently.

Under a budget of alerts, c is the false-positive rate less its limit, and the loss is that of the positives alone.

Every model that is evaluated or saved has first been corrected, so that it keeps its limits on the training rows.
"""

import math
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from fedminimax.config import Config
from fedminimax.config.aggregation import is_robust
from fedminimax.config.step_counts import usual_steps
from fedminimax.data import Dataset, Partition, Samples
from fedminimax.data.dataset import CELL, Indices
from fedminimax.errors import InputError, OneClassError
from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.metrics.binary import Decision, wilson_interval
from fedminimax.metrics.clustered import rate_interval
from fedminimax.models.last_layer import last_dense_layer
from fedminimax.tasks import shortfalls
from fedminimax.tasks.classify import Classify
from fedminimax.tasks.grouped import Grouped, Standings
from fedminimax.tasks.groups import Classes, ColumnValues
from fedminimax.tasks.limits import reporting
from fedminimax.tasks.limits.correction import Correction, Tally
from fedminimax.tasks.limits.counting import LastLayer, TrainingRows, blank_sums
from fedminimax.tasks.limits.rates import (
    ALL,
    BUDGET,
    FALSE_ALERTS,
    FEWEST_ROWS,
    RECALL,
    SIDES,
    Cell,
    Floats,
    Limits,
    Rate,
    membership,
)
from fedminimax.tasks.limits.reporting import Calls
from fedminimax.tasks.scoring import as_rows, default_positive, logit
from fedminimax.tasks.task import Batch, Evaluation, Losses, LossScale, Point, TrainingSums
from fedminimax.utils.text import counted, some

# In a round, λ moves by about this times its violation.
PACE = 0.15
# A budget's violation is taken relative to its limit, or to this where that is less, lest one round overflow e^λ.
SMALLEST_SCALE = 0.01
# λ ascends calls that are blurred over this range of scores. A masked sum of exact counts could be solved for a site's.
WIDTH_OF_A_CALL = 0.05
# In choosing a model. Accuracy alone is flat where positives are rare, and the loss alone favours calling no row.
WEIGHT_OF_LOSS = 0.25


class Constrained(Grouped):
    settings = (*Classify.settings, "dual_lr", "constraint", "protected", "slack")
    loss_names = ("cross_entropy",)
    directions: Mapping[str, str] = {"violation": "min", "recall": "max"}
    accuracy_is_second = may_stop_early = False
    statistics = ("the rows of each group and label", "the threshold that keeps the limits")

    def __init__(self, config: Config, dataset: Dataset) -> None:
        if not (config.constraint == BUDGET or dataset.subgroups):
            raise InputError(f"--constraint {config.constraint} needs groups. Name a table's column with --protected.")
        super().__init__(config, dataset)
        if self.is_positive is None:
            raise InputError("--task constrained needs one label with two sides. Name the --positive ones.")
        self._sides: list[bool] = self.is_positive.tolist()
        # The cell of each of `groups`.
        self.cells: dict[str, Cell]
        if dataset.subgroups:
            self.groups = ColumnValues(dataset.subgroups, dataset.subgroup_sizes())
            self.cells = {name: self._cell_named(name) for name in dataset.subgroups}
        else:
            self.groups = Classes(dataset, self.target_of)
            self.cells = {name: Cell((), bool(side)) for side, name in enumerate(self.groups.names)}
        self.limits = Limits(config.constraint, config.slack, config.max_fpr, [*self.cells.values()], self.groups.sizes)
        nothing = np.zeros(len(self.limits.counted), np.int64)
        self.correction = _as_tensors(Tally(0, nothing, nothing, 0))

    def defaults(self, config: Config, dataset: Dataset) -> dict[str, Any]:
        has_two = len(dataset.classes) == 2 and not (config.positive or dataset.multilabel)
        return super().defaults(config, dataset) | ({"positive": default_positive(dataset)} if has_two else {})

    def meet(self, partition: Partition) -> None:
        super().meet(partition)
        limits = self.limits
        if limits.is_budget:
            rows = [self._shares(FALSE_ALERTS)]
            # At λ = 1 the two sides weigh alike, as they do in its loss.
            self.loss_scale = LossScale(2 * math.log(2), 2 * math.log(2))
        elif limits.of_groups and len({cell.groups for cell in self.cells.values()} - {()}) > 1:
            rows = [self._shares(rate) - self._shares(rate.overall) for rate in limits.of_groups]
        else:
            raise OneClassError(
                f"no two groups have {FEWEST_ROWS} training rows to take a rate over. Check --protected."
            )
        if limits.free:
            free = some(rate.describe() for rate in limits.free)
            self.warnings.append(f"a rate over fewer than {FEWEST_ROWS} training rows is not limited: {free}.")
        self.coefficients = torch.tensor(np.stack(rows, 1), dtype=torch.float32, device=self.device)
        self.for_recall = torch.tensor(self._shares(RECALL), dtype=torch.float32, device=self.device)
        self.multipliers = nn.Parameter(torch.zeros(len(rows)))
        self.dual = {"multipliers": self.multipliers}
        self.summary += f"; {limits.constraint} within {limits.slack:g}: {counted(len(limits.bounds), 'limit')}"

    def dual_rate(self, primal_rate: float) -> float:
        return PACE / usual_steps(self.config)

    def losses(self, point: Point, batch: Batch) -> Losses:
        outputs, multipliers = as_rows(point.run("network", batch.inputs), batch.labels), point["multipliers"][:, None]
        scores, cells, slack = logit(outputs), self.groups.of_batch(batch), self.limits.slack
        alike = self.as_in_the_pool(torch.ones_like(scores), batch)
        parts = alike.unsqueeze(-1) * self.coefficients[cells].to(scores.dtype)
        violations = (multipliers * parts).sum(-1) * (scores / WIDTH_OF_A_CALL).sigmoid()
        if self.limits.is_budget:  # Here λ is the logarithm of the multiplier, which spans orders of magnitude.
            of_negatives = (multipliers.exp() * parts).sum(-1) * softplus(scores)
            primal = alike * self.for_recall[cells] * softplus(-scores) + of_negatives
            return Losses(primal, multipliers.sum(-1) - violations / max(slack, SMALLEST_SCALE))
        primal = self.loss(outputs, self.target_of[batch.labels]) + (multipliers * parts).sum(-1) * scores.sigmoid()
        return Losses(primal, slack * multipliers.abs().sum(-1) - violations)

    def correct(self, sums: TrainingSums) -> None:
        self.correction = _as_tensors(Correction(self.limits, self._last_layer, sums).apply())

    def training_sums(self, question: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.dataset.train.is_remote:
            return blank_sums(question, len(self.limits.counted), self._last_layer)
        return self._training_rows.sums(question)

    @property
    def cut(self) -> float:
        """A row is called positive where its score is above this."""
        return float(self.correction["cut"])

    def is_right(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (logit(outputs) > self.cut) == self.target_of[labels]

    def measure(self, outputs: Tensor, samples: Samples) -> dict[str, float]:
        """The loss is taken about the threshold, so that it shows what moving that has cost."""
        loss = self.loss(logit(outputs)[:, None] - self.cut, self.target_of[samples.labels]).mean().item()
        return super().measure(outputs, samples) | {"test_loss": loss}

    def metrics_of_groups(self, standings: Standings) -> dict[str, float]:
        counts = self._counts(standings)
        found = {"violation": reporting.violation(self.limits, counts)}
        if self.limits.is_budget:
            found["recall"] = counts[RECALL].value if RECALL in counts else math.nan
        return found

    def report_of_groups(self, standings: Standings) -> dict[str, Any]:
        test = self._counts(standings)

        def interval(rate: Rate) -> reporting.Interval:
            if not self.config.group_column:
                return wilson_interval(*test[rate])
            return None if self.dataset.test.is_remote else self._interval_by_patients(rate)

        return {"constraint": reporting.section(self.limits, self._training_counts(), test, interval)}

    def own_merit(self, evaluation: Evaluation) -> float:
        """Every model keeps its limits, so only its quality counts."""
        metrics = evaluation.metrics
        if not self.limits.is_budget:
            return metrics.get("val_accuracy", math.nan) - WEIGHT_OF_LOSS * metrics.get("val_loss", math.nan)
        # A model that has learnt its training negatives by heart would win recall by false alerts on new rows.
        return metrics.get("val_recall", math.nan) - 10 * np.nan_to_num(metrics.get("val_violation", 0))

    def decision_from(self, validation: BinaryScores) -> Decision | None:
        """The limits hold for the calls at the cut, so calibration must not move the threshold."""
        fitted = validation.fitted()
        return fitted and self._at_the_cut(fitted)

    @property
    def uncalibrated(self) -> Decision:  # type: ignore[override]
        return self._at_the_cut(Decision())

    def report_of(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        return super().report_of(*arguments, **options) | {"threshold_by": "limits"}

    def facts_of(self, decisions: list[Decision | None]) -> dict[str, Any]:
        """The threshold is saved even without validation rows, since the limits hold for no other."""
        return super().facts_of([decisions[0] or self.uncalibrated])

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        """A limit may well cost more accuracy than the model has over the commonest class."""
        if not (self.limits.is_budget or self.limits.compares_groups):
            return "no two groups could be compared, so nothing was limited. Check --protected and --constraint"
        sides = [calls for rate, calls in self._training_counts().items() if rate in (RECALL, FALSE_ALERTS)]
        called, rows = sum(side.called for side in sides), sum(side.rows for side in sides)
        if rows and called in (0, rows):
            flag = "--max-fpr" if self.limits.is_budget and self.config.max_fpr else "--slack"
            return f"it keeps its limits only by calling {'every' if called else 'no'} row. Raise --rounds or {flag}"
        return shortfalls.against_chance(report) if "test" in report else ""

    def _cell_named(self, name: str) -> Cell:
        from fedminimax.data.tabular.labels import classes_of  # It imports polars.

        *groups, label = name.split(CELL)
        place = classes_of([label], self.dataset.classes, True)[0] if groups else None
        return Cell((), None) if place is None else Cell(tuple(groups), self._sides[place])

    def _shares(self, rate: Rate) -> Floats:
        """Return what a called row of each cell adds to the rate, in a mean over all rows."""
        (members,), sizes = membership([rate], [*self.cells.values()]), self.groups.sizes
        return members * sizes.sum() / max(1, members @ sizes)

    def _cells_in(self, samples: Samples) -> tuple[list[Cell], Indices]:
        """Return the cells, and each row's place among them. A site's are exact, also those that it has not named."""
        if samples.subgroup_names is not None:
            names, places = np.unique(samples.subgroup_names, return_inverse=True)
            return list(map(self._cell_named, names.tolist())), places
        of_rows = samples.subgroups if self.dataset.subgroups else self.target_of[samples.labels]
        assert of_rows is not None
        return [*self.cells.values()], of_rows.cpu().numpy()

    @cached_property
    def _last_layer(self) -> LastLayer | None:
        """None where it may not move: exact sums would be outside ε, and a hostile site's outside the defence."""
        config = self.config
        if self.limits.is_budget or config.dp != "none" or is_robust(config) or config.filter != "none":
            return None
        layer = last_dense_layer(self.model, self.dataset.train.probes().inputs(slice(None)), logit)
        return LastLayer(layer) if layer and layer.out_features <= 2 else None

    @cached_property
    def _training_rows(self) -> TrainingRows:
        train, rates, fewest = self.dataset.train, self.limits.counted, self.config.fewest_rows
        cells = self._cells_in(train)
        return TrainingRows(self.model, self._last_layer, train, cells, rates, fewest, self.communicator)

    def _at_the_cut(self, decision: Decision) -> Decision:
        return decision._replace(threshold=float(decision.probability(np.array([self.cut]))[0]))

    def _training_counts(self) -> dict[Rate, Calls]:
        found = map(Calls, self.correction["calls"].tolist(), self.correction["rows"].tolist())
        return {rate: calls for rate, calls in zip(self.limits.counted, found, strict=True) if calls.rows}

    def _counts(self, standings: Standings) -> dict[Rate, Calls]:
        called, rows = Counter[Rate](), Counter[Rate]()
        for name, standing in standings.items():
            cell, size = self.cells[name], standing.rows or 0
            for rate in (Rate(kind, group) for kind in SIDES for group in (ALL, *cell.groups)):
                if size and rate.covers(cell):
                    called[rate] += round(size * (standing.accuracy if cell.is_positive else 1 - standing.accuracy))
                    rows[rate] += size
        return {rate: Calls(called[rate], rows[rate]) for rate in rows}

    def _interval_by_patients(self, rate: Rate) -> reporting.Interval:
        test = self.dataset.test
        cells, places = self._cells_in(test)
        (scores,), among = self.scores(test), membership([rate], cells)[0, places] == 1
        return rate_interval(scores.logits[among] > self.cut, scores.of(among).groups)


def _as_tensors(tally: Tally) -> dict[str, Tensor]:
    rows, calls = (torch.tensor(counts, dtype=torch.int64) for counts in (tally.rows, tally.calls))
    return {"cut": torch.tensor(tally.cut, dtype=torch.float64), "rows": rows, "calls": calls}
