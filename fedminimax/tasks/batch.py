"""The rows that a group of clients steps on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fedminimax.data import Samples
from fedminimax.data.dataset import TARGET, as_columns, fields_in
from fedminimax.utils.inputs import unpacked
from fedminimax.utils.memory import upload
from fedminimax.utils.randomness import stream

# The phase of a batch that the server takes from its own rows.
AT_SERVER = "server"
# The name of the padding's weights among a batch's tensors.
PADDING = "padding"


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
        """Return the batch of these `rows`, whose `inputs` have been fetched."""
        fields = {name: column[rows] for name, column in samples.fields.items()}
        if samples.parts:
            fields |= unpacked(inputs, samples.parts)
        subgroups = None if samples.subgroups is None else samples.subgroups[rows]
        more |= {"subgroups": subgroups, "fields": fields}
        return cls(inputs, samples.labels[rows], *whose_and_when, **more)

    @classmethod
    def of_tensors(cls, tensors: Mapping[str, Tensor], *whose_and_when: Any, samples: int = 0, **more: Any) -> Self:
        """Return the batch that has these `tensors`. Of a padded one, so many `samples` are the clients' own."""
        padding = Padding(tensors[PADDING], samples) if PADDING in tensors else None
        more |= {"subgroups": tensors.get("subgroups"), "padding": padding, "fields": fields_in(tensors)}
        return cls(tensors["inputs"], tensors["labels"], *whose_and_when, **more)

    def tensors(self) -> dict[str, Tensor]:
        """Return all that the batch holds of its rows, by name. Each tensor is [clients, samples, ...]."""
        tensors = {"inputs": self.inputs, "labels": self.labels, **as_columns(self.fields)}
        if self.subgroups is not None:
            tensors["subgroups"] = self.subgroups
        if self.padding:
            tensors[PADDING] = self.padding.weights
        return tensors

    @property
    def targets(self) -> Tensor:
        return self.fields.get(TARGET, self.labels)

    @property
    def samples(self) -> int:
        return self.padding.samples if self.padding else self.labels.numel()

    def of_client(self, index: int) -> "Batch":
        """Return one client's part of a batch that has no padding."""
        one = slice(index, index + 1)
        tensors = {name: tensor[one] for name, tensor in self.tensors().items()}
        rows = self.origin and self.origin.rows_of(self.inputs)
        origin = None if rows is None else Origin.of(tensors["inputs"], rows[one])
        examples = self.examples and self.examples[one]
        return Batch.of_tensors(tensors, self.clients[one], self.run_seed, self.place, examples, origin=origin)

    def twice(self) -> "Batch":
        """Return the batch of a group that has each of these clients in two rows."""
        tensors = {name: torch.cat([tensor, tensor]) for name, tensor in self.tensors().items()}
        clients, examples = 2 * self.clients, self.examples and 2 * self.examples
        return Batch.of_tensors(tensors, clients, self.run_seed, self.place, examples, samples=2 * self.samples)

    def for_members(self, count: int) -> Self:
        """Return the batch with each sample so many times in a row, but for its inputs, which all members share."""

        def repeated(tensor: Tensor) -> Tensor:
            return tensor.repeat_interleave(count, 1)

        changes: dict[str, Any] = {
            "labels": repeated(self.labels),
            "subgroups": None if self.subgroups is None else repeated(self.subgroups),
            "padding": self.padding and self.padding._replace(weights=repeated(self.padding.weights)),
            "fields": {name: repeated(tensor) for name, tensor in self.fields.items()},
        }
        # `replace` would read whose batch this is, which that of a CUDA graph does not say.
        return type(self)(**vars(self) | changes)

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
