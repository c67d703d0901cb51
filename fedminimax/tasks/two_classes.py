"""What a task that tells positives from negatives reads, saves and reports, for one label or for several."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedminimax.config import Config
from fedminimax.data import Dataset, Partition, Samples, read_dataset
from fedminimax.data.labels import affirmative
from fedminimax.data.specs import DataSpec
from fedminimax.data.splitting import kept_at_ratio
from fedminimax.errors import InputError
from fedminimax.metrics.accumulators import BinaryScores, Figures, label_report, multilabel_report
from fedminimax.metrics.binary import Decision
from fedminimax.metrics.local_decision import calibrated_here, cut_for_false_alerts, cut_towards
from fedminimax.metrics.reversal import reversal
from fedminimax.statistics.faint_scores import FaintScores, Part, Posterior, Share
from fedminimax.statistics.scores import NoisyScores, Scores
from fedminimax.statistics.statistic import HeldOut, Measured, Scored, Statistics, Values
from fedminimax.tasks import shortfalls
from fedminimax.tasks.disclosure import Disclosure
from fedminimax.tasks.label_kinds import OneLabel, SeveralLabels, labels_of
from fedminimax.tasks.scoring import default_positive, positive_classes
from fedminimax.tasks.task import FEWEST_OF_A_SIDE, Evaluation, Task
from fedminimax.utils.text import quoted

# What a task with two sides adds to the settings that it uses.
SETTINGS_OF_SIDES = ("positive", "imratio", "max_fpr", "choose_by")
# The name of the statistic that has each label's scores.
SCORES = "scores"


class TwoClasses(Task):
    label_kind = "class"
    directions: Mapping[str, str] = {
        "auc": "max",
        "average_precision": "max",
        "recall_at_fpr": "max",
        "test_loss": "min",
    }
    # The decision that is used without validation rows. It is None if the outputs are not probabilities.
    uncalibrated: Decision | None = None

    def __init__(self, config: Config, dataset: Dataset) -> None:
        super().__init__(config, dataset)
        self.labels = labels_of(dataset, self.config.positive)
        self.target_of, self.is_positive = self.labels.target_of, self.labels.is_positive
        self.warnings += self.labels.warnings
        self.directions = {**self.directions, **dict.fromkeys(self.labels.metrics, "max")}

    @classmethod
    def disclosure(cls, config: Config) -> Disclosure:
        return super().disclosure(config).with_kind(Scores)

    @staticmethod
    def read(spec: DataSpec) -> Dataset:
        dataset = read_dataset(spec)
        return _thinned(dataset, spec.imratio, spec.columns.positive) if spec.imratio else dataset

    def scored(self, outputs: Tensor, samples: Samples) -> Scored:
        return Scored(outputs, self.target_of[samples.labels], samples)

    def held_out_statistics(self) -> Statistics:
        count = self.labels.count
        if not count:
            return {}
        return {SCORES: Scores(count, self.labels.logits, has_several_labels=count > 1, cut=lambda: self.cut)}

    @property
    def cut(self) -> float:
        """The score above which the task's own metrics call a row of two sides."""
        return 0

    def flipped(self, labels: Tensor) -> Tensor:
        return self.labels.flipped(labels)

    def told_apart(self) -> dict[str, list[int]]:
        return self.labels.told_apart()

    def meet(self, partition: Partition) -> None:
        if self._chosen_by and self.is_positive is None:
            raise InputError("--max-fpr and --choose-by need one label with two sides. Name the --positive ones.")
        max_fpr, derived = self.config.max_fpr, self.added_metrics.derived
        if max_fpr:
            derived["recall_at_fpr"] = lambda values: values[SCORES][0].recall_at(max_fpr)
        if self.config.choose_by == "average_precision":
            derived["average_precision"] = lambda values: values[SCORES][0].average_precision()

    @property
    def _chosen_by(self) -> str:
        """The metric by which validation goes in the place of the task's own, if any."""
        if self.config.choose_by != "task":
            return self.config.choose_by
        return "recall_at_fpr" if self.config.max_fpr else ""

    def aucs_from(self, values: Values) -> dict[str, float]:
        """Return the mean of the labels' AUCs and, of several labels, each one's own. An undefined one is NaN."""
        aucs = [scores.roc().auc for scores in values[SCORES]]
        defined = [auc for auc in aucs if not math.isnan(auc)]
        return {"auc": statistics.fmean(defined or [math.nan]), **dict(zip(self.labels.metrics, aucs, strict=False))}

    def merit(self, evaluation: Evaluation) -> float:
        if self._chosen_by:
            return evaluation.metrics.get(f"val_{self._chosen_by}", math.nan)
        return self.own_merit(evaluation)

    def own_merit(self, evaluation: Evaluation) -> float:
        return super().merit(evaluation)

    def decision_from(self, validation: BinaryScores) -> Decision | None:
        return validation.fitted(self.config.max_fpr)

    def can_choose(self) -> bool:
        splits = self.validating_splits
        if not (splits and self.labels.count):
            return super().can_choose()
        fewest = min(sum(int(self.labels.rows_with(side, split).sum()) for split in splits) for side in (0, 1))
        return super().can_choose() and fewest >= FEWEST_OF_A_SIDE

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        return ("test" in report and shortfalls.against_chance(report)) or super().shortfall(first, final, report)

    def decisions_from(self, validation: Measured | None) -> list[Decision | None]:
        if validation is None or not self.labels.count:
            return [None] * self.labels.count
        return [self.decision_from(scores) for scores in validation.values[SCORES]]

    def calibrating(self, held_out: HeldOut) -> Measured | None:
        """Where the noise hides the validation rows, or there are none, what is left gives an estimate."""
        estimated = {label: self._estimated(held_out, label) for label in range(self.labels.count)}
        if not any(estimated.values()):
            return held_out.validation
        own = held_out.validation.values[SCORES] if held_out.validation else ()
        return Measured(held_out.test.rows, {SCORES: [each or own[label] for label, each in estimated.items()]})

    def is_estimated(self, held_out: HeldOut) -> bool:
        return any(self._needs_estimate(held_out, label) for label in range(self.labels.count))

    def _estimated(self, held_out: HeldOut, label: int) -> BinaryScores | None:
        if not self._needs_estimate(held_out, label):
            return None
        test, *validation = _parts(held_out, label)
        # The test rows' labels help only where they give no figure at the threshold, which they would flatter.
        labelled = [test, *validation] if test.scores.is_faint else validation
        return FaintScores(posterior=Posterior([test, *validation], labelled, self._noisy_share(label)))

    def _needs_estimate(self, held_out: HeldOut, label: int) -> bool:
        scores = (held_out.validation or held_out.test).values[SCORES][label]
        return isinstance(scores, NoisyScores) and (
            scores.is_faint if held_out.validation else bool(scores.counts.any())
        )

    def _noisy_share(self, label: int) -> Share:
        """Return the positives' share by the training side's noisy counts, and the deviation of its noise."""
        assert isinstance(self.labels, OneLabel | SeveralLabels)
        share = float(torch.as_tensor(self.labels.positive_share()).flatten()[label])
        return Share(share, self.noise_on_shares * math.sqrt(self.labels.count))

    def rarest_share(self) -> float | None:
        shares = (self._noisy_share(label).value for label in range(self.labels.count))
        return min((min(share, 1 - share) for share in shares), default=None)

    def decisions_at_site(
        self, pooled: Sequence[Decision | None], validation: Measured | None
    ) -> list[Decision | None]:
        if validation is None or not self.labels.count:
            return []
        return [
            calibrated_here(shared, own).at_cut(self.cut_at_site(shared, own)) if shared and len(own.logits) else shared
            for shared, own in zip(pooled, validation.values[SCORES], strict=True)
        ]

    def cut_at_site(self, pooled: Decision, validation: BinaryScores) -> float:
        if self.config.max_fpr:
            return cut_for_false_alerts(pooled, validation, self.config.max_fpr)
        return cut_towards(pooled, self.decision_from(validation), validation)

    def reversals(self) -> list[str]:
        if not self.labels.count:
            return []
        data = self.dataset
        splits = [split for split in (data.train, data.validation, data.test) if split]
        by_split = [self.values_on(split, self.held_out_statistics())[SCORES] for split in splits]
        names = [f"the label {quoted(name)}" for name in self.labels.names] or ["the label"]
        found = (reversal(name, BinaryScores.joined(own)) for name, *own in zip(names, *by_split, strict=True))
        return list(filter(None, found))

    def facts_of(self, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        """The report's threshold is saved even without a calibration, unless it might break --max-fpr."""
        fallback = None if self.config.max_fpr else self.uncalibrated
        return self.labels.facts_of([decision or fallback for decision in decisions])

    def report_of(self, held_out: HeldOut, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        if not self.labels.count:
            return super().report_of(held_out, decisions)
        in_use = [decision or self.uncalibrated for decision in decisions]
        reports = [self._label_report(held_out, label, decision) for label, decision in enumerate(in_use)]
        if self.labels.count > 1:
            return multilabel_report(dict(zip(self.labels.names, reports, strict=True)), held_out.test.rows)
        (report,), (decision,), (scores,) = reports, in_use, held_out.test.values[SCORES]
        if self.config.max_fpr:
            recall = scores.recall_at(self.config.max_fpr)
            report["test"] |= {"max_fpr": self.config.max_fpr, "recall_at_fpr": None if math.isnan(recall) else recall}
        report |= scores.curves(decision)
        if held_out.periods:
            report["periods"] = {name: self._figures(own, 0, decision) for name, own in held_out.periods.items()}
        return report

    def _label_report(self, held_out: HeldOut, label: int, decision: Decision | None) -> Figures:
        clients = {name: self._figures(measured, label, decision) for name, measured in held_out.clients.items()}
        clients = {name: figures for name, figures in clients.items() if figures["rows"]}
        report = label_report(self._figures(held_out.test, label, decision), decision, clients)
        scores = held_out.test.values[SCORES][label]
        if isinstance(scores, NoisyScores) and scores.is_faint:
            parts = _parts(held_out, label)
            report["test"]["auc_range"] = Posterior(parts, parts, self._noisy_share(label)).auc_range()
        return report | ({"estimated": True} if self._needs_estimate(held_out, label) else {})

    def _figures(self, measured: Measured, label: int, decision: Decision | None) -> Figures:
        scores: BinaryScores = measured.values[SCORES][label]
        figures = scores.compute(decision)
        if self.labels.count == 1:  # Noisy counts miss the number of rows, which is public.
            figures["rows"] = measured.rows
        auc, low, high = (measured.exact.get(f"{name}/{label}") for name in ("auc", "low", "high"))
        if auc is not None:
            figures |= {"auc": auc, "auc_interval": None if low is None or high is None else (low, high)}
        elif self.config.group_column and scores.groups is None:
            # Counts of scores do not show the groups, and an interval over their rows would be too narrow.
            figures |= {"groups": None, "auc_interval": None}
        return figures


def _parts(held_out: HeldOut, label: int) -> list[Part]:
    return [Part(measured.rows, measured.values[SCORES][label]) for measured in held_out.parts.values()]


def _thinned(dataset: Dataset, imratio: float, named: Sequence[str | int]) -> Dataset:
    """Make positives rare among the training rows. Validation and test rows stay as they are."""
    if dataset.multilabel:
        raise InputError("--imratio thins one label's positives, and there are several labels. Leave it out.")
    if not named and len(dataset.classes) != 2:
        raise InputError("--imratio thins the positive rows. Name their labels with --positive.")
    train = dataset.train
    positive = positive_classes(dataset, named or default_positive(dataset))[train.labels].numpy()
    if not (named or affirmative(dataset.classes)) and imratio >= 0.5:
        raise InputError("--imratio thins the rarer label unless --positive names one. Give it, or a share below 0.5.")
    kept = kept_at_ratio(imratio, train.labels.numpy(), train.owners, positive)
    line = f"{'imratio':<8} kept {positive[kept].sum():,} of the {positive.sum():,} positive training rows"
    description = "\n".join([*dataset.description.splitlines(), line])
    return replace(dataset, train=train.select(np.flatnonzero(kept)), description=description)
