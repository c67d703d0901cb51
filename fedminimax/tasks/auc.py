"""AUC maximisation as a game (Ying, Wen, Lyu, "Stochastic Online AUC Maximization", NeurIPS 2016).

With a score s in [0, 1] and the positive share p, minimise over (network, a, b) and maximise over α the mean of

    (1−p)(s−a)²·[pos] + p(s−b)²·[neg] + 2(1+α)·(p·s·[neg] − (1−p)·s·[pos]) − p(1−p)·α²

Nothing is divided by a count within the batch, so a client may hold a single class.
"""

import math

import torch
from torch import Tensor, nn

from fedminimax.config import Config
from fedminimax.config.data_kinds import TABULAR, kind_of
from fedminimax.config.settings import adapted
from fedminimax.data import Dataset, Samples
from fedminimax.errors import InputError
from fedminimax.metrics.roc import roc_curve
from fedminimax.tasks.scoring import as_rows, constant_outputs, logit, only_kind, positive_classes, rarest_class
from fedminimax.tasks.task import LEARNING_SETTINGS, Batch, Evaluation, Losses, Point
from fedminimax.tasks.two_classes import TwoClasses


class Auc(TwoClasses):
    is_positive: Tensor
    settings = (*LEARNING_SETTINGS, "positive", "dual_lr", "quantize")
    statistics = ("the positive share",)

    def __init__(self, config: Config, dataset: Dataset) -> None:
        if not config.positive and len(dataset.classes) > 2 and kind_of(config.dataset) in TABULAR:
            # In a table, the rarest of several labels is as often a slip of the pen as a finding.
            sizes = [f"{name!r} ({size:,})" for name, size in zip(dataset.classes, dataset.class_sizes(), strict=True)]
            raise InputError(
                f"the label has {len(sizes)} values: {', '.join(sizes[:12])}. Name the positive ones with --positive, "
                "or use --task classify."
            )
        super().__init__(adapted(config, positive=config.positive or rarest_class(dataset)), dataset)
        self.is_positive = positive_classes(dataset, self.config.positive)
        self.p = self.is_positive[dataset.train.labels].double().mean().item()
        self.model = self.classifier(outputs=2)
        self.a, self.b, self.alpha = (nn.Parameter(torch.zeros(1)) for _ in range(3))
        self.primal = {"network": self.model, "a": self.a, "b": self.b}
        self.dual = {"alpha": self.alpha}
        reason = "" if config.positive else " (the rarest; --positive changes it)"
        labels = ",".join(map(str, self.config.positive))
        self.summary = f"positive label {labels}{reason}: {self.p:.1%} of the training rows"
        for part, samples in (("test", dataset.test), ("validation", dataset.validation)):
            if samples and (kind := only_kind(self.is_positive, samples)):
                if part == "validation" and config.patience:
                    raise InputError(
                        f"--patience has no AUC to go by: every validation row is {kind}. Raise --validation-share."
                    )
                self.warnings.append(f"every {part} row is {kind}, so the {part} AUC is undefined.")

    def losses(self, point: Point, batch: Batch) -> Losses:
        scores = logit(as_rows(point.run("network", batch.inputs), batch.labels)).sigmoid()
        return Losses(self._loss(scores, self.is_positive[batch.labels], point["a"], point["b"], point["alpha"]))

    def _loss(self, s: Tensor, positive: Tensor, a: Tensor, b: Tensor, alpha: Tensor) -> Tensor:
        p = self.p
        signed = p - positive.to(s.dtype)  # −(1−p) for a positive, p for a negative
        spread = signed.abs() * (s - torch.where(positive, a, b)).square()
        return spread + (1 + alpha) * (2 * signed * s) - p * (1 - p) * alpha.square()

    def evaluate(self, samples: Samples) -> Evaluation:
        logits = logit(self.outputs(self.model, samples))
        scores, positive = logits.sigmoid(), self.is_positive[samples.labels]
        test_loss = self._loss(scores, positive, self.a, self.b, self.alpha).mean().item()
        if only_kind(self.is_positive, samples):
            return Evaluation({"auc": math.nan, "test_loss": test_loss}, undefined=("auc",))
        # Saturated scores tie where their logits still rank.
        roc = roc_curve(logits, positive)
        collapse = constant_outputs(logits) or _saturation(scores, positive)
        return Evaluation({"auc": roc.auc, "test_loss": test_loss}, roc, collapse)


def _saturation(scores: Tensor, positive: Tensor) -> str:
    stuck = torch.minimum(scores, 1 - scores).mean() < 1e-3
    separated = scores[positive].mean() - scores[~positive].mean() > 0.01
    return "the scores are stuck at 0 or 1 for both classes" if stuck and not separated else ""
