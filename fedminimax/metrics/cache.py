"""Tensors that are slow to compute, kept under a digest of all that they depend on."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from fedminimax.utils.digest import digest
from fedminimax.utils.files import result_file

FORMAT = 1


class CacheEntry:
    def __init__(self, cache_dir: str, kind: str, *depends_on: Tensor | str) -> None:
        self.path = Path(cache_dir, f"{kind}-v{FORMAT}-{digest(*depends_on)}.safetensors")

    def load(self) -> dict[str, Tensor] | None:
        """None if the entry is missing or damaged."""
        try:
            return safetensors.torch.load(self.path.read_bytes())
        except (OSError, SafetensorError):
            return None

    def save(self, tensors: Mapping[str, Tensor]) -> None:
        content = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
        with result_file(self.path, "--cache-dir") as file:
            file.write(content)
