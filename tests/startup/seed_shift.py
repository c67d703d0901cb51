"""Gives each seed other draws. Runs, their privacy noise and the tests' synthetic data all draw from `default_rng`."""

import numpy as np

# Hands the shift on to the programs that a test starts.
VARIABLE = "TESTS_SEED_SHIFT"


def shift_seeds(shift):
    unshifted = np.random.default_rng

    def default_rng(seed=None):
        if isinstance(seed, int | np.integer | list | tuple | np.ndarray):
            seed = np.random.SeedSequence(seed, spawn_key=[shift])
        return unshifted(seed)

    np.random.default_rng = default_rng
