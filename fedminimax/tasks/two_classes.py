"""What a task that tells positives from negatives reads, saves and reports, for one label or for several."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from fedminimax.config import Config
from fedminimax.data import Dataset, Partition, Samples, read_dataset
from fedminimax.data.labels import affirmative, split_synonyms
from fedminimax.data.specs import DataSpec
from fedminimax.data.splitting import kept_at_ratio
from fedminimax.errors import InputError
from fedminimax.metrics.accumulators import BinaryScores, Figures, label_report, multilabel_report
from fedminimax.metrics.binary import Decision, has_both
from fedminimax.metrics.clustered import auc_interval
from fedminimax.statistics.scores import Scores
from fedminimax.statistics.statistic import HeldOut, Measured, Scored, Statistics, Values
from fedminimax.tasks import shortfalls
from fedminimax.tasks.multilabel import MultiLabel
from fedminimax.tasks.scoring import default_positive, logit, positive_classes
from fedminimax.tasks.task import FEWEST_OF_A_SIDE, Evaluation, Task

# What a task with two sides adds to the settings that it uses.
SETTINGS_OF_SIDES = ("positive", "imratio", "max_fpr", "choose_by")
# Of the model file's `findings`.
MULTILABEL_FORMAT = 1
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
    statistic_kinds = (*Task.statistic_kinds, Scores)
    # For each of the data's classes, whether it is positive. None where the task has more than two, or several labels.
    is_positive: Tensor | None = None
    # What holds without validation rows. None if the outputs are no probabilities.
    uncalibrated: Decision | None = None

    def __init__(self, config: Config, dataset: Dataset) -> None:
        super().__init__(config, dataset)
        self.multilabel = MultiLabel(dataset) if dataset.multilabel else None
        if self.multilabel:
            self.warnings += self.multilabel.warnings
            self.directions = {**self.directions, **dict.fromkeys(self.multilabel.metrics, "max")}

    @staticmethod
    def read(spec: DataSpec) -> Dataset:
        dataset = read_dataset(spec)
        return _thinned(dataset, spec.imratio, spec.columns.positive) if spec.imratio else dataset

    @property
    def label_count(self) -> int:
        """How many labels the task scores as positive or negative. It is 0 for more than two classes."""
        return len(self.multilabel) if self.multilabel else int(self.is_positive is not None)

    @property
    def marks(self) -> Tensor:
        """[classes, labels], each 1, 0 or UNKNOWN. Only for a task with a `label_count`."""
        if self.multilabel:
            return self.multilabel.marks
        assert self.is_positive is not None
        return self.is_positive.long()[:, None]

    def targets_of(self, labels: Tensor) -> Tensor:
        """Return each row's class, or its side of each label."""
        if self.multilabel:
            return self.marks[labels]
        return labels if self.is_positive is None else self.is_positive[labels].long()

    def scored(self, outputs: Tensor, samples: Samples) -> Scored:
        return Scored(outputs, self.targets_of(samples.labels), samples)

    def held_out_statistics(self) -> Statistics:
        if self.multilabel:
            return {SCORES: Scores(self.label_count, self.multilabel.logits, has_several_labels=True)}
        if self.label_count:
            return {SCORES: Scores(1, lambda outputs: logit(outputs)[:, None], has_several_labels=False)}
        return {}

    def flipped(self, labels: Tensor) -> Tensor:
        if self.multilabel:
            return self.multilabel.flipped(labels)
        if self.is_positive is None:
            return super().flipped(labels)
        marks = self.is_positive.byte()
        return marks.argmin().where(self.is_positive[labels], marks.argmax())

    def told_apart(self) -> dict[str, list[int]]:
        if multilabel := self.dataset.multilabel:
            return {
                f"{name} {side}": np.flatnonzero(np.equal(marks, mark)).tolist()
                for name, marks in multilabel.items()
                for side, mark in (("positive", 1), ("negative", 0))
            }
        if self.is_positive is None:
            return super().told_apart()
        positive = self.is_positive.cpu().numpy()
        return {"positive": np.flatnonzero(positive).tolist(), "negative": np.flatnonzero(~positive).tolist()}

    def caveats(self, partition: Partition) -> list[str]:
        if self.is_positive is None:
            return []
        # Tables are refused for this as they are read, unless --strict is false.
        fault = split_synonyms(self.dataset.classes, self.is_positive.nonzero().flatten().tolist())
        return [fault] if fault else []

    def checked(self) -> Self:
        if self._chosen_by and self.is_positive is None:
            raise InputError("--max-fpr and --choose-by need one label with two sides. Name the --positive ones.")
        return super().checked()

    @property
    def _chosen_by(self) -> str:
        """The metric by which validation goes in the place of the task's own, if any."""
        if self.config.choose_by != "task":
            return self.config.choose_by
        return "recall_at_fpr" if self.config.max_fpr else ""

    def chosen_metrics(self, values: Values) -> dict[str, float]:
        found = {"recall_at_fpr": values[SCORES][0].recall_at(self.config.max_fpr)} if self.config.max_fpr else {}
        if self.config.choose_by == "average_precision":
            found["average_precision"] = values[SCORES][0].average_precision()
        return found

    def aucs_from(self, values: Values) -> dict[str, float]:
        """Return the AUCs by the names of their metrics, and NaN where undefined."""
        scores = values[SCORES]
        return self.multilabel.aucs(scores) if self.multilabel else {"auc": scores[0].roc().auc}

    def merit(self, evaluation: Evaluation) -> float:
        return (
            evaluation.metrics.get(f"val_{self._chosen_by}", math.nan)
            if self._chosen_by
            else self.own_merit(evaluation)
        )

    def own_merit(self, evaluation: Evaluation) -> float:
        return super().merit(evaluation)

    def decision_from(self, validation: BinaryScores) -> Decision | None:
        return validation.fitted(self.config.max_fpr)

    def can_choose(self) -> bool:
        if (validation := self.dataset.validation) is None or not self.label_count:
            return super().can_choose()
        rows = validation.class_counts(len(self.marks))[:, None]
        return super().can_choose() and all((rows * (self.marks == side)).sum() >= FEWEST_OF_A_SIDE for side in (0, 1))

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        return ("test" in report and shortfalls.against_chance(report)) or super().shortfall(first, final, report)

    def decisions_from(self, validation: Measured | None) -> list[Decision | None]:
        if validation is None or not self.label_count:
            return [None] * self.label_count
        return [self.decision_from(scores) for scores in validation.values[SCORES]]

    def facts_of(self, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        if self.multilabel:
            fitted = (decision and decision._asdict() for decision in decisions)
            labels = dict(zip(self.multilabel.names, fitted, strict=True))
            return {"findings": {"format": MULTILABEL_FORMAT, "labels": labels}}
        if self.is_positive is None or not (decision := decisions[0]):
            return {}
        names = [name for name, chosen in zip(self.dataset.classes, self.is_positive.tolist(), strict=True) if chosen]
        return {"decision": {"positive": names, **decision._asdict()}}

    def exact_figures(self, values: Values) -> dict[str, float]:
        """A site's own scores rank the rows that share a bucket, and know which rows are of one patient."""
        found = {}
        for label, scores in enumerate(values[SCORES] if self.label_count else ()):
            if has_both(scores.positive):
                found[f"auc/{label}"] = scores.roc().auc
                interval = auc_interval(scores.logits, scores.positive, scores.groups) or ()
                found |= dict(zip((f"low/{label}", f"high/{label}"), interval, strict=False))
        return found

    def report_of(self, held_out: HeldOut, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        if not self.label_count:
            return super().report_of(held_out, decisions)
        in_use = [decision or self.uncalibrated for decision in decisions]
        reports = [self._label_report(held_out, label, decision) for label, decision in enumerate(in_use)]
        if self.multilabel:
            return multilabel_report(dict(zip(self.multilabel.names, reports, strict=True)), held_out.test.rows)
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
        return label_report(self._figures(held_out.test, label, decision), decision, clients)

    def _figures(self, measured: Measured, label: int, decision: Decision | None) -> Figures:
        scores: BinaryScores = measured.values[SCORES][label]
        figures = scores.compute(decision)
        if not self.multilabel:  # Noisy counts miss the number of rows, which is public.
            figures["rows"] = measured.rows
        auc, low, high = (measured.exact.get(f"{name}/{label}") for name in ("auc", "low", "high"))
        if auc is not None:
            figures |= {"auc": auc, "auc_interval": None if low is None or high is None else (low, high)}
        elif self.config.group_column and scores.groups is None:
            # Counts of scores do not show the groups, and an interval over their rows would be too narrow.
            figures |= {"groups": None, "auc_interval": None}
        return figures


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
