"""Which layers of a network train in training mode, and how it goes into evaluation mode and back."""

from contextlib import ExitStack

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedminimax.models.traces import undoably


class Modes:
    """The modes that a network's layers have now, and the way back to them from evaluation.

    A layer with a `train` method of its own may do anything there, such as merge its adapters into a frozen weight.
    Weights are therefore written and saved only after `restore`.
    """

    def __init__(self, network: nn.Module) -> None:
        self._network, self._modes = network, {layer: layer.training for layer in network.modules()}
        self._overriding = list(filter(overrides_train, self._modes))
        self.is_plain = not self._overriding
        self._undo, self._is_evaluating = ExitStack(), False

    def evaluate(self) -> None:
        self._is_evaluating = True
        if self.is_plain:
            self._network.eval()
        else:
            undoably(self._network.eval, self._network, self._undo)

    def restore(self) -> None:
        if not (self._is_evaluating or any(layer.training != self._modes[layer] for layer in self._overriding)):
            return
        self._is_evaluating = False
        if not self.is_plain:
            self._network.train(self._modes[self._network])
            _set_modes(self._modes)
            self._undo.close()  # Subtracting what was added would leave its rounding in a frozen weight.
        for layer, mode in self._modes.items():
            layer.training = mode


def overrides_train(layer: nn.Module) -> bool:
    return any(
        name in vars(layer) or getattr(type(layer), name) is not getattr(nn.Module, name) for name in ("train", "eval")
    )


def start_training(network: nn.Module) -> None:
    """Call `train()` on a network that is in evaluation mode as a whole, since it was only loaded that way."""
    if not network.training:
        _train(network)
    start_training_within(network)


def start_training_within(network: nn.Module) -> None:
    """Do so for the Hugging Face models within a network, and let each layer's own `train` method have its say.

    `from_pretrained` leaves them in evaluation mode, also inside a wrapper such as PEFT's that is in training mode. One
    with nothing to train is left as it is, as is any other layer that the network's author put in evaluation mode.
    """
    for model in filter(_is_pretrained, network.modules()):
        is_as_loaded = any(not part.training for part in filter(_is_pretrained, model.modules()))
        if is_as_loaded and any(weight.requires_grad for weight in model.parameters()):
            _train(model)
    for owner in filter(overrides_train, network.modules()):
        if owner.training:
            modes = {layer: layer.training for layer in owner.modules()}
            owner.train()
            _set_modes({layer: mode and layer.training for layer, mode in modes.items()})


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    """Outer layers come first, since `train` reaches the layers within."""
    for layer, mode in modes.items():
        if layer.training != mode:
            layer.train(mode)


def _is_pretrained(layer: nn.Module) -> bool:
    return hasattr(layer, "save_pretrained")


def _train(network: nn.Module) -> None:
    """A frozen BatchNorm keeps its statistics."""
    norms = (layer for layer in network.modules() if isinstance(layer, _BatchNorm) and not layer.training)
    frozen = [layer for layer in norms if not all(weight.requires_grad for weight in layer.parameters())]
    network.train()
    for layer in frozen:
        layer.eval()
