"""The algorithms: mathematics on a [clients, parameters] matrix, with no collective, loader, device or file.

z = (x, y) holds both players, and the field G = (∇x loss_x, ∇y loss_y) moves both by z ← z − η·G.
Gᵢ(z; ξ) is client i's field on the batch ξ, and Gᵢ(z) its field on all its data. K is the number of local steps.
"""

from fedminimax.algorithms.algorithm import Algorithm, State
from fedminimax.config.catalog import ALGORITHMS
from fedminimax.config.user_code import to_subclass

__all__ = ["Algorithm", "State"]


def __getattr__(name: str) -> type:
    """Each built-in algorithm by its name, as in `from fedminimax.algorithms import CODASCA`."""
    if name[:1].isupper() and name in ALGORITHMS:
        return to_subclass(ALGORITHMS, ALGORITHMS[name].name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
