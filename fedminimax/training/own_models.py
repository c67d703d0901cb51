"""A client's own model: how it follows from the shared one, its last fine-tuning, and the files that hold it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import safetensors.torch
import torch
from torch import Tensor

from fedminimax.compute.game import Buffers
from fedminimax.config import migrations
from fedminimax.federation import Server
from fedminimax.federation.messages import Rates, Request
from fedminimax.federation.worker import Worker
from fedminimax.utils.text import csv_file

Model = tuple[Tensor, Buffers]
# The figures of the own models, and of the shared model on the same clients, are named by these and a metric.
PERSONAL_FIGURE, SHARED_FIGURE = "personal_", "shared_"


class Owners(Protocol):
    """The clients, simulated or real, as holders of their own layers. Nothing here changes their state.

    A figure is a mean over the clients, by their held-out rows. `z` and `buffers` are the shared model.
    """

    def figures(self, z: Tensor, buffers: Buffers) -> dict[str, float]:
        """Judge each client's model as it is, on the test rows and then on the validation rows."""

    def finish(self, z: Tensor, buffers: Buffers) -> tuple[dict[str, float], dict[str, bytes]]:
        """Fine-tune each client's model, and judge it beside the shared one. Return the figures and any files."""


class OwnModels:
    """Makes one client's model, wherever that client's rows lie. Under --dp such a model is outside ε."""

    def __init__(self, worker: Worker, server: Server) -> None:
        self._worker = worker
        self._server = server
        self._game = server.game
        self._layers = worker.personal

    def of(self, state: Tensor, z: Tensor, buffers: Buffers) -> Model:
        """Return the shared model with a client's own layers in it."""
        if not self._layers.state_size:
            return z, buffers
        z, buffers = self._layers.put_into(state, z, buffers)
        # A private field moves no buffer, so spectral norm's vectors have yet to catch up with these weights.
        advance = self._server.advance
        return z, advance(z, buffers) if advance and self._layers.buffers else buffers

    def fine_tuned(self, client: int, model: Model, round: int, rates: Rates) -> Model:
        """Return a client's model after its last steps, which move its own layers, or all if it has none."""
        layers, steps = self._layers, self._game.task.config.fine_tune_steps
        if not steps:
            return model
        z, buffers = model
        request = Request("fine_tune", round, "fine-tuning", {}, buffers, rates)
        clients, point = self._worker.client_alone(request, client, steps), z[None]
        moves = torch.zeros_like(z).index_fill_(0, layers.places, 1) if layers.state_size else torch.ones_like(z)
        steadying = self._worker.steadying()
        for batch in clients.batches(steps):
            field = clients.field(point, batch)
            point = clients.step(point, steadying(field * moves) if steadying else field).where(moves > 0, z)
        if not point.isfinite().all():
            return model
        return point[0], buffers | {name: clients.buffers[name][0] for name in self._own_buffers(buffers)}

    def weights(self, model: Model) -> dict[str, Tensor]:
        """Return what is a client's own, under the saved model's keys. That leaves out a dual variable."""
        z, buffers = model
        game, saved = self._game, self._game.task.model
        views = game.views(z)
        resident = {name: x for part, network in game.networks.items() for name, x in network.named_buffers(part)}
        slots = self._layers.slots or range(len(views))
        own: list[tuple[Tensor, Tensor]] = [(game.slots[slot].parameter, views[slot]) for slot in slots]
        own += [(resident[name], buffers[name]) for name in self._own_buffers(buffers)]
        keys = {tensor: key for key, tensor in (*saved.named_parameters(), *saved.named_buffers())}
        return {keys[original]: value.to(original.dtype) for original, value in own if original in keys}

    def _own_buffers(self, buffers: Buffers) -> list[str]:
        return list(self._layers.buffers if self._layers.state_size else buffers)


def models_file(
    clients: Sequence[str], weights: Mapping[str, Tensor], round: int, own_facts: Sequence[Mapping[str, Any]] = ()
) -> bytes:
    """Each tensor has a row for each client. `own_facts` have each client's calibration, if the models have any."""
    facts = {"format": migrations.PERSONAL_MODELS.number, "round": round, "clients": list(clients)}
    if own_facts:
        facts["own_facts"] = list(own_facts)
    tensors = {name: rows.cpu().contiguous().clone() for name, rows in weights.items()}
    return safetensors.torch.save(tensors, {"fedminimax": json.dumps(facts)})


def figures_file(names: Sequence[str], table: Mapping[str, Sequence[float]]) -> bytes:
    """For each client, `table` has its number of test rows and then the figures with these names."""
    return csv_file([["client", "rows", *names], *([client, *figures] for client, figures in table.items())])
