"""Each client's own model: how it does on that client's held-out rows, its last fine-tuning, and its file."""

import csv
import io
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fedminimax.compute.game import Buffers
from fedminimax.compute.personal import OWN
from fedminimax.config import migrations
from fedminimax.config.model_files import PERSONAL
from fedminimax.config.privacy import covers_statistics
from fedminimax.data import Partition, Samples
from fedminimax.data.dataset import Indices
from fedminimax.distributed.communicator import Communicator, SingleProcess
from fedminimax.errors import InputError
from fedminimax.federation.messages import Request
from fedminimax.tasks import shortfalls
from fedminimax.training.build import Components
from fedminimax.utils.capacity import check_memory
from fedminimax.utils.text import as_text

Model = tuple[Tensor, Buffers]
# For each client: its held-out rows, its own model's figure on them, and the shared model's.
Table = dict[int, list[float]]


class Personalisation:
    """A rank works on the clients whose state it holds. Nothing here changes that state.

    Under --dp, only `shared` returns something that ε covers. All else here is exact, and is kept private.
    """

    def __init__(self, components: Components, communicator: Communicator) -> None:
        self._components = components
        self._communicator = communicator
        self._task = components.task
        self._server = components.server
        self._game = components.server.game
        self._worker = components.worker
        self._layers = components.worker.personal
        partition, data = components.partition, self._task.dataset
        self._mine = range(communicator.rank, len(partition), communicator.world_size)
        held_out = {"": data.test, "val_": data.validation}
        self._held_out = {key: (part, _dealt(part, data.train, partition)) for key, part in held_out.items() if part}
        self._metric = ""
        if self._task.is_contest or "dataset" not in self._task.settings:
            raise InputError(
                f"--task {components.config.task} is not judged on held-out rows, so no client can be judged on its "
                "own. Leave --personal and --fine-tune-steps out."
            )
        self._kept = self._layers.slots or range(len(self._game.slots))
        size = sum(self._game.slots[slot].parameter.nbytes for slot in self._kept) * len(partition)
        check_memory(f"saving {len(partition):,} clients' own models", 3 * size, "Name fewer --personal layers.")

    def shared(self, z: Tensor, buffers: Buffers) -> Model:
        """Return the model that has the mean of the personal layers, over the rows of the clients that were drawn.

        Under --dp client their exact mean is outside ε. The server's z has a copy that the noisy updates have trained.
        """
        if self._layers.state_size and not self._layers.server_has_copy:
            z, buffers = self._with(self._mean_state().to(z.dtype), z, buffers)
        advance = self._server.advance
        return z, advance(z, self._server.buffers) if advance else buffers

    def figures(self, z: Tensor, buffers: Buffers) -> dict[str, float]:
        """Return the means over the clients, by their own layers as they are. `z` is the shared model."""
        if not self._layers.state_size:
            return {}
        tables = {key: Table() for key in self._held_out}
        with self._alone():
            for client in self._mine:
                own = self._model_of(client, z, buffers)
                for key, table in tables.items():
                    table[client] = self._judged(client, key, own)
        return {f"{key}personal_{self.metric}": _mean(self._of_all(table), 1) for key, table in tables.items()}

    def merit(self, figures: Mapping[str, float]) -> float:
        if covers_statistics(self._components.config):
            return math.nan  # A choice by exact figures would tell of the validation rows.
        value = figures.get(f"val_personal_{self.metric}", math.nan)
        return value if self._task.should_rise(self.metric) else -value

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float]) -> str:
        name = f"personal_{self.metric}"
        start = {name: first.get(name, first[self.metric])}
        how = shortfalls.against_start(name, start, final, self._task.should_rise(self.metric))
        return how and f"the clients' own models fall short: {how.replace('its', 'their', 1)}."

    def finish(self, z: Tensor, buffers: Buffers) -> tuple[dict[str, float], dict[str, bytes]]:
        """Fine-tune each client's model, and judge it beside the shared one. Returns the means, and the files."""
        table, rows, game = Table(), [], self._game
        names = list(self._layers.buffers if self._layers.state_size else buffers)
        with self._alone():
            for client in self._mine:
                own = self._fine_tuned(client, z, buffers)
                table[client] = self._judged(client, "", own, (z, buffers))
                views = game.views(own[0])
                parts = [*(views[slot] for slot in self._kept), *(own[1][name] for name in names)]
                rows.append(torch.cat([z.new_tensor([client]).double(), *(part.flatten().double() for part in parts)]))
        like = [*(game.slots[slot].parameter for slot in self._kept), *(buffers[name] for name in names)]
        sizes = [1, *(tensor.numel() for tensor in like)]
        matrix = self._communicator.concatenate(torch.stack(rows) if rows else z.new_zeros(0, sum(sizes)).double())
        _, *columns = matrix[matrix[:, 0].argsort()].cpu().split(sizes, dim=1)
        tensors = [rows.reshape(-1, *one.shape).to(one.dtype) for rows, one in zip(columns, like, strict=True)]
        table = self._of_all(table)
        means = {f"personal_{self.metric}": _mean(table, 1), f"shared_{self.metric}": _mean(table, 2)}
        return means, {PERSONAL: self._file(tensors, names), "personal.csv": self._csv(table)}

    @property
    def metric(self) -> str:
        """The task's first. Every rank finds it by itself."""
        if not self._metric:
            with self._alone(), torch.no_grad():
                self._metric = next(iter(self._task.evaluate(self._task.dataset.test).metrics))
        return self._metric

    def _state_of(self, client: int) -> Tensor:
        return self._worker.state_of([client])[OWN][0]

    def _mean_state(self) -> Tensor:
        """A state begins with 1 if its client has been drawn, so the first value of their sum counts those rows."""
        sizes = self._components.partition.sizes
        total = torch.zeros(self._layers.state_size, dtype=torch.float64, device=self._task.device)
        for client in self._mine:
            total.add_(self._state_of(client), alpha=int(sizes[client]))
        total = self._communicator.sum(total)
        return total / total[0].clamp(min=1)

    def _with(self, state: Tensor, z: Tensor, buffers: Buffers) -> Model:
        weights, statistics = self._layers.unpacked(state[None], z, buffers)
        own = z.index_copy(0, self._layers.places, weights[0])
        return own, buffers | {name: rows[0] for name, rows in statistics.items()}

    def _model_of(self, client: int, z: Tensor, buffers: Buffers) -> Model:
        """Return the shared model with a client's own layers in it."""
        if not self._layers.state_size:
            return z, buffers
        z, buffers = self._with(self._state_of(client), z, buffers)
        # A private field moves no buffer, so spectral norm's vectors have yet to catch up with these weights.
        advance = self._server.advance
        return z, advance(z, buffers) if advance and self._layers.buffers else buffers

    def _fine_tuned(self, client: int, z: Tensor, buffers: Buffers) -> Model:
        """Return a client's model after its last steps, which move its own layers, or all if it has none."""
        server, layers, steps = self._server, self._layers, self._components.config.fine_tune_steps
        z, buffers = self._model_of(client, z, buffers)
        if not steps:
            return z, buffers
        request = Request("fine_tune", server.round, "fine-tuning", {}, buffers, server.last_rates)
        clients, point = self._worker.client_alone(request, client, steps), z[None]
        moves = torch.zeros_like(z).index_fill_(0, layers.places, 1) if layers.state_size else torch.ones_like(z)
        for batch in clients.batches(steps):
            point = clients.step(point, clients.field(point, batch)).where(moves > 0, z)
        if not point.isfinite().all():
            return z, buffers
        own = layers.buffers if layers.state_size else buffers
        return point[0], buffers | {name: clients.buffers[name][0] for name in own}

    def _judged(self, client: int, key: str, *models: Model) -> list[float]:
        samples, dealt = self._held_out[key]
        if not len(rows := dealt[client]):
            return [0, *[math.nan] * len(models)]
        own, figures = samples.select(rows), []
        for model in models:
            self._game.write(*model)
            self._game.evaluate()
            with torch.no_grad():
                figures.append(float(next(iter(self._task.evaluate(own).metrics.values()))))
        return [len(rows), *figures]

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Within it, a rank evaluates without the others."""
        usual, self._task.communicator = self._task.communicator, SingleProcess(self._task.device)
        try:
            yield
        finally:
            self._task.communicator = usual

    def _of_all(self, table: Table) -> Table:
        return dict(sorted(pair for pairs in self._communicator.gather_json(list(table.items())) for pair in pairs))

    def _file(self, tensors: list[Tensor], buffers: list[str]) -> bytes:
        """Under the keys of the saved model. What is not a part of that, such as a dual variable, is left out."""
        game, partition, model = self._game, self._components.partition, self._task.model
        keys = {tensor: key for key, tensor in (*model.named_parameters(), *model.named_buffers())}
        resident = {name: x for part, network in game.networks.items() for name, x in network.named_buffers(part)}
        originals = [*(game.slots[slot].parameter for slot in self._kept), *map(resident.get, buffers)]
        own = {keys[one]: rows.contiguous() for one, rows in zip(originals, tensors, strict=True) if one in keys}
        facts = {"format": migrations.PERSONAL_MODELS.number, "round": self._server.round}
        names = list(map(partition.name, range(len(partition))))
        return safetensors.torch.save(own, {"fedminimax": json.dumps(facts | {"clients": names})})

    def _csv(self, table: Table) -> bytes:
        name, text = self._components.partition.name, io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["client", "rows", f"personal_{self.metric}", f"shared_{self.metric}"])
        writer.writerows([as_text(name(client)), *figures] for client, figures in table.items())
        return text.getvalue().encode()


def _mean(table: Table, column: int) -> float:
    """By rows, over the clients whose figure is defined."""
    defined = [(row[0], row[column]) for row in table.values() if not math.isnan(row[column])]
    return float(np.average([x for _, x in defined], weights=[n for n, _ in defined])) if defined else math.nan


def _dealt(held_out: Samples, train: Samples, partition: Partition) -> Partition:
    """A client's own rows, where the data says whose they are. Else each class is dealt as its training rows are."""
    if held_out.owners is not None and partition.names is not None:
        places = {name: client for client, name in enumerate(partition.names.tolist())}
        owners: Indices = np.array([places.get(name, -1) for name in held_out.owners.tolist()])
    else:
        labels, trained = held_out.strata, train.strata
        owners = np.full(len(labels), -1)
        for label in np.intersect1d(labels, trained).tolist():
            ends, rows = partition.counts_of(train, [label]).cumsum(), np.flatnonzero(labels == label)
            owners[rows] = ends.searchsorted((np.arange(len(rows)) + 0.5) * ends[-1] / len(rows))
    rows = np.flatnonzero(owners >= 0)
    return Partition.of_runs(
        rows[owners[rows].argsort(kind="stable")], np.bincount(owners[rows], minlength=len(partition))
    )
