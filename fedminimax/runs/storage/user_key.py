"""Encrypting what lies in a run's folder and must not be shared with it. The key stays with the user."""

import hashlib
import hmac
import secrets

import numpy as np
from filelock import FileLock

from fedminimax.utils.files import usual_state_dir, write_atomically

KEY_FILE = "rows.key"
TAG_BYTES = 32


def encrypted(content: bytes) -> bytes:
    """Return a tag and the cipher text. The tag is also the nonce, as in SIV mode. This may raise an OSError."""
    key = _key_made_if_need_be()
    tag = hmac.digest(key, content, "sha256")
    return tag + _with_stream(content, key, tag)


def decrypted(sealed: bytes) -> bytes | None:
    """Return None if this user has another key, or none."""
    try:
        key = (usual_state_dir() / KEY_FILE).read_bytes()
    except OSError:
        return None
    tag = sealed[:TAG_BYTES]
    content = _with_stream(sealed[TAG_BYTES:], key, tag)
    return content if hmac.compare_digest(tag, hmac.digest(key, content, "sha256")) else None


def _with_stream(content: bytes, key: bytes, nonce: bytes) -> bytes:
    stream = hashlib.shake_256(key + nonce).digest(len(content))
    return (np.frombuffer(content, np.uint8) ^ np.frombuffer(stream, np.uint8)).tobytes()


def _key_made_if_need_be() -> bytes:
    path = usual_state_dir() / KEY_FILE
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A sweep's runs may all be the first.
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                write_atomically(path, secrets.token_hex(32).encode(), private=True)
    return path.read_bytes()
