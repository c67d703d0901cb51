"""A dataset for which a rank need not import scikit-learn."""

import numpy as np


def noisy_plane():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 8))
    return x, x[:, 0] - x[:, 1] + rng.normal(size=len(x)) > 0
