"""The task of generating data. It leaves all that depends on the kind of data to a `Medium`."""

from fedminimax.tasks.gan.task import Gan

__all__ = ["Gan"]
