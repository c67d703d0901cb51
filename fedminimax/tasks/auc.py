"""AUC maximisation as a game (Ying, Wen, Lyu, "Stochastic Online AUC Maximization", NeurIPS 2016).

With a score s and the positive share p, minimise over (network, a, b) and maximise over α the mean of

    (1−p)(s−a)²·[pos] + p(s−b)²·[neg] + 2(1+α)·(p·s·[neg] − (1−p)·s·[pos]) − p(1−p)·α²

Nothing is divided by a count within the batch, so a client may hold a single class. The margin loss (Yuan, Yan, Sonka,
Yang, ICCV 2021) has 2α·(p(1−p)·m + p·s·[neg] − (1−p)·s·[pos]) as its third term, and α ≥ 0. Of several labels, each has
its own a, b, α and p.

The papers' score is the sigmoid of the network's logit, which leaves a saturated network no gradient to come back with.
So by default s is a quarter of the logit itself, and a, b and α are bounded and step at a rate of their own.

The partial AUC (Shao, Xu, Yang, Bao, Huang, NeurIPS 2022) counts only the share β of the negatives that score highest.
With s the sigmoid, r a softplus and γ in the place of α, minimise also over t the mean of

    [pos]/p·((s−a)² − 2(1+γ)s) + [neg]/(1−p)·(t + r((s−b)² + 2(1+γ)s − t)/β) − γ²
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from fedminimax.config import Config
from fedminimax.config.aggregation import weighs_rows_alike
from fedminimax.config.catalog import TABULAR
from fedminimax.config.data_kinds import kind_of
from fedminimax.data import Dataset, Partition
from fedminimax.data.labels import affirmative
from fedminimax.data.needs import RowNeeds
from fedminimax.errors import InputError
from fedminimax.metrics.binary import has_both
from fedminimax.statistics.mean import Mean
from fedminimax.statistics.statistic import Scored, Statistics, Values
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.label_kinds import OneLabel, SeveralLabels
from fedminimax.tasks.scoring import as_rows, constant_outputs, default_positive, logit, only_kind
from fedminimax.tasks.task import LEARNING_SETTINGS, Evaluation, Losses, LossScale, Point
from fedminimax.tasks.two_classes import SCORES, SETTINGS_OF_SIDES, TwoClasses

USUAL_BETA, SHARPNESS = 0.3, 2


class Auc(TwoClasses):
    settings = (
        *(*LEARNING_SETTINGS, *SETTINGS_OF_SIDES, "dual_lr", "quantize"),
        *("loss", "margin", "score", "prevalence", "score_start"),
    )
    labels: OneLabel | SeveralLabels

    @classmethod
    def row_needs(cls, config: Config) -> RowNeeds:
        by_client = config.prevalence == "weighted" and not weighs_rows_alike(config)
        return replace(super().row_needs(config), has_sides=True, mean_class_shares=by_client)

    def __init__(self, config: Config, dataset: Dataset) -> None:
        super().__init__(config, dataset)
        self.p, self.summary = self.labels.positive_share(), f"{self.labels.count} labels"
        if self.is_positive is not None:
            if (weights := dataset.visible_weights()) is not None:
                self.p = float(weights[self.is_positive[dataset.train.labels]].sum() / weights.sum())
            reason = "" if config.positive or affirmative(dataset.classes) else " (the rarest; --positive changes it)"
            labels = ",".join(map(str, self.config.positive))
            self.summary = f"positive label {labels}{reason}: {self.p:.1%} of the training rows"
            self._check_sides(self.is_positive)
        if "auc" not in config.loss:
            self.warnings.append(
                f"--loss {config.loss} is ignored: --task auc has auc_square, auc_margin and partial_auc."
            )
        self.margin = config.margin if self.config.loss == "auc_margin" else None
        self.summary += f", margin {self.margin:g}" if self.margin else ""
        self.model = self.classifier(self.labels.outputs)
        count, starts = self.labels.count, (config.score_start, config.score_start, 0.0)
        self.a, self.b, self.alpha = (nn.Parameter(torch.full((count,), start)) for start in starts)
        self.primal = {"network": self.model, "a": self.a, "b": self.b}
        self.dual = {"alpha": self.alpha}
        self.is_squashed = config.score == "sigmoid"
        self.at_dual_rate = () if self.is_squashed else ("a", "b")
        # β, the false-positive rate up to which the curve counts.
        self.beta = (config.max_fpr or USUAL_BETA) if config.loss == "partial_auc" else None
        if self.beta:
            if self.labels.count > 1:
                raise InputError("--loss partial_auc takes one label, and there are several. Name one.")
            self.t = nn.Parameter(torch.ones(1))
            for mean in (self.a, self.b):
                nn.init.constant_(mean, 0.5)
            self.primal, self.at_dual_rate = {**self.primal, "t": self.t}, ("a", "b", "t")
            self.summary += f", up to a false-positive rate of {self.beta:g}"

    def defaults(self, config: Config, dataset: Dataset) -> dict[str, Any]:
        if config.positive or dataset.multilabel:
            return {}
        if len(dataset.classes) > 2 and kind_of(config.dataset) in TABULAR:
            # In a table, the rarest of several labels is as often a slip of the pen as a finding.
            sizes = [f"{name!r} ({size:,})" for name, size in zip(dataset.classes, dataset.class_sizes(), strict=True)]
            raise InputError(
                f"the label has {len(sizes)} values: {', '.join(sizes[:12])}. Name the positive ones with --positive, "
                "or use --task classify."
            )
        return {"positive": default_positive(dataset)}

    def meet(self, partition: Partition) -> None:
        """The linear terms cancel over the clients only if p weighs them as the mean of their replies does."""
        super().meet(partition)
        follows_clients = self.row_needs(self.config).mean_class_shares
        if follows_clients and (mean_shares := self.dataset.mean_class_shares(partition)) is not None:
            self.p = self.labels.positive_share(torch.from_numpy(mean_shares).to(self.device))
        gain = float(torch.as_tensor(self.p * (1 - self.p)).mean()) * (self.margin or 1) ** 2
        self.loss_scale = LossScale(gain, gain) if not self.beta else LossScale(1, 1)

    def dual_rate(self, primal_rate: float) -> float:
        """The curvature in a, b and α is at most 2, whatever the network and the data.

        Faster, a and b would follow a one-class client's own scores within a round, and take its gradient away.
        """
        if self.beta:  # That in b and t grows as 1/β.
            return min(0.03, self.beta / 5)
        return 0.1 if self.is_squashed else 0.03

    def _check_sides(self, is_positive: Tensor) -> None:
        for part, samples in (("test", self.dataset.test), ("validation", self.dataset.validation)):
            if samples and (kind := only_kind(is_positive, samples)):
                if part == "validation" and self.config.patience:
                    raise InputError(
                        f"--patience has no AUC to go by: every validation row is {kind}. Raise --validation-share."
                    )
                self.warnings.append(f"every {part} row is {kind}, so the {part} AUC is undefined.")

    def losses(self, point: Point, batch: Batch) -> Losses:
        outputs = as_rows(point.run("network", batch.inputs), batch.labels)
        scalars = (point[name] for name in self._scalars)
        return Losses(self._loss_of(outputs, self.target_of[batch.labels], *scalars))

    @property
    def _scalars(self) -> tuple[str, ...]:
        return ("a", "b", "alpha", "t") if self.beta else ("a", "b", "alpha")

    def _loss_of(self, outputs: Tensor, targets: Tensor, *scalars: Tensor) -> Tensor:
        return self.labels.mean_over_labels(self._partial_loss if self.beta else self._loss, outputs, targets, *scalars)

    def _loss(self, logits: Tensor, positive: Tensor, a: Tensor, b: Tensor, alpha: Tensor) -> Tensor:
        p = self.p
        s = logits.sigmoid() if self.is_squashed else logits / 4  # The sigmoid's slope at 0 is a quarter.
        signed = p - positive.to(s.dtype)  # −(1−p) for a positive, p for a negative
        spread = signed.abs() * (s - torch.where(positive, a, b)).square()
        gap = 2 * alpha * (p * (1 - p) * self.margin + signed * s) if self.margin else (1 + alpha) * (2 * signed * s)
        return spread + gap - p * (1 - p) * alpha.square()

    def _partial_loss(self, logits: Tensor, positive: Tensor, a: Tensor, b: Tensor, gamma: Tensor, t: Tensor) -> Tensor:
        assert self.beta is not None
        s = logits.sigmoid()
        of_positive = (s - a).square() - 2 * (1 + gamma) * s
        of_negative = t + softplus((s - b).square() + 2 * (1 + gamma) * s - t, SHARPNESS) / self.beta
        return torch.where(positive, of_positive / self.p, of_negative / (1 - self.p)) - gamma.square()

    @property
    def is_constrained(self) -> bool:
        return bool(self.margin or self.beta) or not self.is_squashed

    def project(self, variables: Mapping[str, Tensor]) -> None:
        if self.beta:
            for name, highest in (("a", 1), ("b", 1), ("t", 5)):
                variables[name].clamp_(0, highest)
            variables["alpha"].clamp_(min=variables["b"] - 1).clamp_(max=1)
            return
        if self.is_squashed:
            variables["alpha"].clamp_(min=0)
            return
        # Shifting s, a and b together changes nothing, so these sets hold a solution. They keep s from drifting.
        reach = self.margin or 1
        variables["a"].clamp_(0, reach)
        variables["b"].clamp_(-reach, 0)
        variables["alpha"].clamp_(0 if self.margin else -1, reach)

    def held_out_statistics(self) -> Statistics:
        def losses(outputs: Tensor, targets: Tensor) -> Tensor:
            return self._loss_of(outputs, targets, *(getattr(self, name) for name in self._scalars))

        return {"test_loss": Mean(losses), **super().held_out_statistics()}

    def metrics_from(self, values: Values) -> dict[str, float]:
        return self.aucs_from(values) | super().metrics_from(values)

    def evaluation_of(self, metrics: dict[str, float], values: Values) -> Evaluation:
        scores, *_ = values[SCORES]
        has_a_curve = self.labels.count == 1 and has_both(scores.positive)
        return replace(super().evaluation_of(metrics, values), roc=scores.roc() if has_a_curve else None)

    def collapse(self, rows: Scored) -> str:
        if self.is_positive is None:
            return constant_outputs(rows.outputs)
        if only_kind(self.is_positive, rows.samples):
            return ""
        logits = logit(rows.outputs)
        return constant_outputs(logits) or _saturation(logits.sigmoid(), rows.targets.bool())


def _saturation(scores: Tensor, positive: Tensor) -> str:
    stuck = torch.minimum(scores, 1 - scores).mean() < 1e-3
    separated = scores[positive].mean() - scores[~positive].mean() > 0.01
    return "the scores are stuck at 0 or 1 for both classes" if stuck and not separated else ""
