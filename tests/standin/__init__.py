"""A stand-in for a GPU, so that the package's "cuda" branches run on a machine that has none.

It gives a process a `cuda:0` whose bytes lie in host memory. Every CUDA kernel is replaced by one that checks CUDA's
rules and then runs the processor's kernel. It shows faults of placement, waits for the GPU, what a CUDA graph may not
record, and kernels that do not repeat themselves. It cannot show a GPU's rounding, its memory, races between streams,
cuDNN's kernels or NCCL.

It needs a CUDA build of PyTorch and no driver. It cannot be undone, so it needs a process of its own: see `plugin.py`.
"""

# In a process with this variable, the stand-in is installed. It names the file in which all refusals are noted.
LOG_VARIABLE = "STANDIN_GPU_LOG"
