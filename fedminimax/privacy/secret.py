"""Randomness that `--seed` does not give away."""

import hashlib
import json
import secrets

import numpy as np


class Secret:
    """As in `randomness.stream`, a draw is a function of its purpose and place, but under a 256-bit key."""

    def __init__(self, seed: str = "") -> None:
        self.key = hashlib.sha256(seed.encode()).hexdigest() if seed else secrets.token_hex(32)

    def stream(self, purpose: str, *where: int | str) -> np.random.Generator:
        digest = hashlib.blake2b(json.dumps([purpose, *where]).encode(), key=bytes.fromhex(self.key), digest_size=32)
        return np.random.default_rng(np.frombuffer(digest.digest(), dtype=np.uint32))
