"""The rows that a group of clients steps on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fedminimax.data import Samples
from fedminimax.data.dataset import TARGET
from fedminimax.utils.inputs import unpacked
from fedminimax.utils.memory import upload
from fedminimax.utils.randomness import stream

# The phase of a batch that the server takes from its own rows.
AT_SERVER = "server"


class Padding(NamedTuple):
    """Clients with unequal batches step together by repeating rows, which then have no weight."""

    # [clients, samples]. The plain mean of a client's losses times these is the mean over its own samples.
    weights: Tensor
    # How many samples are their own, of all the clients.
    samples: int


class Origin(NamedTuple):
    """The training rows, [clients, samples], that some inputs were fetched from."""

    rows: Tensor
    inputs: Tensor
    version: int

    @classmethod
    def of(cls, inputs: Tensor, rows: Tensor) -> Self:
        return cls(rows, inputs, inputs._version)

    def rows_of(self, inputs: Tensor) -> Tensor | None:
        """None if these are other inputs, or have been changed since."""
        return self.rows if inputs is self.inputs and inputs._version == self.version else None


@dataclass(frozen=True)
class Batch:
    """One batch for each client of a group.

    Attributes:
        inputs, labels, targets: Tensors of [clients, samples, ...], as in `Samples`.
        fields: The rows' other numbers, and each of several inputs, by name. `inputs` then has those packed.

    Methods:
        uniform(purpose, *shape): Returns noise on [0, 1) for each sample, the same at every use of the batch.

    >>> def jittered(batch: Batch) -> torch.Tensor:
    ...     return batch.inputs + 0.1 * batch.uniform("jitter", *batch.inputs.shape[2:])
    """

    inputs: Tensor  # [clients, samples, ...]
    labels: Tensor  # [clients, samples]
    clients: list[int]
    run_seed: int
    place: tuple[int, str, int]  # round, phase, step
    # Where each example is a row of its own, as under example-level privacy: its place among its client's rows.
    examples: list[int] | None = None
    subgroups: Tensor | None = None  # [clients, samples], where the data has them
    padding: Padding | None = None
    origin: Origin | None = None
    fields: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, samples: Samples, inputs: Tensor, rows: Tensor, *whose_and_when: Any, **more: Any) -> Self:
        """`inputs` are those of the `rows`."""
        fields = samples.fields_of(rows) | (unpacked(inputs, samples.parts) if samples.parts else {})
        more |= {"subgroups": samples.subgroups_of(rows), "fields": fields}
        return cls(inputs, samples.labels[rows], *whose_and_when, **more)

    @property
    def targets(self) -> Tensor:
        return self.fields.get(TARGET, self.labels)

    @property
    def samples(self) -> int:
        return self.padding.samples if self.padding else self.labels.numel()

    def of_client(self, index: int) -> "Batch":
        one = slice(index, index + 1)
        examples = self.examples and self.examples[one]
        subgroups = None if self.subgroups is None else self.subgroups[one]
        inputs, labels, clients = self.inputs[one], self.labels[one], self.clients[one]
        rows = self.origin and self.origin.rows_of(self.inputs)
        origin = None if rows is None else Origin.of(inputs, rows[one])
        fields = {name: column[one] for name, column in self.fields.items()}
        return Batch(inputs, labels, clients, self.run_seed, self.place, examples, subgroups, None, origin, fields)

    def twice(self) -> "Batch":
        """For a group that has each of these clients in two rows."""

        def doubled(rows: Tensor) -> Tensor:
            return torch.cat([rows, rows])

        subgroups = None if self.subgroups is None else doubled(self.subgroups)
        padding = self.padding and Padding(doubled(self.padding.weights), 2 * self.padding.samples)
        inputs, labels, examples = doubled(self.inputs), doubled(self.labels), self.examples and 2 * self.examples
        fields = {name: doubled(column) for name, column in self.fields.items()}
        return Batch(
            inputs, labels, 2 * self.clients, self.run_seed, self.place, examples, subgroups, padding, None, fields
        )

    def streams(self, purpose: str) -> list[np.random.Generator]:
        """A generator for each client. Noise drawn from them belongs to the batch: every use of it sees the same."""
        owners = zip(self.clients, *[self.examples] if self.examples else [], strict=True)
        return [stream(self.run_seed, purpose, *self.place, *owner) for owner in owners]

    def uniform(self, purpose: str, *shape: int) -> Tensor:
        """Noise on [0, 1) for each sample: [clients, samples, *shape]."""
        draws = [rng.random((self.labels.shape[1], *shape), dtype=np.float32) for rng in self.streams(purpose)]
        return upload(
            np.stack(draws), self.inputs.device, self.inputs.dtype if self.inputs.is_floating_point() else None
        )
