"""A pretrained network of timm's as a feature network. Its weights are the same everywhere, so its scores compare."""

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedminimax.errors import InputError
from fedminimax.models import hub
from fedminimax.utils.randomness import borrowed_generators

# DINOv2's own side is 518. Scores are taken at 224 (Stein et al., NeurIPS 2023).
DINOV2_SIDE = 224


class HubFeatures(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        with borrowed_generators(0, torch.device("cpu")):
            self.network = hub.architecture(name, **({"img_size": DINOV2_SIDE} if "dinov2" in name else {}))
        weights = safetensors.torch.load_file(hub.fetch(name))
        try:
            self.network.load_state_dict(hub.in_current_layout(name, weights, self.network))
        except RuntimeError:
            raise InputError(f"the weights of {name} do not fit timm's network. Upgrade timm.") from None
        own = self.network.pretrained_cfg
        self._sides = (DINOV2_SIDE, DINOV2_SIDE) if "dinov2" in name else tuple(own["input_size"][1:])
        self._normalised = hub.Normalisation(tuple(own["mean"]), tuple(own["std"]))
        self.logit_count: int = self.network.num_classes

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        resized = functional.interpolate(pixels / 127.5 - 1, self._sides, mode="bicubic", antialias=True)
        maps = self.network.forward_features(self._normalised(self.network, (resized.clamp(-1, 1),)))
        features = self.network.forward_head(maps, pre_logits=True)
        return features, self.network.forward_head(maps) if self.logit_count else features[:, :0]
