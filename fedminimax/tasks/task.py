"""What a task provides. Its losses are written once, for any number of clients stacked along the first dimension."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Protocol, TypeGuard

from torch import Tensor, nn

from fedminimax.config import Config
from fedminimax.config.roles import Role
from fedminimax.config.settings import with_role
from fedminimax.data import Dataset, Partition, Samples, read_dataset
from fedminimax.data.dataset import TargetScaling
from fedminimax.data.needs import LABEL_KINDS, LabelKind, RowNeeds
from fedminimax.data.specs import DataSpec
from fedminimax.distributed.communicator import Communicator, SingleProcess
from fedminimax.errors import InputError
from fedminimax.metrics.binary import Decision, Roc
from fedminimax.models.building import ModelSpec
from fedminimax.models.ensemble import blend_of
from fedminimax.statistics.absence import Absent
from fedminimax.statistics.mean import Mean
from fedminimax.statistics.statistic import HeldOut, LocalValues, Measured, Scored, Statistic, Statistics, Values
from fedminimax.tasks import cross_fitting, shortfalls
from fedminimax.tasks.added_metrics import AddedMetrics
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.correction import Correction
from fedminimax.tasks.disclosure import Disclosure
from fedminimax.tasks.networks import NetworkBuilder, Player
from fedminimax.tasks.scoring import is_continuous, predict
from fedminimax.tasks.table_defaults import for_table

# The columns of metrics.csv that come before a task's own.
COMMON_COLUMNS = ("round", "seconds", "bytes_up", "bytes_down", "gradients", "train_loss")
# With fewer validation rows, or fewer of the rarer side, the best of a run's evaluations is mostly the luckiest.
FEWEST_TO_CHOOSE, FEWEST_OF_A_SIDE = 50, 20
LOGGED = "logged/"
# The settings of every task that trains networks on a dataset.
LEARNING_SETTINGS = with_role(Role.LEARNING)


class Point(Protocol):
    """Each client's own value of z, seen through the names in `Task.primal` and `Task.dual`.

    Methods:
        point[name]: Returns a bare parameter as [clients, ...].
        run(name, inputs, track=True): Runs each client's network on its own inputs, of [clients, samples, ...]. Pass
            `track=False` for an extra pass, which must not update BatchNorm. A network that your task has built may
            return a tuple or a dictionary.

    >>> def perturbed_logits(point: Point, batch: Batch) -> torch.Tensor:
    ...     return point.run("network", batch.inputs + point["perturbation"][:, None])
    """

    def __getitem__(self, variable: str) -> Tensor:
        """[clients, *the variable's shape]"""

    def run(self, network: str, inputs: Tensor, *, track: bool = True) -> Tensor:
        """Each client's network on its own inputs: [clients, samples, ...] to [clients, samples, ...]."""


class Losses(NamedTuple):
    """What each player descends, for each sample: [clients, samples].

    Args:
        primal: The primal player's losses.
        dual: The dual player's. Leave it out for a zero-sum game.
        logged: More figures by name, for each sample or client. The mean of each becomes a column of `metrics.csv`.

    >>> Losses(torch.ones(3, 10)).dual is None
    True
    """

    primal: Tensor
    dual: Tensor | None = None
    logged: Mapping[str, Tensor] = {}


class LossScale(NamedTuple):
    """How much of the loss there is to gain. The automatic rate measures steps against it."""

    # For a network that says nothing, and for one that knows only how common each class is.
    untrained: float = 1
    constant: float = 1


class Clipping(NamedTuple):
    """How to clip each row's field so that the game survives it. By default, the field is clipped as a whole."""

    # One row's dual field, divided by these, is no longer than 1. With them, clipping leaves that field whole.
    dual_bounds: Tensor | None = None
    # Clipping would undo a weight in a row's loss, so this gives each clipped primal field a weight from 0 to 1. It
    # takes the dual player's values, with a line for each row, and the batch of those rows.
    weights: Callable[[Tensor, Batch], Tensor] | None = None
    # How many times as far as usual the automatic rate lets a round move the weights.
    pace: float = 1


@dataclass(frozen=True)
class Evaluation:
    """How good a model is on some rows.

    Args:
        metrics: The figures by name. Validation and TensorBoard go by the first.

    >>> Evaluation({"accuracy": 0.9, "test_loss": 0.3}).metrics["accuracy"]
    0.9
    """

    metrics: dict[str, float]
    roc: Roc | None = None
    # Set when the model has stopped telling its inputs apart; says how.
    collapse: str = ""
    # Generated images as bytes, and how many of them make a row of their grid.
    samples: tuple[Tensor, int] | None = None
    # Generated points or signals.
    arrays: Tensor | None = None
    # Each class's share of the generated and of the real images.
    class_shares: dict[str, tuple[float, float]] = field(default_factory=dict)
    # How the metrics were measured, where they mean nothing without it.
    method: str = ""
    # The words of the method that name its feature network, if it has one.
    network: str = ""
    # The metrics that these samples cannot give, such as an AUC over one class. They are NaN.
    undefined: tuple[str, ...] = ()
    # The sites of a study that the metrics lack. The training loop fills it in.
    absent: Absent = field(default_factory=dict)

    def is_finite(self) -> bool:
        return all(math.isfinite(value) for name, value in self.metrics.items() if name not in self.undefined)

    def compares_with(self, earlier_method: str) -> bool:
        return not earlier_method or self.network in earlier_method


class Inspection(NamedTuple):
    """What a last look at the model finds, where the rows themselves lie."""

    # Parts of report.json.
    report: Mapping[str, Any] = {}
    # How the model falls short, if the look shows that.
    shortfall: str = ""
    # Images as bytes that show training rows, and so may not be shared.
    private_images: Tensor | None = None
    # Real points or signals, which may not be shared either, and as many generated ones.
    private_arrays: tuple[Tensor, Tensor] | None = None
    # Returns further parts of report.json, which take so long that only a finished run's own model gets them.
    costly_report: Callable[[], Mapping[str, Any]] | None = None


class Task(ABC):
    """A game: its players, their losses, and how a model is judged.

    A subclass's `__init__(config, dataset, **task_args)` calls this one, and sets `primal`, `dual` and `model`. You may
    also subclass a built-in task, as in `from fedminimax.tasks import Auc`, and it then keeps that one's defaults,
    but for a table's network, which is `table-net`.

    Attributes:
        config: The run's `Config`.
        dataset: Its `classes` are the labels, `class_sizes()` counts the training rows of each, and `train` is the
            training `Samples`. While a study's task is built, those have a shape and labels, but no inputs.
            Of labels that are numbers, `target_scaling()` returns the mean and the deviation, at sites and under ε too.
        primal, dual: Each player's modules and parameters, by name.
        model: The module that the run saves.
        label_kind: Set it to "number" in the class to get the label of a table or an array as a real number in
            `targets`, or to "class" to refuse any other label.
        higher_is_better: Whether the first metric, by which validation goes, should rise.
        directions: "min" or "max" for any metric, by its name, for sweeps and reports to judge by. A subclass adds to
            its parent's. An entry for the first metric takes the place of `higher_is_better`.
        statistics: What the task takes from the training rows outside its losses, which a private run must name.

    Methods to write:
        losses(point, batch): Returns the `Losses` at a `Point` on a `Batch`.
        held_out_statistics(): Returns a `Mean` for each metric, by name. These add up, so the task gets a report, exact
            figures at real sites, and noisy ones under `--dp`.
        metrics_from(values): Optional. Returns the metrics, if they are not the means themselves. `values[name]` has
            the `mean` of a statistic, or its `means` if it has several columns. A private run's lack the statistics
            that have no bounds.
        evaluate(samples): In place of those two, returns an `Evaluation` on the test or validation `Samples`. Real
            sites' figures are then averaged by their rows, and a private run shares none.
        project(variables): Optional. Moves bare parameters, each [clients, ...], back into their set in place.

    Methods to call:
        classifier(outputs): Returns the network that `--model` names.
        outputs(network, samples): Returns the network's outputs on all the samples, computed across the ranks.

    >>> class Plain(Task):
    ...     def __init__(self, config, dataset):
    ...         super().__init__(config, dataset)
    ...         self.model = self.classifier(outputs=len(dataset.classes))
    ...         self.primal, self.dual = {"network": self.model}, {}
    ...
    ...     def losses(self, point, batch):
    ...         logits = point.run("network", batch.inputs).transpose(1, 2)
    ...         return Losses(torch.nn.functional.cross_entropy(logits, batch.labels, reduction="none"))
    ...
    ...     def held_out_statistics(self):
    ...         return {"accuracy": Mean(lambda outputs, targets: outputs.argmax(1) == targets, bounds=(0, 1))}
    >>> result = train(Config(task=Plain, rounds=2))
    >>> "accuracy" in result.metrics[-1]
    True
    """

    # Which of the settings that only some tasks use are used by this one.
    settings: tuple[str, ...] = (*LEARNING_SETTINGS, "dual_lr")
    label_kind: ClassVar[LabelKind] = "any"
    # What --loss may be, if the task has a choice.
    loss_names: ClassVar[tuple[str, ...]] = ()
    # Validation picks the best model by the first metric that `evaluate` gives.
    higher_is_better: ClassVar[bool] = True
    directions: Mapping[str, str] = {}

    # The players' parts. Their trainable parameters, in this order, make up z = (x, y).
    primal: Player
    dual: Player
    # The last of the primal parts, if they are to step at the dual player's rate.
    at_dual_rate: tuple[str, ...] = ()
    # Whether two networks keep each other's losses from falling. The automatic rate then goes by the steps of both.
    is_adversarial: bool = False
    # What the run saves.
    model: nn.Module
    # A line that tells the user what the task made of the data.
    summary: str = ""
    # Without it, the automatic rate goes by the first loss, or by 1 in a game.
    loss_scale: LossScale | None = None
    # The backward passes that one sample's losses take.
    gradients_per_sample: int = 1
    # Whether the losses depend on the labels.
    learns_labels: bool = True
    # What the task takes from the training rows outside its losses. A private run names these as not covered.
    statistics: tuple[str, ...] = ()
    # The mean and deviation that take the model's outputs to the targets' units. Every saved model has them.
    output_scaling: TargetScaling | None = None
    # Whether an ensemble's members may each leave a fold of the training rows out. The run's builder sets it.
    may_leave_rows_out: bool = False
    # Whether the training rows validate too, each by the members of an ensemble that leave it out.
    validates_out_of_fold: bool = False
    # The deviation of any noise on a class's share of the training rows. The run's builder sets it.
    noise_on_shares: float = 0

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        declared: dict[str, str] = {}
        for ancestor in reversed(cls.__mro__):
            declared.update(vars(ancestor).get("directions", {}))
        cls.directions = declared

    def __init__(self, config: Config, dataset: Dataset) -> None:
        """`dataset` is on the run's device. In a study of real sites it has shapes and counts, but no inputs yet."""
        config = config.settled(**for_table(config, dataset) | self.defaults(config, dataset))
        self._check_settings(config, dataset)
        self.config = config
        self.dataset = dataset
        # The rows by which models are chosen and calibrated, where they lie here.
        self.validation_rows = dataset.validation
        self.warnings = list(dataset.warnings)
        self.added_metrics = AddedMetrics(config.metrics if "metrics" in self.settings else ())
        if dataset.train.is_remote:
            self.added_metrics.check_adding_up()
        self.device = dataset.train.device
        self.network_builder = NetworkBuilder(config, dataset, self.settings)
        self.correction = Correction()
        # For a network whose frozen part need not run again: its outputs on some of a split's rows.
        self.shortcuts: dict[nn.Module, Callable[[Samples, slice], Tensor]] = {}
        self.communicator: Communicator = SingleProcess(self.device)

    def _check_settings(self, config: Config, dataset: Dataset) -> None:
        if self.loss_names and config.loss not in self.loss_names:
            raise InputError(f"--task {config.task} has no --loss {config.loss}. Use {' or '.join(self.loss_names)}.")
        if config.augment and not (len(dataset.train.shape) == 3 and is_continuous(dataset.train)):
            raise InputError("--augment needs images of shape (channels, height, width). Leave it out.")
        if config.patience and dataset.validation is None:
            fix = "Try --validation-share 0.1" if "validation_share" in self.settings else "Leave it out"
            raise InputError(f"--patience needs validation rows, and there are none. {fix}.")

    @classmethod
    def row_needs(cls, config: Config) -> RowNeeds:
        """Return the kind of label, and the columns, that the readers must give this task."""
        if cls.label_kind not in LABEL_KINDS:
            raise InputError(f'{cls.__name__} has the label_kind {cls.label_kind!r}. Write "class" or "number".')
        extends_built_in = bool(config.task_kind)
        return RowNeeds(
            label=cls.label_kind, requires_labels=cls.label_kind != "any", keeps_integers=not extends_built_in
        )

    @classmethod
    def disclosure(cls, config: Config) -> Disclosure:
        """Return what the task tells of a site's rows. A site consents to that before the task is built."""
        out_of_fold = config.model == "table-ensemble" and cross_fitting.may_validate_out_of_fold(config)
        return Disclosure(held_out=(Mean,), out_of_fold=out_of_fold)

    @classmethod
    def for_study(cls, config: Config, has_begun: bool) -> Config:
        """Settle what all the sites of a new study must share, and refuse a setting that would set one apart."""
        return config

    @staticmethod
    def read(spec: DataSpec) -> Dataset:
        return read_dataset(spec)

    def defaults(self, config: Config, dataset: Dataset) -> dict[str, Any]:
        """For the settings that were left out and that the game or the data settles. The run stores them."""
        is_foreign = self.loss_names and config.loss not in self.loss_names and "loss" not in config.given
        return {"loss": self.loss_names[0]} if is_foreign else {}

    def take_rows(self, dataset: Dataset) -> None:
        """Train the networks, which are built by now, on these rows, and judge them by these."""
        self.dataset, self.validation_rows = dataset, dataset.validation
        blend = blend_of(self.model)
        if not (blend and self.may_leave_rows_out):
            return
        # A task's own `evaluate` might run the whole model on the training rows.
        may_validate = type(self).evaluate is Task.evaluate and cross_fitting.may_validate_out_of_fold(self.config)
        self.validates_out_of_fold = may_validate and blend.folds > 1
        if dataset.train.is_remote:
            return
        train = cross_fitting.with_folds(dataset.train, blend.folds)
        self.dataset = replace(dataset, train=train)
        if self.validates_out_of_fold:
            self.validation_rows = cross_fitting.beside_held_out(train, dataset.validation, blend.folds)

    @property
    def validating_splits(self) -> list[Samples]:
        """The splits that make up the `validation_rows`. A study's coordinator knows their sizes and labels."""
        splits = [self.dataset.validation, self.dataset.train if self.validates_out_of_fold else None]
        return [split for split in splits if split]

    def check_rows(self) -> None:  # noqa: B027 - most games take any values
        """Refuse inputs that the game cannot use. It is called wherever rows lie, once the task has them."""

    def meet(self, partition: Partition) -> None:  # noqa: B027 - most games are the same for any clients
        """Learn who holds which rows. This is the last chance to add to the players."""

    @abstractmethod
    def losses(self, point: Point, batch: Batch) -> Losses: ...

    def project(self, variables: Mapping[str, Tensor]) -> None:  # noqa: B027 - most games are unconstrained
        """Move constrained variables, each [clients, ...], back into their set, in place."""

    def under_clipping(self) -> Clipping:
        """Adapt the game to rows whose fields are clipped one by one. Only a run that clips them calls this."""
        return Clipping()

    def dual_rate(self, primal_rate: float) -> float:
        """What `--dual-lr auto` means for this game."""
        return primal_rate

    @property
    def is_a_descent(self) -> bool:
        """Whether the rounds keep their direction at a low rate. A dual player may turn them at any rate."""
        return not self.dual

    @property
    def assumed_loss_scale(self) -> LossScale:
        return self.loss_scale or LossScale()

    @property
    def is_constrained(self) -> bool:
        return type(self).project is not Task.project

    def held_out_statistics(self) -> Statistics:
        """Return the sums over held-out rows from which the metrics and the report follow, by name."""
        return {}

    def metrics_from(self, values: Values) -> dict[str, float]:
        """Return the task's own metrics, the main one first. One that the rows cannot give is NaN."""
        means = (name for name, each in self.held_out_statistics().items() if is_a_metric(each))
        return {name: values[name].mean for name in means if name in values}

    def evaluation_of(self, metrics: dict[str, float], values: Values) -> Evaluation:
        """Return these metrics with what can be drawn and said of the model without its rows."""
        # A mean that is not finite shows divergence, and any other such metric shows only that rows are lacking.
        undefined = (name for name, value in metrics.items() if math.isnan(value) and name not in values)
        return Evaluation(metrics, undefined=tuple(undefined))

    def collapse(self, rows: Scored) -> str:
        """Say how the model has stopped telling these rows apart, if it has."""
        return ""

    def evaluate(self, samples: Samples) -> Evaluation:
        """Measure the parts, which now hold the server's z, on the test or validation rows. Every rank calls this."""
        values = self.values_on(samples, self.held_out_statistics())
        return replace(self.evaluation_of(self.metrics_from(values), values), collapse=self.collapse(values.rows))

    def values_on(self, samples: Samples, statistics: Statistics) -> LocalValues:
        return LocalValues(statistics, lambda: self.scored(self.outputs(self.model, samples), samples))

    def scored(self, outputs: Tensor, samples: Samples) -> Scored:
        """Return the outputs and the targets as statistics and --metrics take them."""
        return Scored(outputs, samples.targets, samples)

    def flipped(self, labels: Tensor) -> Tensor:
        """The labels on which a client trains under the attack label_flip."""
        return len(self.dataset.classes) - 1 - labels

    def told_apart(self) -> dict[str, list[int]]:
        """The labels that the losses tell apart, each with the data's strata that count as it."""
        strata = self.dataset.strata if self.learns_labels else ()
        return {f"label {name}": [index] for index, name in enumerate(strata)}

    def classifier(self, outputs: int, are_logits: bool = True) -> nn.Module:
        """The network that --model names, sized for the data."""
        return self.network_builder.classifier(ModelSpec.of(self.config), outputs, are_logits)

    def outputs(self, network: nn.Module, samples: Samples) -> Tensor:
        """The network's outputs on all the samples: [samples, outputs]. Each rank computes its share."""
        if samples is self.validation_rows and self.validates_out_of_fold and (blend := blend_of(network)):
            with blend.keeping_folds_apart():
                blends = predict(network, samples, self.communicator).unflatten(1, (blend.folds, -1))
            return cross_fitting.out_of_fold(blends, samples)
        is_held_out = samples is self.dataset.test or samples is self.dataset.validation
        return predict(network, samples, self.communicator, self.shortcuts.get(network) if is_held_out else None)

    def prepare(self, communicator: Communicator) -> None:
        """Set up what evaluation needs. Every rank calls this once, and it may communicate."""
        self.communicator = communicator

    def decisions_from(self, validation: Measured | None) -> list[Decision | None]:
        """Return the calibration and threshold of each label that the task scores, where these rows give them."""
        return []

    def calibrating(self, held_out: HeldOut) -> Measured | None:
        """Return what `decisions_from` is to go by."""
        return held_out.validation

    def is_estimated(self, held_out: HeldOut) -> bool:
        """Whether that is an estimate, in the place of the validation rows."""
        return False

    def decisions_at_site(
        self, pooled: Sequence[Decision | None], validation: Measured | None
    ) -> list[Decision | None]:
        """Return a site's own decisions, given the study's and the site's validation rows."""
        return []

    def reversals(self) -> list[str]:
        """Warn of labels that the model ranks the wrong way round on all the rows that lie here."""
        return []

    def rarest_share(self) -> float | None:
        """Return the share of the training rows on the rarest side of any label that the task scores."""
        return None

    def metrics_at_threshold(self, values: Values, validation: Measured | None) -> dict[str, float]:
        """Return the metrics that differ from `metrics_from` at the threshold that the `validation` rows choose."""
        return {}

    def facts_of(self, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        """Return what to save with the model as it now stands."""
        return {}

    def report_of(self, held_out: HeldOut, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        """Return the task's own parts of report.json, wherever the rows lie."""
        return {}

    def inspect(self) -> Inspection:
        """Return what only the rows themselves can show. A study's coordinator has none of them."""
        return Inspection()

    def should_rise(self, first_metric: str) -> bool:
        return self.directions[first_metric] == "max" if first_metric in self.directions else self.higher_is_better

    def merit(self, evaluation: Evaluation) -> float:
        """How good the model is on the validation rows, higher being better. NaN if there are none."""
        metric = next(iter(evaluation.metrics), "")
        value = evaluation.metrics.get(metric_name(metric, "validation"), math.nan)
        return value if self.should_rise(metric) else -value

    def can_choose(self) -> bool:
        """Whether there are enough validation rows to prefer an earlier model to the last."""
        return sum(map(len, self.validating_splits)) >= FEWEST_TO_CHOOSE

    def relapse(self, history: Sequence[Mapping[str, float]]) -> str:
        """How the last of these evaluations has lost what an earlier one had, if that makes it a collapse."""
        return ""

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        """Say how a model with the `final` metrics and this report is no better than knowing nothing, if it is not.

        `first` has the metrics of round 0. It is empty if those are of other sites' rows.
        """
        metric = next(iter(final))
        return shortfalls.against_start(metric, first, final, self.should_rise(metric))


def logged(name: str) -> str:
    """The name under which a user's own scalar travels among the reports."""
    checked_figures({name: 0})
    return LOGGED + name


def metric_name(metric: str, part: str) -> str:
    """Return the column of metrics.csv that has this metric of the test or the validation rows."""
    return metric if part == "test" else f"val_{metric.removeprefix('test_')}"


def checked_figures(metrics: Mapping[str, Any]) -> dict[str, float]:
    if not metrics or any(name in COMMON_COLUMNS or not re.fullmatch(r"[A-Za-z][\w.@/-]*", name) for name in metrics):
        raise InputError(
            f"the task's evaluation or log has the figures {list(metrics)}. Give at least one, each named by a single "
            f"word other than {', '.join(COMMON_COLUMNS)}."
        )
    return {name: value.item() if hasattr(value, "item") else value for name, value in metrics.items()}


def is_a_metric(statistic: Statistic[Any]) -> TypeGuard[Mean]:
    return isinstance(statistic, Mean) and statistic.columns == 1
