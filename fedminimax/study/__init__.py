"""Training as users ask for it: one run, or several that belong together."""

from fedminimax.job import Result
from fedminimax.study.training import train

__all__ = ["Result", "train"]
