"""What a task that tells positives from negatives saves and reports at the end."""

from typing import Any

import numpy as np
from torch import Tensor

from fedminimax.data import Samples
from fedminimax.metrics.binary import Decision, Flags, Scores, auc_with_interval, average_precision, has_both
from fedminimax.tasks.scoring import logit
from fedminimax.tasks.task import Task


class TwoClasses(Task):
    # For each of the data's classes, whether it is positive. None where the task has more than two.
    is_positive: Tensor | None
    # What holds without validation rows. None if the outputs are no probabilities.
    uncalibrated: Decision | None = None

    def flipped(self, labels: Tensor) -> Tensor:
        if self.is_positive is None:
            return super().flipped(labels)
        marks = self.is_positive.byte()
        return marks.argmin().where(self.is_positive[labels], marks.argmax())

    def saved_facts(self) -> dict[str, Any]:
        if self.is_positive is None or not (decision := self._fitted()):
            return {}
        names = [name for name, chosen in zip(self.dataset.classes, self.is_positive.tolist(), strict=True) if chosen]
        return {"decision": {"positive": names, **decision._asdict()}}

    def report(self) -> dict[str, Any]:
        if self.is_positive is None:
            return {}
        test, fitted = self.dataset.test, self._fitted()
        decision, (logits, positive) = fitted or self.uncalibrated, self._scored(test)
        clients = {}
        if test.owners is not None:
            order = np.argsort(test.owners, kind="stable")
            names, starts = np.unique(test.owners[order], return_index=True)
            for name, rows in zip(names, np.split(order, starts[1:]), strict=True):
                clients[str(name)] = figures_of(logits[rows], positive[rows], decision)
        ranked = [name for name in clients if clients[name]["auc"] is not None]
        return {
            "test": figures_of(logits, positive, decision),
            "threshold": decision and decision.threshold,
            "calibrated": fitted is not None,
            "clients": clients,
            "worst_client": min(ranked, key=lambda name: clients[name]["auc"], default=None),
        }

    def _fitted(self) -> Decision | None:
        if self.dataset.validation is None:
            return None
        logits, positive = self._scored(self.dataset.validation)
        return Decision.fitted(logits, positive) if has_both(positive) else None

    def _scored(self, samples: Samples) -> tuple[Scores, Flags]:
        assert self.is_positive is not None
        return logit(self.outputs(self.model, samples)).cpu().numpy(), self.is_positive[samples.labels].cpu().numpy()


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
