"""Running a command, and turning its failures into one message and an exit status."""

import io
import os
import signal
import sys
import time
from collections.abc import Sequence
from types import FrameType

from fedminimax.cli import train
from fedminimax.cli.commands import COMMANDS, split_command
from fedminimax.cli.flags import is_leader
from fedminimax.distributed.rank import this_rank, under_torchrun
from fedminimax.distributed.signals import STOPPING, Interrupted, follow_torchrun
from fedminimax.errors import (
    DiskError,
    DivergedError,
    FailedRunError,
    InputError,
    LostRankError,
    ReportedError,
    TooLargeError,
)
from fedminimax.utils.capacity import explaining_memory

EXIT_STATUS = {LostRankError: 1, FailedRunError: 1, InputError: 2, DivergedError: 3}
SECONDS_FOR_RANK_0_TO_REPORT = 10


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may have letters that the terminal lacks.
    follow_torchrun()
    previous = {number: signal.signal(number, _interrupt) for number in STOPPING}
    try:
        return _run(words)
    except KeyboardInterrupt as interruption:
        return 128 + (interruption.args[0] if isinstance(interruption, Interrupted) else signal.SIGINT)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _run(words: list[str]) -> int:
    try:
        command, words = split_command(words)
        # Ranks train and score together. Any other command, and help, is the first rank's alone.
        if is_leader() or (command in ("train", "score") and not train.only_prints(words)):
            with explaining_memory():
                COMMANDS[command].run(words)
    except ReportedError as error:
        return report(error)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        return 128 + signal.SIGPIPE
    return 0


def report(error: ReportedError) -> int:
    """Print the error once for all ranks, or once a node where they could not agree on it. Returns the exit status."""
    rank = this_rank()
    speaks = (rank.number if error.on_every_rank else rank.local_number) == 0
    if not speaks and under_torchrun():
        # torchrun stops a node's ranks when one exits, so the others wait to be stopped after the first has spoken.
        # A rank that is still here afterwards may have met an error that the first did not.
        time.sleep(SECONDS_FOR_RANK_0_TO_REPORT + rank.local_number)
    may_be_alone = under_torchrun() or isinstance(error, DiskError | LostRankError | TooLargeError)
    if speaks or (may_be_alone and not error.on_every_rank):
        print(f"error: {error}", file=sys.stderr, flush=True)
    return next(status for kind, status in EXIT_STATUS.items() if isinstance(error, kind))


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise Interrupted(number)
