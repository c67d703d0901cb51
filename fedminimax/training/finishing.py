"""From a task as its `__init__` has left it to one that is checked and ready to train."""

import math

from torch import nn

from fedminimax.config.catalog import CHAIN, TABLE_MODELS
from fedminimax.config.privacy import covers_statistics
from fedminimax.data import Partition
from fedminimax.errors import InputError, OneClassError
from fedminimax.statistics.sums import NoisySums
from fedminimax.tasks.groups import TooFewGroupsError
from fedminimax.tasks.task import Task, is_a_metric
from fedminimax.training.access import Answers, access_in, answers_in
from fedminimax.training.forecast import noise_on_shares

# A table's penalty weighs as much as the loss of so many rows does.
ROWS_IN_THE_PENALTY, HIGHEST_PENALTY = 30, 0.02
PATIENT_ROUNDS = 80
# Each of a chain's penalties weighs as much as the loss of so many cells, and more where it must also take out noise.
CELLS_IN_THE_PENALTY, CELLS_UNDER_NOISE = 5, 25


def finish(task: Task, partition: Partition) -> None:
    _introduce(task, partition)
    _check_parts(task)
    _check_statistics(task)
    if covers_statistics(task.config):
        _check_noisy_metrics(task)
    _gather_directions(task)
    task.network_builder.finish(task.model, {**task.primal, **task.dual})
    _check_fine_tuning(task)
    task.take_rows(task.dataset)
    found = against_overfitting(task).items()
    task.config = task.config.settled(**{name: value for name, value in found if name not in task.config.given})


def _introduce(task: Task, partition: Partition) -> None:
    """Tell the task who holds the training rows, and what they will answer."""
    task.correction.access = access_in(task.config, partition)
    # A model that starts trained may know any row. Under privacy, folds would let one row move the others.
    task.may_leave_rows_out = not task.config.init and task.config.dp == "none"
    task.noise_on_shares = noise_on_shares(task) if covers_statistics(task.config) else 0
    if task.correction.found and answers_in(task.config) is Answers.NONE:
        task.warnings.append("the training rows may not be counted, so the game alone approaches the limits.")
    try:
        task.meet(partition)
    except TooFewGroupsError:
        if not covers_statistics(task.config):
            raise
        raise OneClassError(
            "no two groups have enough training rows to show above the privacy noise. Check --protected, join "
            "small groups, or raise --epsilon."
        ) from None


def _check_parts(task: Task) -> None:
    name = type(task).__name__
    for member in ("primal", "dual", "model"):
        if not hasattr(task, member):
            raise InputError(f"{name} does not set self.{member}. Set primal, dual and model in __init__.")
    for key, part in {**task.primal, **task.dual}.items():
        if not isinstance(part, nn.Module | nn.Parameter):
            raise InputError(f"{name}'s {key} is a {type(part).__name__}. Make it an nn.Module or an nn.Parameter.")


def _check_statistics(task: Task) -> None:
    name, statistics = type(task).__name__, task.held_out_statistics()
    if not statistics and type(task).evaluate is Task.evaluate:
        raise InputError(f"{name} has no method evaluate or held_out_statistics. Add one of them.")
    for key, statistic in statistics.items():
        if not isinstance(statistic, task.disclosure(task.config).held_out):
            raise InputError(f"{name}'s statistic {key} is a {type(statistic).__name__}. Make it a Mean.")


def _check_noisy_metrics(task: Task) -> None:
    """The metrics follow from noisy sums only once ε is spent, which is too late to learn that they cannot."""
    statistics = task.held_out_statistics()
    form = NoisySums(statistics)
    try:
        task.metrics_from(form.values(form.blank(), "test"))
    except KeyError as error:
        if error.args[0] not in statistics:
            raise
        raise InputError(
            f"{type(task).__name__}.metrics_from reads {error.args[0]}, which has no bounds, so no noise can hide a "
            "row in it. Give that Mean its bounds, or read it only if `values` has it."
        ) from None


def _gather_directions(task: Task) -> None:
    """Add to the task's `directions` those of its means and of --metrics."""
    statistics = task.held_out_statistics().items()
    of_means = {key: each.direction for key, each in statistics if is_a_metric(each) and each.direction}
    task.directions = {**task.directions, **of_means, **task.added_metrics.directions}
    for metric, direction in task.directions.items():
        if direction not in ("min", "max"):
            raise InputError(f'{type(task).__name__} gives {metric} the direction {direction!r}. Write "min" or "max".')


def _check_fine_tuning(task: Task) -> None:
    if task.network_builder.tuning.start_had_limits and not task.correction.found:
        task.warnings.append(
            "--init keeps limits on its rates, and this run does not. To keep them, give --task constrained with "
            "that run's --constraint, --protected and --slack."
        )
    if not task.config.freeze:
        return
    for key, part in {**task.primal, **task.dual}.items():
        if isinstance(part, nn.Module) and not any(weight.requires_grad for weight in part.parameters()):
            raise InputError(f"--freeze leaves the {key} nothing to train. Name fewer layers.")


def against_overfitting(task: Task, highest_loss: float = math.log(2)) -> dict[str, float]:
    """Return a table's penalty and patience. Under --dp, the noise does their work.

    The fewer the rows, the nearer the penalty keeps the network to a linear model.
    """
    config = task.config
    if config.model == CHAIN and config.recipe == "tuned":
        return _for_a_chain(task)
    if not (config.model in TABLE_MODELS and config.recipe == "tuned" and config.dp == "none"):
        return {}
    # With more classes the loss is higher, but no weight has more to gain.
    loss_of_a_row = min(task.assumed_loss_scale.constant, highest_loss)
    found = {"l2": min(HIGHEST_PENALTY, ROWS_IN_THE_PENALTY * loss_of_a_row / len(task.dataset.train))}
    # A corrected model's figures swing, so a stretch without a better one does not show that training is over.
    if task.can_choose() and not task.correction.found:
        found["patience"] = math.ceil(PATIENT_ROUNDS / config.eval_every)
    return found


def _for_a_chain(task: Task) -> dict[str, float]:
    """L1 keeps the many weak dependences between columns out, and spares the few strong ones."""
    config, train = task.config, task.dataset.train
    cells = CELLS_IN_THE_PENALTY if config.dp == "none" else CELLS_UNDER_NOISE
    found = dict.fromkeys(("l1", "l2"), cells / (len(train) * train.shape[0]))
    if config.dp == "none" and task.can_choose():
        found["patience"] = math.ceil(PATIENT_ROUNDS / config.eval_every)
    return found
