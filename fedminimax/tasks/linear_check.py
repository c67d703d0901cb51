"""Whether a model is clearly behind a linear one on the rows that lie here.

That model is ridge regression on standardised inputs, which has a closed form and so needs no rate. For two sides it
fits their indicators. A logistic model is often a little better, so the check errs towards silence. Among more classes,
least squares lets the outer ones mask those between them, so there the model is logistic.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from fedminimax.data import Samples
from fedminimax.data.dataset import WEIGHT
from fedminimax.data.labels import UNKNOWN
from fedminimax.statistics.statistic import Floats, LocalValues
from fedminimax.tasks.scoring import is_continuous
from fedminimax.tasks.task import Task
from fedminimax.tasks.two_classes import TwoClasses
from fedminimax.utils.randomness import stream

# The other games give up some of these figures on purpose.
PLAIN_TASKS, METRICS = ("auc", "classify", "regress"), ("auc", "accuracy", "r2")
# These keep the fit under a second.
MOST_INPUTS, MOST_ROWS = 1024, 10_000
MOST_PRODUCTS, LOGISTIC_STEPS = 10**8, 50
# A gap is clear if it is this large, and so many standard errors by a jackknife over so many parts of the test rows.
LEAST_GAP, ERRORS, PARTS = 0.02, 3, 10


def behind_linear(task: Task) -> str:
    """Say how the model that the task holds is behind, if it is. Every rank calls this."""
    if not _can_be_compared(task):
        return ""
    test, statistics = task.dataset.test, task.held_out_statistics()
    ours = task.values_on(test, statistics)
    linear = LocalValues(statistics, lambda: task.scored(_linear_outputs(task), test))
    metric = next(name for name in task.metrics_from(ours) if name in METRICS)

    def figures(*both: LocalValues) -> list[float]:
        return [task.metrics_from(values)[metric] for values in both]

    reached, reachable = figures(ours, linear)
    if not reachable - reached > LEAST_GAP:
        return ""
    groups = np.arange(len(test)) if test.groups is None else np.unique(test.groups, return_inverse=True)[1]
    if groups.max() + 1 < PARTS:
        return ""
    rests = (np.flatnonzero(groups % PARTS != part) for part in range(PARTS))
    gaps = np.diff([figures(ours.select(rows), linear.select(rows)) for rows in rests])
    if not reachable - reached > ERRORS * math.sqrt((PARTS - 1) * gaps.var()):
        return ""
    return f"its {metric} of {reached:.3f} is clearly behind the {reachable:.3f} of a linear model on the same rows"


def _can_be_compared(task: Task) -> bool:
    dataset, train = task.dataset, task.dataset.train
    has_plain_rows = not (train.is_lazy or train.parts or dataset.lacks_labels or WEIGHT in train.fields)
    return task.config.task in PLAIN_TASKS and has_plain_rows and is_continuous(train) and train.row_size <= MOST_INPUTS


def _linear_outputs(task: Task) -> Tensor:
    """Return those on the test rows, in the form of the task's own network."""
    train, test = task.dataset.train, task.dataset.test
    train = train.select(np.sort(stream(0, "rows of the linear model").permutation(len(train))[:MOST_ROWS]))
    x, targets = train.inputs(slice(None)).flatten(1).cpu().double(), _targets(task, train).cpu().double()
    mean, deviation = x.mean(0), x.std(0, correction=0)
    scale = deviation.where(deviation > 0, math.inf)
    if isinstance(task, TwoClasses) and not task.labels.count:
        weights, offsets = logistic((x - mean) / scale, targets)
    else:
        weights, offsets = ridge((x - mean) / scale, targets - targets.mean(0)), targets.mean(0)
    weights = weights / scale[:, None]
    pieces = (test.inputs(slice(start, start + MOST_ROWS)) for start in range(0, len(test), MOST_ROWS))
    outputs = torch.cat([(piece.flatten(1).cpu().double() - mean) @ weights for piece in pieces]) + offsets
    return outputs.to(task.device)


def _targets(task: Task, train: Samples) -> Tensor:
    if not isinstance(task, TwoClasses):
        mean, deviation = task.output_scaling or task.dataset.target_scaling()
        return (train.targets.reshape(len(train), -1) - mean) / deviation
    targets = task.target_of[train.labels]
    if targets.dim() == 1:
        return one_hot(targets, task.labels.outputs)
    return (2 * targets - 1) * (targets != UNKNOWN)


def logistic(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights and the offsets for centred rows and their indicators, under a standard normal prior."""
    from scipy.optimize import minimize  # torch.optim takes seconds to import.

    step = math.ceil(x.numel() * y.shape[1] / MOST_PRODUCTS)
    x, y = pad(x[::step], (0, 1), value=1), y[::step]

    def loss(flat: Floats) -> tuple[float, Floats]:
        weights = torch.from_numpy(flat).view(x.shape[1], -1)
        logs, penalised = (x @ weights).log_softmax(1), pad(weights[:-1], (0, 0, 0, 1))
        gradient = x.T @ (logs.exp() - y) + penalised
        return float(penalised.square().sum() / 2 - (logs * y).sum()), gradient.flatten().numpy()

    start = np.zeros(x.shape[1] * y.shape[1])
    found = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": LOGISTIC_STEPS}).x
    weights = torch.from_numpy(found).view(x.shape[1], -1)
    return weights[:-1], weights[-1]


def ridge(x: Tensor, y: Tensor) -> Tensor:
    """Return the weights for centred rows, at the penalty that generalised cross-validation chooses."""
    variances, axes = torch.linalg.eigh(x.T @ x)
    variances, products = variances.clamp(min=0), axes.T @ (x.T @ y)
    penalties = len(x) * torch.logspace(-6, 1, 15, dtype=x.dtype)[:, None]
    inverses = 1 / (variances + penalties)
    explained = (inverses * (2 - variances * inverses)) @ products.square().sum(1)
    free_rows = len(x) - 1 - (variances * inverses).sum(1)
    best = ((y.square().sum() - explained) / free_rows.square()).argmin()
    weights: Tensor = axes @ (inverses[best, :, None] * products)
    return weights
