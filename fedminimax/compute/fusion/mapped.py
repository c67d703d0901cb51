"""Any network under `torch.func.vmap`: the general way to step together, for those that have no fused form."""

import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fedminimax.compute.fusion.tracing import NotFusableError, is_customised, state_but_buffers
from fedminimax.models.adapters import Adapter, AsNamed
from fedminimax.models.copying import deep_copy
from fedminimax.models.false_warnings import VMAP_LOOPS, ignoring
from fedminimax.models.recurrent import recurrent_layers, without_cudnn
from fedminimax.utils.randomness import borrowed_generators, draws_from_torch

Weights = Mapping[str, Tensor]
AGREEMENT = 1e-3
TRIAL_CLIENTS = 2


class Mapped:
    """Use `mapped` to make one. It is called as `Fused` is, and runs the network itself, in the mode that it is in."""

    def __init__(self, network: nn.Module, draws: bool) -> None:
        self._network, self.draws = network, draws
        self._is_recurrent = bool(recurrent_layers(network))
        self._is_spelt_out = draws or any(isinstance(each, nn.RNNBase | nn.Embedding) for each in network.modules())
        # Every place that holds a tensor, with its name. Tied weights have several places and one name.
        names = {id(tensor): name for name, tensor in (*network.named_parameters(), *network.named_buffers())}
        tables: list[dict[str, Any]] = [t for layer in network.modules() for t in (layer._parameters, layer._buffers)]
        self._places = [(table, key, names[id(x)]) for table in tables for key, x in table.items() if x is not None]

    def __call__(
        self, weights: Weights, buffers: Weights, x: Tensor, generators: Sequence[torch.Generator] = ()
    ) -> tuple[Tensor, dict[str, Tensor]]:
        def of_one_client(tensors: Weights, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            with self._holding(tensors):
                outputs = self._network(x.clone())  # The batch may be used again.
                return outputs, {name: table[key] for table, key, name in self._places if name in buffers}

        tensors = {**weights, **{name: rows.clone() for name, rows in buffers.items()}}
        spelling = _SpeltOut() if self._is_spelt_out else nullcontext()
        masks = _OwnMasks(generators) if self.draws else nullcontext()
        # With cuDNN, a recurrent layer would move its weights into one block of memory, which mapped ones have not.
        kernels = without_cudnn() if self._is_recurrent else nullcontext()
        # The other kernels of attention cannot be mapped.
        with sdpa_kernel(SDPBackend.MATH), kernels, spelling, masks, ignoring(VMAP_LOOPS):
            outputs, left = torch.vmap(of_one_client, randomness="different" if self.draws else "error")(tensors, x)
        return outputs, {name: rows.detach() for name, rows in left.items()}

    @contextmanager
    def _holding(self, tensors: Weights) -> Iterator[None]:
        own = [table[key] for table, key, _ in self._places]
        for (table, key, name), tensor in zip(self._places, own, strict=True):
            table[key] = tensors.get(name, tensor)
        try:
            yield
        finally:
            for (table, key, _), tensor in zip(self._places, own, strict=True):
                table[key] = tensor


class _SpeltOut(TorchFunctionMode):
    """Puts their definitions in place of the functions that vmap would refuse or change."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (torch.gru, torch.lstm, torch.rnn_tanh, torch.rnn_relu):
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                return getattr(torch.ops.aten, function.__name__).input.decompose(*arguments)
        return DEFINITIONS.get(function, function)(*arguments, **keywords or {})


def _dropout(x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    """A mask is drawn in the order in which `x` lies in memory, which vmap's own dropout forgets."""
    if not (training and 0 < p < 1):
        return functional.dropout(x, p, training, inplace)
    mask = torch.empty_like(x).bernoulli_(1 - p).div_(1 - p)
    return x.mul_(mask) if inplace else x * mask


def _embedding(tokens: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    """vmap's own would hold only the first client's padding still."""
    rows = functional.embedding(tokens, weight, **options)
    return rows if padding_idx is None else rows.detach().where((tokens == padding_idx % len(weight))[..., None], rows)


DEFINITIONS: dict[Any, Callable[..., Tensor]] = {functional.dropout: _dropout, functional.embedding: _embedding}


class _OwnMasks(TorchDispatchMode):
    """Draws each client's dropout masks from its own generator, so that they do not depend on who steps with it."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        super().__init__()
        self._generators = generators

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in function.tags:
            return function(*arguments, **keywords or {})
        if function is torch.ops.aten.native_dropout.default:
            return _native_dropout(self._filled, *arguments)
        if function not in (torch.ops.aten.bernoulli.p, torch.ops.aten.bernoulli_.float):
            raise NotFusableError("draws random numbers other than dropout's")
        # The dispatcher leaves out an argument that has its default value.
        like, chance = arguments[0], arguments[1] if len(arguments) == 2 else 0.5
        return self._filled(like if function is torch.ops.aten.bernoulli_.float else like.new_empty(like.shape), chance)

    def _filled(self, masks: Tensor, chance: float) -> Tensor:
        for mask, generator in zip(masks, self._generators, strict=True):
            mask.bernoulli_(chance, generator=generator)
        return masks


class _PlainMasks(TorchDispatchMode):
    """Makes one client on a GPU draw the masks that `_OwnMasks` draws for it, as it does on the processor."""

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is torch.ops.aten.native_dropout.default:
            return _native_dropout(Tensor.bernoulli_, *arguments)
        return function(*arguments, **keywords or {})


def _native_dropout(
    fill: Callable[[Tensor, float], Tensor], x: Tensor, p: float, training: bool | None
) -> tuple[Tensor, Tensor]:
    """Return the output and the mask of a GPU's dropout, also inside attention. Its own kernel takes no generator."""
    chance = 1 if training is False else 1 - p
    mask = fill(torch.empty_like(x), chance)
    return x * (mask / (chance or 1)), mask.bool()


def mapped(network: nn.Module, examples: Sequence[Tensor]) -> Mapped:
    """`examples` are batches that the network takes. If it might behave otherwise when mapped, the error says why."""
    for name, layer in network.named_modules():
        if any(isinstance(hook, AsNamed) for hook in layer._forward_pre_hooks.values()):
            raise NotFusableError(f"{_named(name, layer)} takes several inputs")
        if is_customised(layer, harmless=Adapter):
            raise NotFusableError(f"{_named(name, layer)} has hooks")
    trial = network
    try:
        with borrowed_generators(0, examples[0].device), warnings.catch_warnings(action="ignore"), torch.enable_grad():
            trial = deep_copy(network)
            return Mapped(network, draws=any([_check(trial, example) for example in examples]))  # noqa: C419 - all run
    except Exception as error:  # The user's code meets stand-ins, where it can fail in any way.
        why = str(error) if isinstance(error, NotFusableError) else "does something that torch.vmap cannot"
        raise NotFusableError(f"{_innermost_layer(trial, error)} {why}") from None


def _check(network: nn.Module, example: Tensor) -> bool:
    """Compare two clients with unlike weights, together and alone. Returns whether the network draws random numbers."""
    trainable = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    weights = {name: torch.stack([weight, 1.25 * weight + 0.01]).detach() for name, weight in trainable.items()}
    buffers = {name: torch.stack([buffer] * TRIAL_CLIENTS) for name, buffer in network.named_buffers()}
    starts = ({name: rows[i] for name, rows in (weights | buffers).items()} for i in range(TRIAL_CLIENTS))
    draws, alone = zip(*(_alone(network, start, example, seed) for seed, start in enumerate(starts)), strict=True)

    leaves = {name: rows.requires_grad_() for name, rows in weights.items()}
    generators = [torch.Generator(example.device).manual_seed(seed) for seed in range(TRIAL_CLIENTS)]
    outputs, left = Mapped(network, any(draws))(leaves, buffers, torch.stack([example] * TRIAL_CLIENTS), generators)
    together = [outputs, _slopes(outputs, list(leaves.values()), outputs.shape[:1]), *map(left.get, buffers)]
    for actual, expected in zip(together, map(torch.stack, zip(*alone, strict=True)), strict=True):
        tolerance = (
            AGREEMENT * float(expected.detach().double().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
        )
        if actual is None or actual.shape != expected.shape or not torch.allclose(actual, expected, 0, tolerance):
            raise NotFusableError("gives other results under vmap")
    return any(draws)


def _alone(network: nn.Module, start: Weights, example: Tensor, seed: int) -> tuple[bool, list[Tensor]]:
    """Whether a plain pass draws random numbers, and its outputs, slopes and buffers."""
    with torch.no_grad():
        for name, tensor in (*network.named_parameters(), *network.named_buffers()):
            tensor.copy_(start.get(name, tensor))
    before = state_but_buffers(network)
    with _with_masks_as_mapped(example.device):
        outputs, draws = draws_from_torch(lambda: network(example.clone()), example.device, seed)
    if not isinstance(outputs, Tensor):
        raise NotFusableError("gives several outputs")
    if state_but_buffers(network) != before:
        raise NotFusableError("keeps state, changes its weights, or draws from Python's generators in a pass")
    slopes = _slopes(outputs, [weight for weight in network.parameters() if weight.requires_grad], ())
    return draws, [outputs, slopes, *(buffer.clone() for buffer in network.buffers())]


@contextmanager
def _with_masks_as_mapped(device: torch.device) -> Iterator[None]:
    """A GPU's kernels for dropout, attention and recurrent layers each draw masks in a way of their own."""
    if device.type != "cuda":
        yield
        return
    with sdpa_kernel(SDPBackend.MATH), without_cudnn(), _PlainMasks():
        yield


def _slopes(outputs: Tensor, weights: list[Tensor], rows: Sequence[int]) -> Tensor:
    slopes = torch.autograd.grad(outputs.sin().sum(), weights, materialize_grads=True)
    return torch.cat([slope.to_dense().reshape(*rows, -1) for slope in slopes], -1)


def _innermost_layer(network: nn.Module, error: Exception) -> str:
    names = {id(layer): _named(name, layer) for name, layer in network.named_modules()}
    owners = (id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__))
    return [names[id(network)], *(names[owner] for owner in owners if owner in names)][-1]


def _named(name: str, layer: nn.Module) -> str:
    return f"the layer {name} ({type(layer).__name__})" if name else type(layer).__name__
