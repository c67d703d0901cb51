"""What the loop needs of a run with `--personal` or `--fine-tune-steps`, whether its clients are simulated or real."""

import math
from collections.abc import Mapping

from torch import Tensor

from fedminimax.compute.game import Buffers
from fedminimax.distributed.communicator import Communicator
from fedminimax.tasks import shortfalls
from fedminimax.tasks.task import metric_name
from fedminimax.training.build import Components
from fedminimax.training.own_models import PERSONAL_FIGURE, Model
from fedminimax.training.simulated_owners import SimulatedOwners

REMEDY = "Try more --rounds, or a lower --primal-lr in a new run."


class Personalisation:
    """Under --dp, only `shared` returns something that ε covers. All else here is exact, and is kept private."""

    def __init__(self, components: Components, communicator: Communicator) -> None:
        self._task = components.task
        self._server = components.server
        self._layers = components.worker.personal
        self._owners = components.owners or SimulatedOwners(components, communicator)

    @property
    def has_own_layers(self) -> bool:
        """Without any, the clients' models differ from the shared one only after the last round."""
        return bool(self._layers.state_size)

    def shared(self, z: Tensor, buffers: Buffers) -> Model:
        """Return the model that has the mean of the personal layers, over the rows of the clients that were drawn.

        Where the server may not know that mean, its z has a copy of the layers that the updates have trained.
        """
        if self._layers.are_averaged:
            assert isinstance(self._owners, SimulatedOwners)
            total = self._owners.total_state()
            # A state begins with 1 if its client has been drawn, so the total begins with those clients' weight.
            mean = total / total[0] if total[0] > 0 else total
            z, buffers = self._layers.put_into(mean.to(z.dtype), z, buffers)
        advance = self._server.advance
        return z, advance(z, self._server.buffers) if advance else buffers

    def figures(self, z: Tensor, buffers: Buffers) -> dict[str, float]:
        """Return the figures of the clients' own layers as they are. `z` is the shared model."""
        return self._owners.figures(z, buffers) if self.has_own_layers else {}

    def finish(self, z: Tensor, buffers: Buffers) -> tuple[dict[str, float], dict[str, bytes]]:
        return self._owners.finish(z, buffers)

    def merit(self, figures: Mapping[str, float]) -> float:
        name = next(iter(figures))
        value = figures.get(metric_name(name, "validation"), math.nan)
        return value if self._task.should_rise(name.removeprefix(PERSONAL_FIGURE)) else -value

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float]) -> str:
        """Say how the own models are no better than at the start. Both rows begin with the task's first metric."""
        if not first:
            return ""
        metric = next(iter(first))
        name = PERSONAL_FIGURE + metric
        start = {name: first.get(name, first[metric])}
        reached = final.get(name, math.nan)
        how = shortfalls.against_start(name, start, {name: reached}, self._task.should_rise(metric))
        if math.isnan(reached) and not math.isnan(first.get(name, math.nan)):
            how = f"its {name} is no longer a number"
        return how and f"the clients' own models fall short: {how.replace('its', 'their', 1)}. {REMEDY}"
