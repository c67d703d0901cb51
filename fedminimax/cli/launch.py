"""What `launch.sh` runs: checks the flags, then starts a rank for each GPU or core of this machine or SLURM job."""

import os
import signal
import sys

from fedminimax.cli import batch, program, train
from fedminimax.cli.commands import split_command
from fedminimax.config import Config
from fedminimax.config.values import whole
from fedminimax.distributed import slurm
from fedminimax.distributed.rank import cores
from fedminimax.errors import InputError, ReportedError
from fedminimax.runs.storage.resume import last_status

MOST_CPU_RANKS = 8


def main(words: list[str]) -> int:
    try:
        command, flags = split_command(words)
        on_node = os.environ.pop(batch.ON_NODE, "")
        if command != "train" or train.only_prints(flags) or (slurm.is_one_of_several_tasks() and not on_node):
            return program.main(words)
        config = train.read(train.parser().parse(flags))
        if slurm.in_allocation() and not on_node:
            return batch.run_job(flags, progress=lambda: last_status(config))
        return _start_ranks(config, flags, several_nodes=slurm.is_one_of_several_tasks())
    except ReportedError as error:
        return program.report(error)


def _start_ranks(config: Config, flags: list[str], several_nodes: bool) -> int:
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # launch.sh ignores it, and the ranks must not inherit that.
    ranks = _ranks(config.device)
    # torchrun would give each rank one thread, however many cores that leaves idle.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores() // ranks)))
    from fedminimax.distributed.torchrun import Node, torchrun

    node = None
    if several_nodes:
        node = Node(int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_STEP_NUM_TASKS"]), *slurm.meeting_point())
    return torchrun(ranks, ["-m", "fedminimax", *flags], max(30, config.timeout), node)


def _ranks(device: str) -> int:
    if chosen := os.environ.get("NPROC_PER_NODE"):
        try:
            return whole(1, 1024)(chosen)
        except InputError as error:
            raise InputError(f"NPROC_PER_NODE: {error}") from None
    if tasks := os.environ.get("FEDMINIMAX_RANKS_PER_NODE"):
        return slurm.counts(tasks)[int(os.environ.get("SLURM_NODEID", 0))]
    from fedminimax.distributed.devices import visible_gpus

    return (device != "cpu" and visible_gpus()) or min(cores(), MOST_CPU_RANKS)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
