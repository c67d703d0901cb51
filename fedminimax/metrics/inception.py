"""The standard feature network: torch-fidelity's port of the 2015 Inception-v3."""

import hashlib
import io
from pathlib import Path

import torch
from torch import Tensor, nn
from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3

from fedminimax.data.sources.download import download
from fedminimax.errors import InputError, describe
from fedminimax.utils.randomness import borrowed_generators

MIRROR, _, FILE = URL_INCEPTION_V3.rpartition("/")
# By PyTorch's convention, the file's name ends in the start of its SHA-256.
DIGEST_START = Path(FILE).stem.rpartition("-")[2]


class Inception(nn.Module):
    def __init__(self, path: Path) -> None:
        super().__init__()
        try:
            # torch-fidelity would unpickle anything. It gets a copy that is known to hold tensors alone.
            weights = io.BytesIO()
            torch.save(torch.load(path, map_location="cpu", weights_only=True), weights)
            weights.seek(0)
            with borrowed_generators(0, torch.device("cpu")):
                layers = ["2048", "logits_unbiased"]
                self.network = FeatureExtractorInceptionV3("inception", layers, feature_extractor_weights_path=weights)
        except Exception as error:
            raise InputError(
                f"{path} does not hold Inception's weights ({describe(error)[:80]}). Use a copy of {FILE}."
            ) from None

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return self.network(pixels.expand(-1, 3, -1, -1))


def weights_path(given: str, cache_dir: str) -> Path:
    """`--inception-weights`, or the published file in `--cache-dir`, downloaded if need be."""
    if given:
        return Path(given)
    why, instead = "Inception's weights are needed", "--inception-weights at a copy"
    return download(MIRROR, {FILE: is_published}, Path(cache_dir), why, instead)[0]


def is_published(path: Path | str) -> bool:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest().startswith(DIGEST_START)
