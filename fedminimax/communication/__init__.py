"""How the ranks of one run talk. No other package imports `torch.distributed`."""

from fedminimax.communication.communicator import Communicator, SingleProcess
from fedminimax.communication.connect import connect

__all__ = ["Communicator", "SingleProcess", "connect"]
