"""Federated minimax learning: `train(Config(algorithm="CODASCA"))`."""

from typing import TYPE_CHECKING, Any

from fedminimax.config import Config
from fedminimax.errors import DivergedError, InputError
from fedminimax.version import __version__

if TYPE_CHECKING:
    from fedminimax.study import Result, train

__all__ = ["Config", "DivergedError", "InputError", "Result", "__version__", "train"]


def __getattr__(name: str) -> Any:
    # The trainer imports torch, which `--help` and a mistyped flag must not wait for.
    if name in ("Result", "train"):
        from fedminimax import study

        return getattr(study, name)
    raise AttributeError(f"module 'fedminimax' has no attribute {name!r}")
