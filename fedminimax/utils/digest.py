"""A short name for contents."""

import hashlib

from torch import Tensor


def digest(*parts: Tensor | str) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            hasher.update(f"{part}\0".encode())
        else:
            hasher.update(f"{part.dtype}{tuple(part.shape)}".encode())
            hasher.update(part.detach().cpu().contiguous().flatten().numpy().data)
    return hasher.hexdigest()[:32]
