"""torchrun, with ranks that are forks of it, so that the imports are done once.

Such ranks share a hash seed and the state of their generators, which could hide a difference between them. So the main
comparison of rank counts starts each rank as a program of its own.
"""

import sys

from torch.distributed import run

import fedminimax.runs.logging.folder_recorder
import fedminimax.training.entry  # noqa: F401

run.main(["--start-method=fork", "--run-path", *sys.argv[1:]])
