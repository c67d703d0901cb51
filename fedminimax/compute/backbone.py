"""A frozen backbone gives a row the same features all through a run, so they are computed once."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from fedminimax.compute.fusion.tracing import whole_state
from fedminimax.data import Samples
from fedminimax.data.dataset import Indices
from fedminimax.data.images.cache import fits
from fedminimax.models.false_warnings import without_gradients
from fedminimax.models.traces import traceless
from fedminimax.models.trials import evaluating
from fedminimax.tasks.scoring import rows_per_pass
from fedminimax.utils.inputs import in_precision
from fedminimax.utils.memory import upload
from fedminimax.utils.randomness import borrowed_generators, draws_from_torch

# A smaller network gains more from stepping many clients together.
FEWEST_FROZEN = 200_000
# Than those of an evaluation, since a pass reads all the backbone's weights.
WIDER_PASSES = 3
KNOWN, UNKNOWN, WANTED = range(3)


class _ReachedError(Exception):
    """Ends a pass where the head begins."""


class Backbone:
    """A network, cut where its trainable part begins. Use `frozen_backbone` to make one."""

    def __init__(
        self, network: nn.Module, head: Sequence[nn.Module], dtype: torch.dtype, layout: torch.memory_format
    ) -> None:
        self._network, self._head, self._dtype, self._layout = network, head, dtype, layout
        self._stores: dict[int, _Store] = {}

    def expect(self, samples: Samples, rows: Indices | slice) -> None:
        """Name rows before asking for their outputs. Naming many at a time lets them share passes."""
        if id(samples) not in self._stores:
            self._stores[id(samples)] = _Store(samples)
        self._stores[id(samples)].want(rows)

    def outputs(self, samples: Samples, rows: Tensor | slice) -> Tensor:
        """What the network gives on rows that were expected."""
        store = self._stores[id(samples)]
        for missing, places, inputs in store.missing():
            store.keep(missing, self.features(in_precision(inputs, self._dtype))[places])
        x = store.features[rows].clone()  # The head may work in place.
        for layer in self._head:
            x = layer(x)
        return x

    def on_slice(self, samples: Samples, rows: slice) -> Tensor:
        self.expect(samples, rows)
        return self.outputs(samples, rows)

    @without_gradients()
    def features(self, inputs: Tensor) -> Tensor:
        def stop(layer: nn.Module, arguments: tuple[Tensor]) -> None:
            raise _ReachedError(*arguments)

        with self._head[0].register_forward_pre_hook(stop, prepend=True):
            try:
                self._network(inputs.clone(memory_format=self._layout))
            except _ReachedError as reached:
                (features,) = reached.args
                return features
        raise ValueError("the pass did not reach the head")


class _Store:
    """The features of one split's rows.

    A kernel's rounding may depend on a pass's size and on a row's place in it. Both are fixed here, so a resumed run
    gets the same bits, though it meets the rows in other company.
    """

    def __init__(self, samples: Samples) -> None:
        self._samples, self._width = samples, min(len(samples), WIDER_PASSES * rows_per_pass(samples))
        self.features = torch.empty(0)
        # How badly each row's features are needed, with a column for each place in a pass.
        self._need = np.full((-(-len(samples) // self._width), self._width), KNOWN, dtype=np.int8)
        self._need.ravel()[: len(samples)] = UNKNOWN

    def want(self, rows: Indices | slice) -> None:
        need = self._need.ravel()
        need[rows] = np.where(need[rows] == KNOWN, KNOWN, WANTED)

    def missing(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each pass: its rows, their places in it, and its inputs. Spare places go to rows not wanted yet."""
        while self._need.max() == WANTED:
            whole = self._need.argmax(0) * self._width + np.arange(self._width)
            places = np.flatnonzero(self._need.ravel()[whole] != KNOWN)
            self._need.ravel()[whole] = KNOWN
            rows, own, every = (upload(each, self._samples.device) for each in (whole[places], places, whole))
            yield rows, own, self._samples.inputs(every)

    def keep(self, rows: Tensor, features: Tensor) -> None:
        if not len(self.features):
            self.features = features.new_empty(len(self._samples), *features.shape[1:])
        self.features[rows] = features


def frozen_backbone(network: nn.Module, example: Tensor, rows: int) -> Backbone | None:
    """None unless a row's features are sure to stay the same, and those of all `rows` fit in memory."""
    if sum(weight.numel() for weight in network.parameters() if not weight.requires_grad) < FEWEST_FROZEN:
        return None
    # Channels last is a quarter faster on a processor, but fails in a network that takes a `view` of its feature maps.
    layouts = [torch.channels_last] if example.dim() == 4 and example.is_cpu else []
    with borrowed_generators(0, example.device):
        for head, layout in product(_heads(network), [*layouts, torch.contiguous_format]):
            backbone = Backbone(network, head, example.dtype, layout)
            with suppress(Exception):  # The user's code can fail in any way on a pass that is cut short.
                if _is_fixed(backbone, network, example) and _ends_in(head, network, example):
                    return backbone if fits(rows * backbone.features(example)[0].nbytes, example.device) else None
    return None


def _heads(network: nn.Module) -> Iterator[list[nn.Module]]:
    """Runs of layers that hold all that is trained, the shortest first."""

    def trained_in(layers: Sequence[nn.Module]) -> set[Tensor]:
        return {weight for layer in layers for weight in layer.parameters() if weight.requires_grad}

    everything = trained_in([network])
    for owner in reversed([layer for layer in network.modules() if trained_in([layer]) == everything]):
        if type(owner) is nn.Sequential:
            tails = (list(owner)[start:] for start in reversed(range(1, len(owner))))
            yield from (tail for tail in tails if trained_in(tail) == everything)
        if owner is not network:
            yield [owner]


def _is_fixed(backbone: Backbone, network: nn.Module, example: Tensor) -> bool:
    """Whether a row's features follow from that row alone, in training as in evaluation."""
    inputs, others = (torch.stack([example[0], torch.rand_like(example[0])]) for _ in range(2))
    with traceless(network):
        before = whole_state(network)
        features, draws = draws_from_torch(lambda: backbone.features(inputs), example.device)
        is_unchanged = whole_state(network) == before
    if draws or not is_unchanged or len(features) != len(inputs):
        return False
    with evaluating(network):
        at_evaluation = backbone.features(inputs)
    return torch.equal(features, at_evaluation) and torch.equal(features[0], backbone.features(others)[0])


def _ends_in(head: Sequence[nn.Module], network: nn.Module, example: Tensor) -> bool:
    """Whether the head runs once, on nothing that is trained, and the network returns just what the head does."""
    seen: list[tuple[Tensor, int]] = []
    begins = head[0].register_forward_pre_hook(lambda layer, inputs: seen.append((inputs[0], 0)))
    ends = head[-1].register_forward_hook(lambda layer, inputs, outputs: seen.append((outputs, outputs._version)))
    with begins, ends, evaluating(network), torch.enable_grad():
        returned = network(example.clone())
    (features, _), (outputs, version) = seen
    return not features.requires_grad and returned is outputs and returned._version == version
