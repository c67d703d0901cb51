"""What a task that tells positives from negatives reads, saves and reports, for one label or for several."""

import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fedminimax.config import Config
from fedminimax.data import Dataset, Partition, Samples, read_dataset
from fedminimax.data.labels import UNKNOWN, split_synonyms
from fedminimax.data.splitting import Names
from fedminimax.metrics.binary import Decision, Flags, Scores, auc_with_interval, average_precision, has_both
from fedminimax.tasks import shortfalls
from fedminimax.tasks.multilabel import MultiLabel
from fedminimax.tasks.scoring import logit
from fedminimax.tasks.task import FEWEST_OF_A_SIDE, Task
from fedminimax.tasks.thinning import thinned

# Of the model file's `findings`.
MULTILABEL_FORMAT = 1


class Scored(NamedTuple):
    """The rows that are marked for one label."""

    logits: Scores
    positive: Flags
    owners: Names


class TwoClasses(Task):
    # For each of the data's classes, whether it is positive. None where the task has more than two, or several labels.
    is_positive: Tensor | None = None
    # What holds without validation rows. None if the outputs are no probabilities.
    uncalibrated: Decision | None = None

    def __init__(self, config: Config, dataset: Dataset) -> None:
        super().__init__(config, dataset)
        self.multilabel = MultiLabel(dataset) if dataset.multilabel else None
        self.warnings += self.multilabel.warnings if self.multilabel else []

    @staticmethod
    def read(config: Config) -> Dataset:
        dataset = read_dataset(config)
        return thinned(dataset, config) if config.imratio else dataset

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

    def can_choose(self) -> bool:
        if (validation := self.dataset.validation) is None:
            return False
        if self.multilabel:
            marks = self.multilabel.marks[validation.labels]
        elif self.is_positive is not None:
            marks = self.is_positive[validation.labels].long()
        else:
            return super().can_choose()
        return super().can_choose() and int(min((marks == 1).sum(), (marks == 0).sum())) >= FEWEST_OF_A_SIDE

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        return ("test" in report and shortfalls.against_chance(report)) or super().shortfall(first, final, report)

    def saved_facts(self) -> dict[str, Any]:
        return self.facts_of(self._fitted()) if self.multilabel or self.is_positive is not None else {}

    def facts_of(self, decisions: list[Decision | None]) -> dict[str, Any]:
        """From each label's decision."""
        if self.multilabel:
            fitted = (decision and decision._asdict() for decision in decisions)
            return {
                "findings": {
                    "format": MULTILABEL_FORMAT,
                    "labels": dict(zip(self.multilabel.names, fitted, strict=True)),
                }
            }
        if self.is_positive is None or not (decision := decisions[0]):
            return {}
        names = [name for name, chosen in zip(self.dataset.classes, self.is_positive.tolist(), strict=True) if chosen]
        return {"decision": {"positive": names, **decision._asdict()}}

    def report(self) -> dict[str, Any]:
        if self.is_positive is None and not self.multilabel:
            return {}
        reports = list(map(self._report, self.scored(self.dataset.test), self._fitted()))
        return self.report_of(reports, len(self.dataset.test))

    def report_of(self, reports: list[dict[str, Any]], test_rows: int) -> dict[str, Any]:
        """From each label's report."""
        if not self.multilabel:
            return reports[0]
        names = sorted({name for report in reports for name in report["clients"]})
        clients = {
            name: _macro([each["clients"][name] for each in reports if name in each["clients"]]) for name in names
        }
        return {
            "test": {"rows": test_rows, **_macro([report["test"] for report in reports])},
            "clients": clients,
            "worst_client": _worst(clients),
            "labels": dict(zip(self.multilabel.names, reports, strict=True)),
        }

    def _report(self, test: Scored, fitted: Decision | None) -> dict[str, Any]:
        decision, (logits, positive, owners), clients = fitted or self.uncalibrated, test, {}
        if owners is not None and len(owners):
            order = np.argsort(owners, kind="stable")
            names, starts = np.unique(owners[order], return_index=True)
            for name, rows in zip(names, np.split(order, starts[1:]), strict=True):
                clients[str(name)] = figures_of(logits[rows], positive[rows], decision)
        return {
            "test": figures_of(logits, positive, decision),
            "threshold": decision and decision.threshold,
            "calibrated": fitted is not None,
            "clients": clients,
            "worst_client": _worst(clients),
        }

    def _fitted(self) -> list[Decision | None]:
        if self.dataset.validation is None:
            return [None] * (len(self.multilabel) if self.multilabel else 1)
        labels = self.scored(self.dataset.validation)
        return [Decision.fitted(logits, positive) if has_both(positive) else None for logits, positive, _ in labels]

    def scored(self, samples: Samples) -> list[Scored]:
        outputs, owners = self.outputs(self.model, samples), samples.owners
        if not self.multilabel:
            assert self.is_positive is not None
            return [Scored(logit(outputs).cpu().numpy(), self.is_positive[samples.labels].cpu().numpy(), owners)]
        logits, marks = outputs.T.cpu().numpy(), self.multilabel.marks[samples.labels].T.cpu().numpy()
        return [
            Scored(scores[known], own[known] == 1, None if owners is None else owners[known])
            for scores, own, known in zip(logits, marks, marks != UNKNOWN, strict=True)
        ]


def _worst(clients: dict[str, dict[str, Any]]) -> str | None:
    ranked = [name for name in clients if clients[name]["auc"] is not None]
    return min(ranked, key=lambda name: clients[name]["auc"], default=None)


def _macro(labels: list[dict[str, Any]]) -> dict[str, float | None]:
    """The means over the labels for which they are defined."""
    defined = [figures for figures in labels if figures["auc"] is not None]
    return {
        name: statistics.fmean(figures[name] for figures in defined) if defined else None
        for name in ("auc", "average_precision")
    }


def figures_of(logits: Scores, positive: Flags, decision: Decision | None) -> dict[str, Any]:
    """Over one class, the AUC and average precision are undefined: None."""
    auc, interval = auc_with_interval(logits, positive) if has_both(positive) else (None, None)
    return {
        "rows": len(positive),
        "positives": int(positive.sum()),
        "auc": auc,
        "auc_interval": interval,
        "average_precision": average_precision(logits, positive) if has_both(positive) else None,
        **(decision.figures(logits, positive) if decision else {}),
    }
