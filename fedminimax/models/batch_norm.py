"""`--batch-norm`: BatchNorm as it is, with fixed statistics, or replaced by GroupNorm."""

from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedminimax.errors import InputError

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
MOST_GROUPS = 32
# On a vector or a single pixel, a group of one channel would be normalised to zero.
FEWEST_CHANNELS = 4


def set_batch_norm(network: nn.Module, kind: str) -> None:
    """Changes `network` in place. Doing it again changes nothing."""
    replacements: dict[nn.Module, nn.Module] = {}  # A layer that is used twice stays one layer.
    for name, layer in list(network.named_modules(remove_duplicate=False)):
        if isinstance(layer, _BatchNorm) and kind == "frozen":
            fix_statistics(name, layer)
        elif isinstance(layer, _BatchNorm) and kind == "group":
            network.set_submodule(name, replacements.setdefault(layer, _group_norm(name, layer)))


def fix_statistics(name: str, layer: _BatchNorm) -> None:
    """They become frozen parameters, which keep their keys. As buffers they would travel with every message."""
    if not layer.track_running_stats:
        raise InputError(f"the model's BatchNorm {name!r} keeps no statistics to freeze. Use --batch-norm group.")
    layer.eval()
    for key, buffer in list(layer.named_buffers(recurse=False)):
        delattr(layer, key)
        layer.register_parameter(key, nn.Parameter(buffer, requires_grad=False))


def _group_norm(name: str, layer: Any) -> nn.Module:
    channels = layer.num_features
    most = max(1, min(MOST_GROUPS, channels // FEWEST_CHANNELS))
    groups = next(count for count in range(most, 0, -1) if channels % count == 0)
    if type(layer) in PLAIN:
        norm = nn.GroupNorm(groups, channels, layer.eps, layer.affine)
    elif type(layer).__module__.startswith("timm.") and hasattr(layer, "act"):
        from timm.layers.norm_act import GroupNormAct

        norm = GroupNormAct(channels, groups, layer.eps, layer.affine)
        norm.drop, norm.act = layer.drop, layer.act
    else:
        raise InputError(
            f"--batch-norm group cannot replace {name!r}, since a {type(layer).__name__} may do more than normalise. "
            "Build the model with nn.GroupNorm, or use --batch-norm frozen."
        )
    if layer.affine:
        norm.weight, norm.bias = layer.weight, layer.bias
    return norm
