"""The algorithms: mathematics on a [clients, parameters] matrix, with no collective, loader, device or file.

z = (x, y) holds both players, and the field G = (∇x loss_x, ∇y loss_y) moves both by z ← z − η·G.
Gᵢ(z; ξ) is client i's field on the batch ξ, and Gᵢ(z) its field on all its data. K is the number of local steps.
"""

from fedminimax.algorithms.algorithm import Algorithm, State

__all__ = ["Algorithm", "State"]
