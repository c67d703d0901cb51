"""`evaluate`'s figures from statistics that add up, for rows that lie at several sites.

Each kind of label has its own. They are taken of a model's scores, as `Predictions` holds them, and the truth.
"""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from fedminimax.data import Samples
from fedminimax.data.labels import UNKNOWN
from fedminimax.errors import InputError
from fedminimax.inference.scores import calls_one_class, has_own_scale, label_names
from fedminimax.inference.truth import decisions_of
from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.metrics.assessment import Estimate, assess, estimate_within
from fedminimax.metrics.binary import Decision, wilson_interval
from fedminimax.metrics.predictions import ALL, MACRO, RANGES, SHARE, Predictions, TwoSided
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.statistics.mean import Mean
from fedminimax.statistics.scores import AllScores, NoisyScores
from fedminimax.statistics.statistic import Scored, Statistics, Values, widened

Record = dict[str, Any]

# A cut beyond this calls all rows or none.
FARTHEST_CUT = 100
# Under noise, an error counts up to so many deviations of the training targets.
LARGEST_ERROR = 3
CALLS_FOR_A_DEVIATION = 10


class Asked(NamedTuple):
    specificity: float
    resamples: int
    seed: int


class Measure(ABC):
    main_figure: str
    statistics: Statistics

    def __init__(self, model: SavedModel) -> None:
        self.labels = label_names(model)

    def scored(self, predictions: Predictions, inputs: Tensor) -> Scored:
        samples = Samples(inputs, torch.zeros(len(inputs), dtype=torch.int64))
        return Scored(torch.from_numpy(predictions.predicted), torch.from_numpy(predictions.truth), samples)

    @abstractmethod
    def records(self, values: Values, asked: Asked) -> list[Record]:
        """Return what `assess` would of the rows that have these values. A figure that the noise hides is NaN."""

    def calibration(self, values: Values) -> dict[str, Any]:
        return {}


class OfSides(Measure):
    """The scores are counted from each label's cut, which is an edge of the buckets. So no call changes."""

    main_figure = "auc"

    def __init__(self, model: SavedModel) -> None:
        super().__init__(model)
        decisions = decisions_of(model)
        cuts = np.clip([each.cut if each else 0 for each in decisions], -FARTHEST_CUT, FARTHEST_CUT)
        self._decisions = [
            each and each._replace(intercept=each.intercept + each.slope * cut)
            for each, cut in zip(decisions, cuts.tolist(), strict=True)
        ]
        shifts, count = torch.from_numpy(cuts), len(self.labels)
        self.statistics = {"scores": AllScores(count, lambda scores: scores - shifts, bool(model.multilabel))}

    def scored(self, predictions: Predictions, inputs: Tensor) -> Scored:
        rows = super().scored(predictions, inputs)
        return rows._replace(targets=rows.targets.nan_to_num(UNKNOWN))

    def records(self, values: Values, asked: Asked) -> list[Record]:
        records = list(self._of_each_label(values, asked))
        if len(records) > 1:
            ranked = [record for record in records if not math.isnan(record["auc"])]
            auc, precision = (
                statistics.fmean([each[name] for each in ranked] or [math.nan]) for name in ("auc", "average_precision")
            )
            records.append({"label": MACRO, **_named("auc", Estimate(auc)), "average_precision": precision})
        return records

    def calibration(self, values: Values) -> dict[str, Any]:
        curves: dict[str, Any] = {}
        for label, scores, decision in zip(self.labels, values["scores"], self._decisions, strict=True):
            if not isinstance(scores, NoisyScores):  # A curve through noisy counts would show the noise.
                curves |= _as_predictions(label, scores, decision, 0).calibration()
        return curves

    def _of_each_label(self, values: Values, asked: Asked) -> Iterator[Record]:
        for label, scores, decision in zip(self.labels, values["scores"], self._decisions, strict=True):
            yield _ranked(label, scores, decision, asked)


class OfClasses(OfSides):
    main_figure = "accuracy"

    def __init__(self, model: SavedModel) -> None:
        super().__init__(model)
        self.statistics = {
            **self.statistics,
            "accuracy": Mean(lambda scores, truth: (_called(scores) * truth).sum(1), bounds=(0, 1)),
            "calls": Mean(_calls_and_hits, columns=2 * len(self.labels)),
            "losses": Mean(lambda scores, truth: _with_square((softplus(-scores) * truth).sum(1)), columns=2),
        }

    def records(self, values: Values, asked: Asked) -> list[Record]:
        records, accuracy = super().records(values, asked), values["accuracy"]
        if "calls" not in values:
            return [*records, {"label": ALL, **_named("accuracy", Estimate(accuracy.mean))}]
        rows, (calls, hits) = accuracy.rows, values["calls"].totals.round().reshape(2, -1)
        sizes = np.array([scores.positive.sum() for scores in values["scores"]])
        for record, called, right, size in zip(records, calls, hits, sizes, strict=False):
            rejected = rows - size - (called - right)
            record |= _named("sensitivity", _share(right, size)) | _named("specificity", _share(rejected, rows - size))
            record |= _named("ppv", _share(right, called)) | _named("npv", _share(rejected, rows - called))
        recalls = hits[sizes > 0] / sizes[sizes > 0]
        error = math.sqrt((recalls * (1 - recalls) / sizes[sizes > 0]).sum()) / len(recalls)
        overall = _named("accuracy", _share(hits.sum(), rows))
        overall |= _named("balanced_accuracy", estimate_within(SHARE, float(recalls.mean()), error, round(rows)))
        if all(self._decisions):
            loss, square = values["losses"].means
            overall |= _mean("log_loss", loss, square, rows)
        return [*records, {"label": ALL, **overall}]

    def _of_each_label(self, values: Values, asked: Asked) -> Iterator[Record]:
        """A class is called where it is the likeliest, which no threshold on its own score shows."""
        for label, scores, decision in zip(self.labels, values["scores"], self._decisions, strict=True):
            brier = {"brier_score": decision.figures(scores.logits, scores.positive)["brier_score"]} if decision else {}
            yield _ranked(label, scores, None, asked) | brier


class OfNumbers(Measure):
    """The sums are in units of the training targets' deviation, so that bounds and rounding suit any label."""

    main_figure = "rms_error"

    def __init__(self, model: SavedModel) -> None:
        super().__init__(model)
        assert model.targets is not None
        self._means, self._deviations = (np.ravel(model.targets[name]) for name in ("mean", "deviation"))
        self.statistics = {
            "moments": Mean(_moments, columns=7 * len(self.labels)),
            "squares": Mean(
                lambda *both: _errors(*both).square(), bounds=(0, LARGEST_ERROR**2), columns=len(self.labels)
            ),
            "distances": Mean(lambda *both: _errors(*both).abs(), bounds=(0, LARGEST_ERROR), columns=len(self.labels)),
        }

    def scored(self, predictions: Predictions, inputs: Tensor) -> Scored:
        rows = super().scored(predictions, inputs)
        means, deviations = torch.from_numpy(self._means), torch.from_numpy(self._deviations)
        return Scored((rows.outputs - means) / deviations, (rows.targets - means) / deviations, rows.samples)

    def records(self, values: Values, asked: Asked) -> list[Record]:
        records = [{"label": label, **self._of_label(values, place)} for place, label in enumerate(self.labels)]
        if len(records) > 1:
            overall = _named(
                "rms_error", Estimate(math.sqrt(statistics.fmean(each["rms_error"] ** 2 for each in records)))
            )
            for name in {"absolute_error", "r2"} & records[0].keys():
                overall |= _named(name, Estimate(statistics.fmean(each[name] for each in records)))
            records.append({"label": ALL, **dict(sorted(overall.items()))})
        return records

    def _of_label(self, values: Values, place: int) -> Record:
        unit = float(self._deviations[place])
        if "moments" not in values:
            square, distance = (float(values[name].means[place]) for name in ("squares", "distances"))
            return _named("rms_error", Estimate(unit * math.sqrt(square))) | _named(
                "absolute_error", Estimate(unit * distance)
            )
        rows, *totals = values["moments"].totals.reshape(7, -1)[:, place].tolist()
        error, distance, square, fourth, truth, truth_square = (total / rows if rows else math.nan for total in totals)
        squared = _mean("rms_error", unit**2 * square, unit**4 * fourth, rows)
        variance = truth_square - truth**2
        return {
            "rows": round(rows),
            **{name: math.sqrt(value) for name, value in squared.items()},
            **_mean("absolute_error", unit * distance, unit**2 * square, rows),
            **_named("r2", Estimate(1 - square / variance if variance > 1e-9 else math.nan)),
            **_mean("mean_error", unit * error, unit**2 * square, rows),
        }


def measure_for(model: SavedModel) -> Measure:
    if model.sampler or has_own_scale(model):
        raise InputError(
            "a validation judges classes, or the estimates of `regress`, and this model gives neither. Have each site "
            "run `evaluate` or `score` by itself."
        )
    return (OfNumbers if model.targets else OfClasses if calls_one_class(model) else OfSides)(model)


def _as_predictions(label: str, scores: BinaryScores, decision: Decision | None, specificity: float) -> TwoSided:
    return TwoSided([label], scores.logits[:, None], scores.positive[:, None].astype(float), [decision], specificity)


def _ranked(label: str, scores: BinaryScores, decision: Decision | None, asked: Asked) -> Record:
    if not len(scores.logits):
        return {"label": label, "positives": None, **_named("auc", Estimate(math.nan)), "average_precision": math.nan}
    predictions, rows = _as_predictions(label, scores, decision, asked.specificity), np.arange(len(scores.logits))
    (record,) = assess(predictions, None, rows, asked.resamples, asked.seed)
    if not isinstance(scores, NoisyScores):
        return record
    # Resamples know nothing of the noise, so their intervals give way to wider ones, or to none.
    figures = scores.compute(decision)
    record |= {name: math.nan for name in record if name.endswith(("_low", "_high"))}
    record |= _named("auc", Estimate(figures["auc"], *figures["auc_interval"]))
    record |= {"sensitivity_at_specificity": scores.recall_at(1 - asked.specificity)}
    if decision and figures["sensitivity"] is None:
        record |= dict.fromkeys(("sensitivity", "specificity", "ppv", "npv"), math.nan)
    elif decision:
        record |= _rates_under_noise(record, scores, decision, figures["noise"])
    return record | {"average_precision": figures["average_precision"]}


def _rates_under_noise(record: Record, scores: NoisyScores, decision: Decision, margins: Mapping[str, float]) -> Record:
    """Return the rates with intervals that allow for the noise. A predictive value needs enough such calls."""
    found: Record = {}
    for name, side in (("sensitivity", scores.positive), ("specificity", ~scores.positive)):
        rate, rows = record[name], int(side.sum())
        found |= _named(name, Estimate(rate, *widened(rate, wilson_interval(rate * rows, rows), margins[name])))
    called = decision.probability(scores.logits) >= decision.threshold
    for name, calls in (("ppv", called), ("npv", ~called)):
        noise = scores.deviation * math.sqrt(len(np.unique(scores.logits[calls])))
        found |= {} if calls.sum() >= CALLS_FOR_A_DEVIATION * noise else {name: math.nan}
    return found


def _named(figure: str, estimate: Estimate) -> Record:
    return dict(zip((figure, f"{figure}_low", f"{figure}_high"), map(float, estimate), strict=True))


def _share(hits: float, rows: float) -> Estimate:
    if not rows:
        return Estimate(math.nan)
    return estimate_within(SHARE, hits / rows, math.sqrt(hits * (rows - hits) / rows**3), round(rows))


def _mean(figure: str, mean: float, mean_square: float, rows: float) -> Record:
    error = math.sqrt(max(0, mean_square - mean**2) / max(1, rows))
    return _named(figure, estimate_within(RANGES[figure], mean, error, round(rows)))


def _called(scores: Tensor) -> Tensor:
    return torch.zeros_like(scores).scatter_(1, scores.argmax(1, keepdim=True), 1)


def _calls_and_hits(scores: Tensor, truth: Tensor) -> Tensor:
    called = _called(scores)
    return torch.cat([called, called * truth], 1)


def _with_square(values: Tensor) -> Tensor:
    return torch.stack([values, values.square()], 1)


def _errors(estimates: Tensor, truth: Tensor) -> Tensor:
    return (estimates - truth).nan_to_num()


def _moments(estimates: Tensor, truth: Tensor) -> Tensor:
    errors, known = _errors(estimates, truth), truth.nan_to_num()
    return torch.cat([~truth.isnan(), errors, errors.abs(), errors**2, errors**4, known, known**2], 1)
