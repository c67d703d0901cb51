"""Which layers of a network train in training mode, and which stay in evaluation mode."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def start_training(network: nn.Module) -> None:
    """Call `train()` on a network that is in evaluation mode as a whole, since it was only loaded that way."""
    if not network.training:
        _train(network)
    start_training_pretrained(network)


def start_training_pretrained(network: nn.Module) -> None:
    """Do so for the Hugging Face models within a network.

    `from_pretrained` leaves them in evaluation mode, also inside a wrapper such as PEFT's that is in training mode. One
    with nothing to train is left as it is, as is any other layer that the network's author put in evaluation mode.
    """
    for model in filter(_is_pretrained, network.modules()):
        is_as_loaded = any(not part.training for part in filter(_is_pretrained, model.modules()))
        if is_as_loaded and any(weight.requires_grad for weight in model.parameters()):
            _train(model)


def _is_pretrained(layer: nn.Module) -> bool:
    return hasattr(layer, "save_pretrained")


def _train(network: nn.Module) -> None:
    """A frozen BatchNorm keeps its statistics."""
    norms = (layer for layer in network.modules() if isinstance(layer, _BatchNorm) and not layer.training)
    frozen = [layer for layer in norms if not all(weight.requires_grad for weight in layer.parameters())]
    network.train()
    for layer in frozen:
        layer.eval()
