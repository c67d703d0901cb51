"""Generators of images, of a table's rows, and of points and signals."""

from fedminimax.tasks.gan.task import Gan

__all__ = ["Gan"]
