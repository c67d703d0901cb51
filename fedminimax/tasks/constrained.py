"""A classifier under limits on its rates (Cotter et al., JMLR 2019).

    min over the network, max over λ:  loss + Σⱼ λⱼ·cⱼ − slack·|λⱼ|

cⱼ is one group's rate less that of all, among the positives, the negatives or all rows. With the pooled counts of each
group's labels it is a sum over rows, so a client may hold one group. The network descends it with the sigmoid for its
call, while λ ascends calls that are all but sharp. One signed λⱼ stands for both sides of a limit, so nothing is
projected: clients that hold one group would each clip it differently.

Where each row's field is clipped, a term in its loss changes little but the field's length, which is then cut off. So
the network descends the plain loss, and λ weighs each clipped row by what an error on it costs (Agarwal et al., 2018).

Under a budget of alerts, c is the false-positive rate less its limit, and the loss is that of the positives alone.

Every model that is evaluated or saved has first been corrected, so that it keeps its limits on the training rows.
Where those rows give only noisy counts, the last model's threshold is chosen by them, and the game does the rest.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

from fedminimax.config import Config
from fedminimax.config.constraints import BUDGET, FEWEST_ROWS
from fedminimax.config.step_counts import usual_steps
from fedminimax.data import Dataset, Partition
from fedminimax.data.dataset import Indices
from fedminimax.data.needs import Columns, RowNeeds
from fedminimax.errors import InputError, OneClassError
from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.metrics.binary import Decision, Flags
from fedminimax.metrics.clustered import rate_interval
from fedminimax.models.last_layer import last_dense_layer
from fedminimax.statistics.groups import GroupAccuracies, Standings
from fedminimax.statistics.statistic import HeldOut, Measured, Scored, Statistics, Values
from fedminimax.statistics.thresholds import CountsAbove
from fedminimax.tasks import shortfalls
from fedminimax.tasks.access import Answers
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.classify import Classify
from fedminimax.tasks.grouped import GROUPS, Grouped
from fedminimax.tasks.groups import Classes, ColumnValues
from fedminimax.tasks.limits import reporting
from fedminimax.tasks.limits.cells import Cells
from fedminimax.tasks.limits.correction import Correction, Tally
from fedminimax.tasks.limits.counting import TrainingRows, blank_sums
from fedminimax.tasks.limits.features import LastLayer, directions_hidden_by
from fedminimax.tasks.limits.noisy_counts import NoisyCounts, members_of, rates_to_count
from fedminimax.tasks.limits.rates import ALL, FALSE_ALERTS, RECALL, Floats, Limits, Rate, membership
from fedminimax.tasks.limits.reporting import Calls
from fedminimax.tasks.scoring import as_rows, logit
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
# Where rows are clipped, a multiplier of 1 changes a row's cost by up to this. It is the same for a small group as for
# a large one, since a small group's multiplier has the more noise.
GAIN = 2
# No row's cost counts for more than this, since the others would drown in the noise.
HIGHEST_COST = 2
# The noise then makes the game swing about its aim, which is therefore only this share of the groups' slack.
CAUTIOUS_AIM = 0.5
# A threshold that calls no row may lie any way out. It adds no more than this to a loss, or that would seem to blow up.
FARTHEST_CUT = 100
# The name of the statistic of the training rows.
CALLS = "calls"


class Constrained(Grouped):
    settings = (*Classify.settings, "dual_lr", "constraint", "protected", "slack")
    loss_names = ("cross_entropy",)
    directions: Mapping[str, str] = {"violation": "min", "recall": "max"}
    accuracy_is_second = may_stop_early = False
    training_kinds = (CountsAbove,)

    @classmethod
    def row_needs(cls, config: Config) -> RowNeeds:
        protected = Columns(config.protected, "--protected") if config.protected else None
        needs = super().row_needs(config)
        return replace(needs, has_sides=True, protected_columns=protected, client_sizes=True, for_correction=True)

    @classmethod
    def describe_training_sums(cls) -> list[str]:
        return [
            "of the training rows, how many of each side and of each known group lie above some thresholds, and sums "
            "of the last layer's inputs and of their products"
        ]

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

    def meet(self, partition: Partition) -> None:
        super().meet(partition)
        limits, answers = self.planned, self.access.answers
        nothing = np.zeros(len(limits.counted), np.int64)
        self.correction = _as_tensors(Tally(0, nothing, nothing, 0), nothing if answers is Answers.NOISY else None)
        if answers is not Answers.NOISY:
            self.statistics += ("the rows of each group and label",)
        if answers is Answers.EXACT:
            self.statistics += ("the threshold that keeps the limits",)
        if answers is Answers.NONE:
            self.warnings.append("the training rows may not be counted, so the game alone approaches the limits.")
        self._weighs_rows = self.access.clips_rows and not limits.is_budget
        self._aim = CAUTIOUS_AIM * limits.slack if self._weighs_rows else limits.slack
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
        self.multipliers = nn.Parameter(torch.zeros(len(rows)))
        self.dual = {"multipliers": self.multipliers}
        self.dual_bounds = self._bounds_on_violations()
        self.summary += f"; {limits.constraint} within {limits.slack:g}"
        # Sites withhold some counts, so only the correction finds out which groups have enough rows for a limit.
        if self.access.names_every_group or answers is not Answers.EXACT:
            self.summary += f": {counted(len(limits.bounds), 'limit')}"

    def dual_rate(self, primal_rate: float) -> float:
        return PACE / usual_steps(self.config)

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
        primal = self.loss(outputs, self.target_of[batch.labels])
        if not self._weighs_rows:
            primal = primal + (multipliers * parts).sum(-1) * scores.sigmoid()
        return Losses(primal, slack * multipliers.abs().sum(-1) - violations)

    def weights_after_clipping(self, dual: Tensor, batch: Batch) -> Tensor | None:
        if not self._weighs_rows:
            return None
        multipliers = dual[:, : len(self.multipliers)]
        of_a_call = GAIN * multipliers @ normalize(self.coefficients, math.inf, dim=0).T.to(dual.dtype)
        signs = dual.new_tensor([-1 if cell.is_positive else 1 for cell in self.cells.named])
        costs = (1 + signs * of_a_call).clamp(0, HIGHEST_COST)
        return costs.gather(1, self.groups.of_batch(batch))[:, 0] / costs.amax(1).clamp(min=1)

    def correct(self, sums: TrainingSums) -> None:
        rows = sums({"cuts": torch.zeros(1, dtype=torch.float64)})["rows"].tolist()
        rows_of_a_holder = self.access.rows_of_a_holder or len(self.dataset.train)
        directions = directions_hidden_by(rows_of_a_holder, self.config.fewest_rows)
        tally = Correction(self.planned.with_rows(rows), sums, self._last_layer, directions).apply()
        # The counts are saved with the model, so none of a group may rest on a few rows.
        fewest = min(self.config.fewest_rows, FEWEST_ROWS)
        is_told = (tally.rows >= fewest) | [rate.group == ALL for rate in self.planned.counted]
        self.correction = _as_tensors(replace(tally, rows=tally.rows * is_told, calls=tally.calls * is_told))

    def training_sums(self, question: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.dataset.train.is_remote:
            return blank_sums(question, len(self.planned.counted), self._last_layer)
        return self._training_rows.sums(question)

    def training_statistics(self) -> Statistics:
        def scores(rows: Scored) -> tuple[Floats, Flags]:
            return logit(rows.outputs).double().cpu().numpy(), members_of(self.planned, *self.cells.of(rows.samples))

        overlap = 1 if self.planned.is_budget else self.cells.overlap
        return {CALLS: CountsAbove(len(rates_to_count(self.planned)), overlap, scores)}

    def correct_by(self, values: Values) -> None:
        counts = NoisyCounts(self.planned, values[CALLS])
        tally = Correction(self.planned, counts, bounds=counts.bounds()).apply()
        self.correction = _as_tensors(replace(tally, calls=tally.calls.round()), counts.noise)

    @property
    def limits(self) -> Limits:
        """Those that the model has been held to. Only exact counts overrule the game's."""
        rows = self.correction["rows"]
        is_counted = rows.any() and self.access.answers is Answers.EXACT
        return self.planned.with_rows(rows.tolist()) if is_counted else self.planned

    @property
    def cut(self) -> float:
        """A row is called positive where its score is above this."""
        return float(self.correction["cut"])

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
        found = {"violation": reporting.violation(self.limits, counts)}
        if self.limits.max_fpr is not None:
            found["recall"] = counts[RECALL].value if RECALL in counts and counts[RECALL].is_clear else math.nan
        return found

    def report_of_groups(self, test: Measured) -> dict[str, Any]:
        counts, (scores,) = self.cells.counts(test.values[GROUPS]), test.values[SCORES]

        def interval(rate: Rate) -> reporting.Interval:
            if not self.config.group_column:
                return counts[rate].interval
            return None if scores.groups is None else self._interval_by_patients(rate, scores)

        section = reporting.section(self.limits, self._training_counts(), counts, interval)
        # Noisy counts do not show how many rows are left out.
        if not (self.access.names_every_group or self.planned.is_budget or self.access.answers is Answers.NOISY):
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
        """Where every model has been held to its limits, only its quality counts."""
        metrics = evaluation.metrics
        violation = float(np.nan_to_num(metrics.get("val_violation", 0)))
        if not self.planned.is_budget:
            quality = metrics.get("val_accuracy", math.nan) - WEIGHT_OF_LOSS * metrics.get("val_loss", math.nan)
            return quality if self.access.answers is Answers.EXACT else quality - 2 * violation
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
        """The threshold is saved even without validation rows, since the limits hold for no other."""
        return super().facts_of([decisions[0] or self.uncalibrated])

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        """A limit may well cost more accuracy than the model has over the commonest class."""
        return self.shortfall_of_correction() or (shortfalls.against_chance(report) if "test" in report else "")

    def shortfall_of_correction(self) -> str:
        if self.limits.limit_nothing:
            return "no two groups could be compared, so nothing was limited. Check --protected and --constraint"
        how = self._how_idle()
        return how and f"{how}. In a new run, {self._remedy()}"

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
        if self._weighs_rows:  # The threshold has had to close what the game left of a gap.
            return "give more --rounds, or raise --slack"
        if self.config.max_fpr or not self.config.slack:
            return "raise --slack, or protect fewer groups"
        return "give --max-fpr 0.05 if positives are rare, which calls the likeliest rows, or else raise --slack"

    def _gaps(self) -> list[Floats]:
        """Return what a called row of each cell adds to each limited gap."""
        gaps = [self._shares(rate) - self._shares(rate.overall) for rate in self.planned.of_groups]
        if not gaps and self.access.answers is Answers.EXACT and not self.access.names_every_group:
            # Where sites have reported too few rows of every group, the correction alone keeps the limits.
            gaps = [np.zeros(len(self.cells.named))]
        if gaps and max(map(len, self.cells.columns), default=0) > 1:
            return gaps
        if self.access.answers is Answers.NOISY:
            raise OneClassError(
                "no two groups have enough training rows to show above the privacy noise. Check --protected, join "
                "small groups, or raise --epsilon."
            )
        raise OneClassError(f"no two groups have {FEWEST_ROWS} training rows to take a rate over. Check --protected.")

    def _bounds_on_violations(self) -> Tensor:
        """Return `dual_bounds`, from the most that a row of each cell adds to each multiplier's field."""
        most = self.coefficients.abs() * float(self.client_factors.max())
        if self.planned.is_budget:
            return (most / max(self._aim, SMALLEST_SCALE)).amax(0).clamp(min=1)
        ranges = (most + self._aim).amax(0).clamp(min=1)
        return ranges * ((most + self._aim) / ranges).norm(dim=1).max()

    def _shares(self, rate: Rate) -> Floats:
        """Return what a called row of each cell adds to the rate, in a mean over all rows."""
        (members,), sizes = membership([rate], self.cells.named), self.groups.sizes
        return members * sizes.sum() / max(1, members @ sizes)

    @cached_property
    def _last_layer(self) -> LastLayer | None:
        """None where it may not move."""
        if self.planned.is_budget or not self.access.sums_features:
            return None
        layer = last_dense_layer(self.model, self.trial_rows().inputs(slice(0, 2)), logit)
        return LastLayer(layer) if layer and layer.out_features <= 2 else None

    @cached_property
    def _training_rows(self) -> TrainingRows:
        train, fewest = self.dataset.train, self.config.fewest_rows
        cells = self.cells.of(train)
        return TrainingRows(self.model, self._last_layer, train, cells, self.planned, fewest, self.communicator)

    def _training_counts(self) -> dict[Rate, Calls]:
        columns = (self.correction[name].tolist() for name in ("calls", "rows", "noise") if name in self.correction)
        found = map(Calls, *columns)
        return {rate: calls for rate, calls in zip(self.planned.counted, found, strict=True) if calls.rows}

    def _interval_by_patients(self, rate: Rate, scores: BinaryScores) -> reporting.Interval:
        cells, places = self.cells.of(self.dataset.test)
        among = membership([rate], cells)[0, places] == 1
        return rate_interval(scores.logits[among] > self.cut, scores.of(among).groups)


def _as_tensors(tally: Tally, noise: Floats | Indices | None = None) -> dict[str, Tensor]:
    """`noise` is the deviation of each rate's counts, where they are not exact."""
    rows, calls = (torch.tensor(counts, dtype=torch.int64) for counts in (tally.rows, tally.calls))
    tensors = {"cut": torch.tensor(tally.cut, dtype=torch.float64), "rows": rows, "calls": calls}
    return tensors if noise is None else tensors | {"noise": torch.tensor(noise, dtype=torch.float64)}
