"""A site's own model, under `--personal` or `--fine-tune-steps`. It never leaves, and under --dp nor do its figures."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fedminimax.config.model_files import PERSONAL, PERSONAL_FIGURES
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.figures import Figures
from fedminimax.sites.site.work import Work
from fedminimax.sites.wire import MalformedError, out_of
from fedminimax.tasks.evaluator import Evaluator
from fedminimax.tasks.task import metric_name
from fedminimax.training.own_models import PERSONAL_FIGURE, SHARED_FIGURE, Model, OwnModels, figures_file, models_file


class OwnModel:
    """The shared model as an instruction brings it, and the site's own that follows from it and from a state."""

    def __init__(self, work: Work, order: pb.OwnModel, state: int, tensors: Mapping[str, Tensor]) -> None:
        components, device = work.components, work.task.device
        steps = components.config.fine_tune_steps if order.is_final else 0
        if not components.is_personalised or order.steps != steps:
            raise MalformedError("a request for another own model than the study has")
        work.show(tensors)
        self._work, self._order = work, order
        self._models = OwnModels(components.worker, components.server)
        buffers = {name: buffer.to(device) for name, buffer in out_of("buffers", tensors).items()}
        self._shared: Model = tensors["z"].to(device), buffers
        self._own = self._models.of(work.own_layers(state), *self._shared)
        if order.is_final:
            self._own = self._models.fine_tuned(work.client, self._own, order.round, work.rates_at(order.rate))

    def metrics(self) -> dict[str, float]:
        """Return the exact figures, which stay at the site."""
        return self._named(self._exact(self._own), self._exact(self._shared) if self._order.is_final else {})

    def figures(self) -> Figures:
        """Return what the site tells, which rests on no fewer rows than its other figures do."""
        if self._work.task.config.dp != "none":
            raise MalformedError("a request for the figures of an own model, which ε does not cover")
        own = self._told(self._own)
        metrics = self._named(own.metrics, self._told(self._shared).metrics if self._order.is_final else {})
        return Figures(own.sizes, {}, {name: x if math.isfinite(x) else math.nan for name, x in metrics.items()})

    def files(self) -> dict[str, bytes]:
        """Return the model, calibrated on the site's validation rows, and its figure beside the shared model's."""
        work, metrics = self._work, self.metrics()
        self._show(self._own)
        facts = Evaluator(work.task, work.rows).saved_facts()
        weights = {key: value[None] for key, value in self._models.weights(self._own).items()}
        return {
            PERSONAL_FIGURES: figures_file(list(metrics), {work.site: [len(work.dataset.test), *metrics.values()]}),
            PERSONAL: models_file([work.site], weights, self._order.round, [facts]),
        }

    def _named(self, own: Mapping[str, float], shared: Mapping[str, float]) -> dict[str, float]:
        """Return the task's first metric: beside the shared model's at the end, and else with the validation rows'."""
        metric = next(iter(own))
        name, of_validation = PERSONAL_FIGURE + metric, metric_name(metric, "validation")
        figures = {name: own[metric]}
        if shared:
            figures[SHARED_FIGURE + metric] = shared[metric]
        elif of_validation in own:
            figures[metric_name(name, "validation")] = own[of_validation]
        return figures

    def _exact(self, model: Model) -> dict[str, float]:
        self._show(model)
        return self._work.rows.evaluate_all().metrics

    @torch.no_grad()
    def _told(self, model: Model) -> Figures:
        self._show(model)
        rows = self._work.rows
        return self._work.questionnaire.exact_answer(rows.evaluate_all(), rows.held_out())

    def _show(self, model: Model) -> None:
        game = self._work.components.engine.game
        game.write(*model)
        game.evaluate()
