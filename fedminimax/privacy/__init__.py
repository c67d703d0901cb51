"""Differential privacy: secret randomness, and the accounting of what has been released."""
