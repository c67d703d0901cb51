"""Tensors that are slow to compute, kept under a digest of all that they depend on."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from fedminimax.errors import InputError
from fedminimax.utils.digest import digest
from fedminimax.utils.files import write_atomically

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
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, content)
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}. Choose another --cache-dir.") from None
