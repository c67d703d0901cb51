"""The sites' own models, of which the coordinator hears only figures."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from fedminimax.compute.game import Buffers
from fedminimax.config import migrations
from fedminimax.config.model_files import FOR_SITES, PERSONAL_FIGURES
from fedminimax.runs.storage.saved import read_model_file
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.coordinator.client_proxy import ClientProxy, instruction
from fedminimax.sites.coordinator.dispatcher import Dispatcher, Poll
from fedminimax.sites.coordinator.held_rows import CELLS, RowsAtSites
from fedminimax.sites.coordinator.secure_sum import Question, SecureSum
from fedminimax.sites.coordinator.transport import SiteTransport
from fedminimax.sites.figures import Figures, check_metrics, figures_in, mean_of, usual_metrics
from fedminimax.sites.masks import figures as masked
from fedminimax.sites.wire import MalformedError, Message, under
from fedminimax.statistics.absence import OWN_MODELS
from fedminimax.statistics.sums import PARTS, Sizes
from fedminimax.training.build import Components
from fedminimax.training.own_models import PERSONAL_FIGURE, SHARED_FIGURE, figures_file


class SiteOwners:
    def __init__(
        self,
        dispatcher: Dispatcher,
        components: Components,
        transport: SiteTransport,
        sums: SecureSum | None,
        rows: RowsAtSites,
        write: Callable[[str, bytes], None],
    ) -> None:
        """`write` puts a file into the run's folder."""
        self._dispatcher, self._transport, self._sums, self._write = dispatcher, transport, sums, write
        self._answered = rows.answered
        self._task, self._server = components.task, components.server
        self._rows = dict(zip(transport.states(), components.partition.sizes.tolist(), strict=True))

    def figures(self, z: Tensor, buffers: Buffers) -> dict[str, float]:
        means, _ = self._hear(pb.OwnModel(round=self._server.round), z, buffers)
        return means

    def finish(self, z: Tensor, buffers: Buffers) -> tuple[dict[str, float], dict[str, bytes]]:
        """Each site saves its model when it is handed the shared one, which may be after a restart."""
        asked = {"round": self._server.round, "steps": self._task.config.fine_tune_steps}
        order = pb.OwnModel(is_final=True, rate=self._server.last_rates.primal, **asked)
        means, own = self._hear(order, z, buffers)
        facts = {"format": migrations.FOR_SITES.number, **asked, "rate": order.rate, "states": self._transport.states()}
        self._write(FOR_SITES, safetensors.torch.save(_tensors(z, buffers), {"fedminimax": json.dumps(facts)}))
        table = {
            site: [figures.sizes["test"], *(mean_of(name, [figures]) for name in means)]
            for site, figures in own.items()
        }
        return means, {PERSONAL_FIGURES: figures_file(list(means), table)} if table else {}

    def _hear(self, order: pb.OwnModel, z: Tensor, buffers: Buffers) -> tuple[dict[str, float], dict[str, Figures]]:
        """Return the means of the own models' figures, and those that single sites have told of themselves."""
        if self._task.config.dp != "none":
            return {}, {}  # ε does not cover them, so they stay at the sites.
        states, title = self._transport.states(), f"the own models of round {order.round}"
        tensors = _tensors(z, buffers) | under("correction", self._task.correction.found)

        def body(site: str) -> dict[str, object]:
            return {"own_model": order, "state": states[site]}

        if self._sums:
            like = masked.like({})
            question = Question(title, order.round, list(states), tensors, body, like, "own", CELLS, rows=self._rows)
            answers, own = self._hear_masked(self._sums, question)
        else:
            poll = Poll(title, {site: instruction(tensors, **body(site)) for site in states}, _read)
            own = dict(sorted(self._dispatcher.gather(poll).answers.items()))
            answers, self._answered[OWN_MODELS] = list(own.values()), set(own)
        return {name: mean_of(name, answers) for name in usual_metrics(answers)}, own

    def _hear_masked(self, sums: SecureSum, question: Question) -> tuple[list[Figures], dict[str, Figures]]:
        total, own = sums.total(question), {}
        self._answered[OWN_MODELS] = set(total.answers)
        try:
            for site, answer in total.answers.items():
                if answer.figures.HasField("rows"):
                    own[site] = _figures_in(
                        answer.figures, {part: getattr(answer.figures.rows, part) for part in PARTS}
                    )
            return [_checked(masked.figures_in(total.addend, {}))], own
        except (MalformedError, ValueError, TypeError, ZeroDivisionError) as error:
            self._dispatcher.journal.note("an evaluation", "is rejected", f"the sites sent {error}")
            return [], {}


def last_orders(folder: Path) -> tuple[pb.OwnModel, Mapping[str, int], dict[str, Tensor]]:
    """Return what the sites of a finished study make their own models from: the order, their states and the model."""
    tensors, facts = read_model_file(folder / FOR_SITES, migrations.FOR_SITES)
    order = pb.OwnModel(round=facts["round"], is_final=True, steps=facts["steps"], rate=facts["rate"])
    return order, facts["states"], tensors


def _tensors(z: Tensor, buffers: Buffers) -> dict[str, Tensor]:
    named = {"z": z, **under("buffers", buffers)}
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in named.items()}


def _read(proxy: ClientProxy, answer: Message[pb.Answer]) -> Figures:
    return _figures_in(answer.message.figures, {part: proxy.rows(part) for part in PARTS})


def _figures_in(message: pb.Figures, sizes: Sizes) -> Figures:
    return _checked(figures_in(message, {}, sizes))


def _checked(figures: Figures) -> Figures:
    check_metrics(figures.metrics)
    if not all(name.removeprefix("val_").startswith((PERSONAL_FIGURE, SHARED_FIGURE)) for name in figures.metrics):
        raise MalformedError("figures that are not those of an own model")
    return figures
