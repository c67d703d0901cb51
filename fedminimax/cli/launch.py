"""What `launch.sh` runs: checks the flags, then starts a rank for each GPU or core of this machine."""

import os
import sys

from fedminimax.cli import program, train
from fedminimax.cli.commands import split_command
from fedminimax.config.values import whole
from fedminimax.errors import InputError

MOST_CPU_RANKS = 8


def main(words: list[str]) -> int:
    try:
        command, flags = split_command(words)
        if command != "train" or train.only_prints(flags):
            return program.main(words)
        config = train.read(train.parser().parse(flags))
        ranks = _ranks(config.device)
    except InputError as error:
        return program.report(error)
    from fedminimax.communication.torchrun import torchrun

    return torchrun(ranks, ["-m", "fedminimax", *flags])


def _ranks(device: str) -> int:
    if chosen := os.environ.get("NPROC_PER_NODE"):
        try:
            return whole(1, 1024)(chosen)
        except InputError as error:
            raise InputError(f"NPROC_PER_NODE: {error}") from None
    import torch

    if device != "cpu" and torch.cuda.is_available():
        return torch.cuda.device_count()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MOST_CPU_RANKS)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
