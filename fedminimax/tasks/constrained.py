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
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from fedminimax.config import Config
from fedminimax.config.aggregation import is_robust
from fedminimax.config.constraints import BUDGET, FEWEST_ROWS
from fedminimax.config.data_kinds import AT_SITES
from fedminimax.config.step_counts import usual_steps
from fedminimax.data import Dataset, Partition
from fedminimax.data.needs import Columns, RowNeeds
from fedminimax.errors import InputError, OneClassError
from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.metrics.binary import Decision, wilson_interval
from fedminimax.metrics.clustered import rate_interval
from fedminimax.models.last_layer import last_dense_layer
from fedminimax.statistics.groups import GroupAccuracies, Standings
from fedminimax.statistics.statistic import HeldOut, Measured
from fedminimax.tasks import shortfalls
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.classify import Classify
from fedminimax.tasks.grouped import GROUPS, Grouped
from fedminimax.tasks.groups import Classes, ColumnValues
from fedminimax.tasks.limits import reporting
from fedminimax.tasks.limits.cells import Cells
from fedminimax.tasks.limits.correction import Correction, Tally
from fedminimax.tasks.limits.counting import TrainingRows, blank_sums
from fedminimax.tasks.limits.features import LastLayer, directions_hidden_by
from fedminimax.tasks.limits.rates import ALL, FALSE_ALERTS, RECALL, Floats, Limits, Rate, membership
from fedminimax.tasks.limits.reporting import Calls
from fedminimax.tasks.scoring import as_rows, default_positive, logit
from fedminimax.tasks.task import Evaluation, Losses, LossScale, Point, TrainingSums
from fedminimax.tasks.two_classes import SCORES
from fedminimax.utils.text import counted, some

# In a round, λ moves by about this times its violation.
PACE = 0.15
# A budget's violation is taken relative to its limit, or to this where that is less, since the limit may be 0.
SMALLEST_SCALE = 0.01
# Beyond this, the positives weigh less and the negatives no more. The optimum is the same, and the loss stays bounded.
LARGEST_MULTIPLIER = 10
# λ ascends calls that are blurred over this range of scores. A masked sum of exact counts could be solved for a site's.
WIDTH_OF_A_CALL = 0.05
# In choosing a model. Accuracy alone is flat where positives are rare, and the loss alone favours calling no row.
WEIGHT_OF_LOSS = 0.25
# A model falls short if it gives one of its answers to less than this share of the rows that should have it.
IDLE_SHARE = 0.1


class Constrained(Grouped):
    settings = (*Classify.settings, "dual_lr", "constraint", "protected", "slack")
    loss_names = ("cross_entropy",)
    directions: Mapping[str, str] = {"violation": "min", "recall": "max"}
    accuracy_is_second = may_stop_early = False
    statistics = ("the rows of each group and label", "the threshold that keeps the limits")

    @classmethod
    def row_needs(cls, config: Config) -> RowNeeds:
        protected = Columns(config.protected, "--protected") if config.protected else None
        return replace(super().row_needs(config), has_sides=True, protected_columns=protected, client_sizes=True)

    @classmethod
    def describe_figures(cls, fewest_rows: int) -> list[str]:
        for_the_correction = (
            "of the training rows, how many of each side and of each known group lie above some thresholds, and sums "
            "of the last layer's inputs and of their products"
        )
        return [*super().describe_figures(fewest_rows), for_the_correction]

    def __init__(self, config: Config, dataset: Dataset) -> None:
        if not (config.constraint == BUDGET or dataset.subgroups):
            raise InputError(f"--constraint {config.constraint} needs groups. Name a table's column with --protected.")
        super().__init__(config, dataset)
        if self.is_positive is None:
            raise InputError("--task constrained needs one label with two sides. Name the --positive ones.")
        self.cells = Cells(dataset, self.is_positive.tolist())
        if dataset.subgroups:
            self.groups = ColumnValues(dataset.subgroups, dataset.subgroup_sizes())
        else:
            self.groups = Classes(dataset, self.target_of)
        # Those of the game. They go by the rows that sites have reported, and the correction by the exact ones.
        self.planned = Limits.of(config, self.cells.groups, self.cells.named, self.groups.sizes)
        nothing = np.zeros(len(self.planned.counted), np.int64)
        self.correction = _as_tensors(Tally(0, nothing, nothing, 0))

    def defaults(self, config: Config, dataset: Dataset) -> dict[str, Any]:
        has_two = len(dataset.classes) == 2 and not (config.positive or dataset.multilabel)
        return super().defaults(config, dataset) | ({"positive": default_positive(dataset)} if has_two else {})

    def meet(self, partition: Partition) -> None:
        super().meet(partition)
        is_at_sites = self.config.dataset in AT_SITES
        # The products of the features are a sum only if the third largest site has enough rows for its part.
        holders = np.sort(partition.sizes)[-3:] if is_at_sites else [len(self.dataset.train)]
        self._most_directions = directions_hidden_by(int(holders[0]), self.config.fewest_rows)
        limits = self.planned
        if limits.is_budget:
            rows = [self._shares(FALSE_ALERTS)]
            # At λ = 1 the two sides weigh alike, as they do in its loss.
            self.loss_scale = LossScale(2 * math.log(2), 2 * math.log(2))
        elif (limits.of_groups or is_at_sites) and max(map(len, self.cells.columns), default=0) > 1:
            rows = [self._shares(rate) - self._shares(rate.overall) for rate in limits.of_groups]
            # Where sites have reported too few rows of every group, the correction alone keeps the limits.
            rows = rows or [np.zeros(len(self.cells.named))]
        else:
            raise OneClassError(
                f"no two groups have {FEWEST_ROWS} training rows to take a rate over. Check --protected."
            )
        if limits.free and not self.dataset.train.is_remote:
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
        scores, cells, slack = logit(outputs), self.groups.of_batch(batch), self.planned.slack
        alike = self.as_in_the_pool(torch.ones_like(scores), batch)
        parts = alike.unsqueeze(-1) * self.coefficients[cells].to(scores.dtype)
        violations = (multipliers * parts).sum(-1) * (scores / WIDTH_OF_A_CALL).sigmoid()
        if self.planned.is_budget:  # Here λ is the logarithm of the multiplier, which spans orders of magnitude.
            beyond = (multipliers - math.log(LARGEST_MULTIPLIER)).relu()
            of_negatives = ((multipliers - beyond).exp() * parts).sum(-1) * softplus(scores)
            primal = (-beyond).exp().sum(-1) * alike * self.for_recall[cells] * softplus(-scores) + of_negatives
            return Losses(primal, multipliers.sum(-1) - violations / max(slack, SMALLEST_SCALE))
        primal = self.loss(outputs, self.target_of[batch.labels]) + (multipliers * parts).sum(-1) * scores.sigmoid()
        return Losses(primal, slack * multipliers.abs().sum(-1) - violations)

    def correct(self, sums: TrainingSums) -> None:
        rows = sums({"cuts": torch.zeros(1, dtype=torch.float64)})["rows"].tolist()
        tally = Correction(self.planned.with_rows(rows), sums, self._last_layer, self._most_directions).apply()
        # The counts are saved with the model, so none of a group may rest on a few rows.
        fewest = min(self.config.fewest_rows, FEWEST_ROWS)
        is_told = (tally.rows >= fewest) | [rate.group == ALL for rate in self.planned.counted]
        self.correction = _as_tensors(replace(tally, rows=tally.rows * is_told, calls=tally.calls * is_told))

    def training_sums(self, question: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.dataset.train.is_remote:
            return blank_sums(question, len(self.planned.counted), self._last_layer)
        return self._training_rows.sums(question)

    @property
    def limits(self) -> Limits:
        """Those that the model has been held to."""
        rows = self.correction["rows"]
        return self.planned.with_rows(rows.tolist()) if rows.any() else self.planned

    @property
    def cut(self) -> float:
        """A row is called positive where its score is above this."""
        return float(self.correction["cut"])

    def is_right(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (logit(outputs) > self.cut) == targets

    def held_out_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss is taken about the threshold, so that it shows what moving that has cost."""
        return self.loss(logit(outputs)[:, None] - self.cut, targets)

    def statistic_of_groups(self) -> GroupAccuracies:
        cells = self.cells
        return GroupAccuracies(list(cells.halves), lambda rows: cells.standings(rows.samples, self.hits(rows)))

    def metrics_of_groups(self, standings: Standings) -> dict[str, float]:
        counts = self.cells.counts(standings)
        found = {"violation": reporting.violation(self.limits, counts)}
        if self.limits.max_fpr is not None:
            found["recall"] = counts[RECALL].value if RECALL in counts else math.nan
        return found

    def report_of_groups(self, test: Measured) -> dict[str, Any]:
        counts, (scores,) = self.cells.counts(test.values[GROUPS]), test.values[SCORES]

        def interval(rate: Rate) -> reporting.Interval:
            if not self.config.group_column:
                return wilson_interval(*counts[rate])
            return None if scores.groups is None else self._interval_by_patients(rate, scores)

        section = reporting.section(self.limits, self._training_counts(), counts, interval)
        if self.config.dataset in AT_SITES and not self.planned.is_budget:
            section["has_unnamed_groups"] = not self.cells.columns or bool(
                self.cells.rows_left_out(self._training_counts())
            )
            section["test_rows_left_out"] = self.cells.rows_left_out(counts)
        return {"constraint": section}

    def merit(self, evaluation: Evaluation) -> float:
        """The groups' limits may leave a model far less recall than its ranking would have at the budget."""
        merit = super().merit(evaluation)
        if self._is_budget_beside_groups and self.config.choose_by == "task":
            return float(np.minimum(merit, evaluation.metrics.get("val_recall", math.nan)))
        return merit

    def own_merit(self, evaluation: Evaluation) -> float:
        """Every model keeps its limits, so only its quality counts."""
        metrics = evaluation.metrics
        if not self.planned.is_budget:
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

    def report_of(self, held_out: HeldOut, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        report: dict[str, Any] = super().report_of(held_out, decisions) | {"threshold_by": "limits"}
        if self._is_budget_beside_groups:  # That recall is at a threshold where the groups' limits do not hold.
            del report["test"]["max_fpr"], report["test"]["recall_at_fpr"]
        return report

    def facts_of(self, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        """The threshold is saved even without validation rows, since the limits hold for no other."""
        return super().facts_of([decisions[0] or self.uncalibrated])

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        """A limit may well cost more accuracy than the model has over the commonest class."""
        if self.limits.limit_nothing:
            return "no two groups could be compared, so nothing was limited. Check --protected and --constraint"
        if how := self._how_idle():
            return f"{how}. In a new run, {self._remedy()}"
        return shortfalls.against_chance(report) if "test" in report else ""

    @property
    def _is_budget_beside_groups(self) -> bool:
        return bool(self.config.max_fpr) and not self.planned.is_budget

    def _how_idle(self) -> str:
        """Say how the model keeps its limits by giving nearly all rows one answer, if it does."""
        counts = self._training_counts()
        if not counts.keys() >= {RECALL, FALSE_ALERTS}:
            return ""
        positives, negatives = counts[RECALL], counts[FALSE_ALERTS]
        called, rows = positives.called + negatives.called, positives.rows + negatives.rows
        if called in (0, rows):
            return f"it calls {'every' if called else 'no'} training row positive"
        if self.planned.is_budget:
            return ""
        # A sound model calls about as many rows as are positive, or as its budget allows.
        usual = min(positives.rows, self.config.max_fpr * negatives.rows or math.inf)
        if called < IDLE_SHARE * usual or rows - called < IDLE_SHARE * negatives.rows:
            return f"it calls {called:,} of the {rows:,} training rows positive, and {positives.rows:,} are"
        return ""

    def _remedy(self) -> str:
        if self.planned.is_budget:
            return f"give {'--max-fpr' if self.config.max_fpr else '--slack'} a value further from 0 and 1"
        if self.config.max_fpr or not self.config.slack:
            return "raise --slack, or protect fewer groups"
        return "give --max-fpr 0.05 if positives are rare, which calls the likeliest rows, or else raise --slack"

    def _shares(self, rate: Rate) -> Floats:
        """Return what a called row of each cell adds to the rate, in a mean over all rows."""
        (members,), sizes = membership([rate], self.cells.named), self.groups.sizes
        return members * sizes.sum() / max(1, members @ sizes)

    @cached_property
    def _last_layer(self) -> LastLayer | None:
        """None where it may not move: exact sums would be outside ε, and a hostile site's outside the defence."""
        config = self.config
        if self.planned.is_budget or config.dp != "none" or is_robust(config) or config.filter != "none":
            return None
        layer = last_dense_layer(self.model, self.trial_rows().inputs(slice(0, 2)), logit)
        return LastLayer(layer) if layer and layer.out_features <= 2 else None

    @cached_property
    def _training_rows(self) -> TrainingRows:
        train, fewest = self.dataset.train, self.config.fewest_rows
        cells = self.cells.of(train)
        return TrainingRows(self.model, self._last_layer, train, cells, self.planned, fewest, self.communicator)

    def _at_the_cut(self, decision: Decision) -> Decision:
        return decision._replace(threshold=float(decision.probability(np.array([self.cut]))[0]))

    def _training_counts(self) -> dict[Rate, Calls]:
        found = map(Calls, self.correction["calls"].tolist(), self.correction["rows"].tolist())
        return {rate: calls for rate, calls in zip(self.planned.counted, found, strict=True) if calls.rows}

    def _interval_by_patients(self, rate: Rate, scores: BinaryScores) -> reporting.Interval:
        cells, places = self.cells.of(self.dataset.test)
        among = membership([rate], cells)[0, places] == 1
        return rate_interval(scores.logits[among] > self.cut, scores.of(among).groups)


def _as_tensors(tally: Tally) -> dict[str, Tensor]:
    rows, calls = (torch.tensor(counts, dtype=torch.int64) for counts in (tally.rows, tally.calls))
    return {"cut": torch.tensor(tally.cut, dtype=torch.float64), "rows": rows, "calls": calls}
