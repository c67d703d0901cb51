"""Ranks, and what torchrun, SLURM and the operating system tell them. No other package imports `torch.distributed`."""
