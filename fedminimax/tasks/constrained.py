"""A classifier under limits on its rates (Cotter et al., JMLR 2019).

    min over the network, max over λ:  loss + Σⱼ λⱼ·cⱼ − slack·|λⱼ|

cⱼ is one group's rate less that of all, among the positives, the negatives or all rows. With the pooled counts of each
group's labels it is a sum over rows, so a client may hold one group. The network descends it with the sigmoid for its
call, while λ ascends calls that are all but sharp. One signed λⱼ stands for both sides of a limit, so nothing is
projected: clients that hold one group would each clip it differently.

Where each row's field is clipped, a term in its loss changes little but the field's length, which is then cut off. So
the network descends the plain loss, and λ weighs each clipped row by what an error on it costs (Agarwal et al., 2018).
Where that cost is negative, the row is trained towards the other label.

Under a budget of alerts, c is the false-positive rate less its limit, and the loss is that of the positives alone.

Every model that is evaluated or saved has first been corrected, so that it keeps its limits on the training rows.
Where those rows give only noisy counts, they choose the last model's threshold, and its weights stay as they are.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

from fedminimax.config import Config
from fedminimax.config.constraints import BUDGET, FEWEST_ROWS
from fedminimax.config.step_counts import usual_steps
from fedminimax.data import Dataset, Partition
from fedminimax.data.needs import Columns, RowNeeds
from fedminimax.errors import InputError
from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.metrics.binary import Decision
from fedminimax.metrics.clustered import rate_interval
from fedminimax.statistics.groups import GroupAccuracies, Standings
from fedminimax.statistics.statistic import Floats, HeldOut, Measured
from fedminimax.statistics.thresholds import CountsAbove
from fedminimax.tasks import shortfalls
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.classify import Classify
from fedminimax.tasks.disclosure import Disclosure
from fedminimax.tasks.grouped import GROUPS, Grouped
from fedminimax.tasks.groups import Classes, ColumnValues, TooFewGroupsError
from fedminimax.tasks.limits import reporting
from fedminimax.tasks.limits.cells import Cells
from fedminimax.tasks.limits.correction import WithinLimits
from fedminimax.tasks.limits.counting import Total
from fedminimax.tasks.limits.rates import FALSE_ALERTS, RECALL, Limits, Rate, membership
from fedminimax.tasks.scoring import as_rows, logit
from fedminimax.tasks.task import Clipping, Evaluation, Losses, LossScale, Point
from fedminimax.tasks.two_classes import SCORES
from fedminimax.utils.text import counted, some

# In a round, λ moves by about this times its violation.
PACE = 0.15
# Weights on rows change few calls until some cost is negative, so λ has further to go where it weighs them.
PACE_OF_WEIGHTS = 0.45
# A budget's violation is taken relative to its limit, or to this where that is less, since the limit may be 0.
SMALLEST_SCALE = 0.01
# Beyond this, the positives weigh less and the negatives no more. The optimum is the same, and the loss stays bounded.
LARGEST_MULTIPLIER = 10
# λ ascends calls that are blurred over this range of scores. A masked sum of exact counts could be solved for a site's.
WIDTH_OF_A_CALL = 0.05
# In choosing a model. Accuracy alone is flat where positives are rare, and the loss alone favours calling no row.
WEIGHT_OF_LOSS = 0.25
# Where rows are clipped, a multiplier of 1 changes a row's cost by up to this. It is the same for a small group as for
# a large one, since a small group's multiplier has the more noise.
GAIN = 2
# No row's cost counts for more than this, since the others would drown in the noise.
HIGHEST_COST = 2
# The noise then makes the game swing about its aim, which is therefore only this share of the groups' slack.
CAUTIOUS_AIM = 0.5
# A threshold that calls no row may lie any way out. It adds no more than this to a loss, or that would seem to blow up.
FARTHEST_CUT = 100


class Constrained(Grouped):
    settings = (*Classify.settings, "dual_lr", "constraint", "protected", "slack")
    loss_names = ("cross_entropy",)
    directions: Mapping[str, str] = {"violation": "min", "recall": "max"}
    accuracy_is_second = False
    correction: WithinLimits

    @classmethod
    def row_needs(cls, config: Config) -> RowNeeds:
        protected = Columns(config.protected, "--protected") if config.protected else None
        needs = super().row_needs(config)
        return replace(needs, has_sides=True, protected_columns=protected, client_sizes=True, for_correction=True)

    @classmethod
    def disclosure(cls, config: Config) -> Disclosure:
        return replace(super().disclosure(config), training=(CountsAbove, Total))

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
        self.correction = WithinLimits(self, self.planned, self.cells)

    def meet(self, partition: Partition) -> None:
        super().meet(partition)
        limits = self.planned
        if limits.is_budget:
            rows = [self._shares(FALSE_ALERTS)]
            # At λ = 1 the two sides weigh alike, as they do in its loss.
            self.loss_scale = LossScale(2 * math.log(2), 2 * math.log(2))
        else:
            rows = self._gaps()
        if limits.free and not self.dataset.train.is_remote:
            free = some(rate.describe() for rate in limits.free)
            self.warnings.append(f"a rate over fewer than {FEWEST_ROWS} training rows is not limited: {free}.")
        self.coefficients = torch.tensor(np.stack(rows, 1), dtype=torch.float32, device=self.device)
        self.for_recall = torch.tensor(self._shares(RECALL), dtype=torch.float32, device=self.device)
        self._is_positive_cell = torch.tensor([bool(cell.is_positive) for cell in self.cells.named], device=self.device)
        self.multipliers = nn.Parameter(torch.zeros(len(rows)))
        self.dual = {"multipliers": self.multipliers}
        self.summary += f"; {limits.constraint} within {limits.slack:g}"
        if not self._is_counted_anew:
            self.summary += f": {counted(len(limits.bounds), 'limit')}"

    def dual_rate(self, primal_rate: float) -> float:
        return (PACE_OF_WEIGHTS if self.correction.game_weighs_rows else PACE) / usual_steps(self.config)

    def losses(self, point: Point, batch: Batch) -> Losses:
        outputs, multipliers = as_rows(point.run("network", batch.inputs), batch.labels), point["multipliers"][:, None]
        scores, cells, slack = logit(outputs), self.groups.of_batch(batch), self._aim
        alike = self.as_in_the_pool(torch.ones_like(scores), batch)
        parts = alike.unsqueeze(-1) * self.coefficients[cells].to(scores.dtype)
        violations = (multipliers * parts).sum(-1) * (scores / WIDTH_OF_A_CALL).sigmoid()
        if self.planned.is_budget:  # Here λ is the logarithm of the multiplier, which spans orders of magnitude.
            beyond = (multipliers - math.log(LARGEST_MULTIPLIER)).relu()
            of_negatives = ((multipliers - beyond).exp() * parts).sum(-1) * softplus(scores)
            primal = (-beyond).exp().sum(-1) * alike * self.for_recall[cells] * softplus(-scores) + of_negatives
            return Losses(primal, multipliers.sum(-1) - violations / max(slack, SMALLEST_SCALE))
        targets = self.target_of[batch.labels]
        if self.correction.game_weighs_rows:
            error_pays = self._costs_of_errors(point["multipliers"]).gather(1, cells) < 0
            primal = self.loss(outputs, torch.where(error_pays, 1 - targets, targets))
        else:
            primal = self.loss(outputs, targets) + (multipliers * parts).sum(-1) * scores.sigmoid()
        return Losses(primal, slack * multipliers.abs().sum(-1) - violations)

    def under_clipping(self) -> Clipping:
        if self.planned.is_budget:
            return Clipping(self._bounds_on_violations())
        self.correction.game_weighs_rows = True
        return Clipping(self._bounds_on_violations(), self._weights_of_rows)

    def _weights_of_rows(self, dual: Tensor, batch: Batch) -> Tensor:
        costs = self._costs_of_errors(dual[:, : len(self.multipliers)]).abs().clamp(max=HIGHEST_COST)
        return costs.gather(1, self.groups.of_batch(batch))[:, 0] / costs.amax(1).clamp(min=1)

    def _costs_of_errors(self, multipliers: Tensor) -> Tensor:
        """Return what an error costs in each cell, as [clients, cells]. It is negative where the limits want one."""
        # Once a group's own rows are at the highest cost, a larger multiplier would only disturb the other rows.
        gains = (GAIN * multipliers).clamp(-1 - HIGHEST_COST, 1 + HIGHEST_COST)
        of_a_call = gains @ normalize(self.coefficients, math.inf, dim=0).T.to(multipliers.dtype)
        return 1 + torch.where(self._is_positive_cell, -of_a_call, of_a_call)

    @property
    def cut(self) -> float:
        return self.correction.cut

    def is_right(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (logit(outputs) > self.cut) == targets

    def held_out_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss is taken about the threshold, so that it shows what moving that has cost."""
        scores = logit(outputs)[:, None]
        reach = scores.abs() + FARTHEST_CUT
        return self.loss((scores - self.cut).clamp(-reach, reach), targets)

    def statistic_of_groups(self) -> GroupAccuracies:
        cells = self.cells
        return GroupAccuracies(
            list(cells.halves), lambda rows: cells.standings(rows.samples, self.hits(rows)), cells.overlap
        )

    def metrics_of_groups(self, standings: Standings) -> dict[str, float]:
        counts = self.cells.counts(standings)
        found = {"violation": reporting.violation(self.correction.limits, counts)}
        if self.correction.limits.max_fpr is not None:
            found["recall"] = counts[RECALL].value if RECALL in counts and counts[RECALL].is_clear else math.nan
        return found

    def report_of_groups(self, test: Measured) -> dict[str, Any]:
        counts, (scores,) = self.cells.counts(test.values[GROUPS]), test.values[SCORES]

        def interval(rate: Rate) -> reporting.Interval:
            if not self.config.group_column:
                return counts[rate].interval
            return None if scores.groups is None else self._interval_by_patients(rate, scores)

        section = reporting.section(self.correction.limits, self.correction.counts, counts, interval)
        if self.correction.limits.max_fpr is None:  # A budget of alerts moves the threshold on purpose.
            section |= reporting.cost_of_threshold(scores, self.cut)
        if self.correction.access.withholds_rare_counts and not self.planned.is_budget:
            rows_left_out = self.cells.rows_left_out(self.correction.counts)
            section["has_unnamed_groups"] = not self.cells.columns or bool(rows_left_out)
            section["test_rows_left_out"] = self.cells.rows_left_out(counts)
        return {"constraint": section}

    def merit(self, evaluation: Evaluation) -> float:
        """The groups' limits may leave a model far less recall than its ranking would have at the budget."""
        merit = super().merit(evaluation)
        if self._is_budget_beside_groups and self.config.choose_by == "task":
            return float(np.minimum(merit, evaluation.metrics.get("val_recall", math.nan)))
        return merit

    def own_merit(self, evaluation: Evaluation) -> float:
        """Where every model has been held to its limits, only its quality counts."""
        metrics = evaluation.metrics
        violation = float(np.nan_to_num(metrics.get("val_violation", 0)))
        if not self.planned.is_budget:
            quality = metrics.get("val_accuracy", math.nan) - WEIGHT_OF_LOSS * metrics.get("val_loss", math.nan)
            return quality if self.correction.access.counts_every_model else quality - 2 * violation
        # A model that has learnt its training negatives by heart would win recall by false alerts on new rows.
        return metrics.get("val_recall", math.nan) - 10 * violation

    @property
    def uncalibrated(self) -> Decision:  # type: ignore[override]
        return self.at_the_cut(Decision())

    def report_of(self, held_out: HeldOut, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        report: dict[str, Any] = super().report_of(held_out, decisions) | {"threshold_by": "limits"}
        if self._is_budget_beside_groups:  # That recall is at a threshold where the groups' limits do not hold.
            del report["test"]["max_fpr"], report["test"]["recall_at_fpr"]
        return report

    def facts_of(self, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        """The threshold is saved under --max-fpr too, since the limits hold for no other."""
        return super().facts_of([decisions[0] or self.uncalibrated])

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        """A limit may well cost more accuracy than the model has over the commonest class."""
        return self.correction.shortfall(report) or (shortfalls.against_chance(report) if "test" in report else "")

    @property
    def _aim(self) -> float:
        """The gap that the game aims for."""
        return CAUTIOUS_AIM * self.planned.slack if self.correction.game_weighs_rows else self.planned.slack

    @property
    def _is_budget_beside_groups(self) -> bool:
        return bool(self.config.max_fpr) and not self.planned.is_budget

    @property
    def _is_counted_anew(self) -> bool:
        """Whether the sizes lack some counts, so that only the correction finds the groups that have enough rows."""
        access = self.correction.access
        return access.withholds_rare_counts and access.counts_every_model

    def _gaps(self) -> list[Floats]:
        """Return what a called row of each cell adds to each limited gap."""
        gaps = [self._shares(rate) - self._shares(rate.overall) for rate in self.planned.of_groups]
        if not gaps and self._is_counted_anew:
            # Where sites have reported too few rows of every group, the correction alone keeps the limits.
            gaps = [np.zeros(len(self.cells.named))]
        if gaps and max(map(len, self.cells.columns), default=0) > 1:
            return gaps
        raise TooFewGroupsError(
            f"no two groups have {FEWEST_ROWS} training rows to take a rate over. Check --protected."
        )

    def _bounds_on_violations(self) -> Tensor:
        """Return `Clipping.dual_bounds`, from the most that a row of each cell adds to each multiplier's field."""
        most = self.coefficients.abs() * float(self.client_factors.max())
        if self.planned.is_budget:
            return (most / max(self._aim, SMALLEST_SCALE)).amax(0).clamp(min=1)
        ranges = (most + self._aim).amax(0).clamp(min=1)
        return ranges * ((most + self._aim) / ranges).norm(dim=1).max()

    def _shares(self, rate: Rate) -> Floats:
        """Return what a called row of each cell adds to the rate, in a mean over all rows."""
        (members,), sizes = membership([rate], self.cells.named), self.groups.sizes
        return members * sizes.sum() / max(1, members @ sizes)

    def _interval_by_patients(self, rate: Rate, scores: BinaryScores) -> reporting.Interval:
        cells, places = self.cells.of(self.dataset.test)
        among = membership([rate], cells)[0, places] == 1
        return rate_interval(scores.logits[among] > self.cut, scores.of(among).groups)
