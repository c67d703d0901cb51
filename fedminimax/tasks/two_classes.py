"""What a task that tells positives from negatives reads, saves and reports, for one label or for several."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fedminimax.config import Config
from fedminimax.data import Dataset, Partition, Samples, read_dataset
from fedminimax.data.labels import UNKNOWN, affirmative, split_synonyms
from fedminimax.data.specs import DataSpec
from fedminimax.data.splitting import kept_at_ratio
from fedminimax.errors import InputError
from fedminimax.metrics.accumulators import BinaryScores, Figures, label_report, multilabel_report
from fedminimax.metrics.binary import Decision, Flags, average_precision, has_both
from fedminimax.tasks import shortfalls
from fedminimax.tasks.multilabel import MultiLabel
from fedminimax.tasks.periods import periods_of
from fedminimax.tasks.scoring import default_positive, logit, positive_classes
from fedminimax.tasks.task import FEWEST_OF_A_SIDE, Evaluation, Task

# What a task with two sides adds to the settings that it uses.
SETTINGS_OF_SIDES = ("positive", "imratio", "max_fpr", "choose_by")
# Of the model file's `findings`.
MULTILABEL_FORMAT = 1
# From a label's place and its decision, each client's figures.
ClientFigures = Callable[[int, Decision | None], Mapping[str, Figures]]


class TwoClasses(Task):
    label_kind = "class"
    directions: Mapping[str, str] = {
        "auc": "max",
        "average_precision": "max",
        "recall_at_fpr": "max",
        "test_loss": "min",
    }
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

    def predictions(self, samples: Samples) -> tuple[Tensor, Tensor]:
        outputs, targets = super().predictions(samples)
        if self.multilabel:
            return outputs, self.marks[samples.labels]
        return outputs, targets if self.is_positive is None else self.is_positive[samples.labels].long()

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

    def with_added_metrics(self, samples: Samples) -> Evaluation:
        evaluation = super().with_added_metrics(samples)
        added = self.chosen_metrics(self.scores(samples)) if self._chosen_by else {}
        return replace(evaluation, metrics=evaluation.metrics | added, undefined=(*evaluation.undefined, *added))

    def chosen_metrics(self, scores: Sequence[BinaryScores]) -> dict[str, float]:
        found = {"recall_at_fpr": scores[0].recall_at(self.config.max_fpr)} if self.config.max_fpr else {}
        if self.config.choose_by == "average_precision":
            is_ranked = has_both(positive := scores[0].positive)
            found["average_precision"] = average_precision(scores[0].logits, positive) if is_ranked else math.nan
        return found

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

    def saved_facts(self) -> dict[str, Any]:
        return self.facts_of(self._fitted()) if self.label_count else {}

    def facts_of(self, decisions: list[Decision | None]) -> dict[str, Any]:
        """From each label's decision."""
        if self.multilabel:
            fitted = (decision and decision._asdict() for decision in decisions)
            labels = dict(zip(self.multilabel.names, fitted, strict=True))
            return {"findings": {"format": MULTILABEL_FORMAT, "labels": labels}}
        if self.is_positive is None or not (decision := decisions[0]):
            return {}
        names = [name for name, chosen in zip(self.dataset.classes, self.is_positive.tolist(), strict=True) if chosen]
        return {"decision": {"positive": names, **decision._asdict()}}

    def report(self) -> dict[str, Any]:
        if not self.label_count:
            return {}
        test = self.dataset.test
        labels = self._marked(test)

        def by_client(label: int, decision: Decision | None) -> dict[str, Figures]:
            scores, known = labels[label]
            if test.owners is None or not known.any():
                return {}
            order = np.flatnonzero(known)[np.argsort(test.owners[known], kind="stable")]
            names, starts = np.unique(test.owners[order], return_index=True)
            parts = zip(map(str, names), np.split(order, starts[1:]), strict=True)
            return {name: scores.of(rows).compute(decision) for name, rows in parts}

        report = self.report_of(scores := _scores_of(labels), fitted := self._fitted(), len(test), by_client)
        if not self.multilabel and (periods := periods_of(test)) is not None:
            decision = fitted[0] or self.uncalibrated
            report["periods"] = {name: scores[0].of(rows).compute(decision) for name, rows in periods.items()}
        return report

    def report_of(
        self,
        tests: Sequence[BinaryScores],
        fitted: Sequence[Decision | None],
        test_rows: int,
        by_client: ClientFigures = lambda *_: {},
    ) -> dict[str, Any]:
        """From each label's test scores and its calibration, wherever the rows lie."""
        reports = []
        for label, (scores, own) in enumerate(zip(tests, fitted, strict=True)):
            decision = own or self.uncalibrated
            test = scores.compute(decision)
            if self.config.group_column and scores.groups is None:
                # Counts of scores do not show the groups, and an interval over their rows would be too narrow.
                test |= {"groups": None, "auc_interval": None}
            reports.append(label_report(test, decision, bool(own), by_client(label, decision)))
        if self.multilabel:
            return multilabel_report(dict(zip(self.multilabel.names, reports, strict=True)), test_rows)
        if limit := self.config.max_fpr:
            recall = tests[0].recall_at(limit)
            reports[0]["test"] |= {"max_fpr": limit, "recall_at_fpr": None if math.isnan(recall) else recall}
        # A private run's figures come from noisy counts, which give no curves.
        return reports[0] | (tests[0].curves(fitted[0] or self.uncalibrated) if self.config.dp == "none" else {})

    def scores(self, samples: Samples) -> list[BinaryScores]:
        """For each label."""
        return _scores_of(self._marked(samples))

    def aucs(self, scores: Sequence[BinaryScores]) -> dict[str, float]:
        """By the names of their metrics, and NaN where undefined."""
        return self.multilabel.aucs(scores) if self.multilabel else {"auc": scores[0].roc().auc}

    def _fitted(self) -> list[Decision | None]:
        if self.dataset.validation is None:
            return [None] * self.label_count
        return list(map(self.decision_from, self.scores(self.dataset.validation)))

    @torch.no_grad()
    def _marked(self, samples: Samples) -> list[tuple[BinaryScores, Flags]]:
        """For each label, the scores of all the rows, and which of them are marked for it at all."""
        outputs = self.outputs(self.model, samples)
        logits = outputs.T if self.multilabel else logit(outputs)[None]
        pairs = zip(logits.cpu().numpy(), self.marks[samples.labels].T.cpu().numpy(), strict=True)
        return [(BinaryScores(scores, own == 1, samples.groups), own != UNKNOWN) for scores, own in pairs]


def _scores_of(labels: Sequence[tuple[BinaryScores, Flags]]) -> list[BinaryScores]:
    return [scores.of(known) for scores, known in labels]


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
