"""torchrun, with ranks that are forks of it, so that the imports are done once.

Such ranks share a hash seed and the state of their generators, which could hide a difference between them. So in the
main comparison of rank counts, every run begins on two ranks that are programs of their own.
"""

import importlib
import os
import sys

from torch.distributed import run

import fedminimax.runs.logging.folder_recorder
import fedminimax.training.entry  # noqa: F401

for name in os.environ["SHARED_IMPORTS"].split():
    importlib.import_module(name)

if "STANDIN_GPU_LOG" in os.environ:
    import torch._inductor.config  # noqa: F401 - Asking for deterministic kernels imports it.

run.main(["--start-method=fork", "--run-path", *sys.argv[1:]])
