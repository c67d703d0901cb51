"""torchrun, with ranks that are forks of it, so that the imports are done once.

Such ranks share a hash seed and the state of their generators, which could hide a difference between them. So in the
main comparison of rank counts, every run begins on two ranks that are programs of their own.
"""

import os
import sys

import sklearn.datasets  # noqa: F401 - It has the default dataset.
from torch.distributed import run

import fedminimax.runs.logging.folder_recorder
import fedminimax.training.entry  # noqa: F401

if "STANDIN_GPU_LOG" in os.environ:
    import torch._inductor.config  # noqa: F401 - Asking for deterministic kernels imports it.

run.main(["--start-method=fork", "--run-path", *sys.argv[1:]])
