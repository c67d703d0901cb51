"""Running a command, and turning its failures into one message and an exit status."""

import os
import signal
import sys
import time
from collections.abc import Sequence
from types import FrameType

from fedminimax.cli import train
from fedminimax.cli.commands import COMMANDS, split_command
from fedminimax.cli.flags import is_leader
from fedminimax.errors import DivergedError, InputError

BAD_INPUT, DIVERGED = 2, 3
SECONDS_FOR_RANK_0_TO_REPORT = 10


class Interrupted(KeyboardInterrupt):
    """Its argument is the signal's number."""


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    previous_handler = signal.signal(signal.SIGTERM, _interrupt)
    try:
        return _run(words)
    except KeyboardInterrupt as interruption:
        number = interruption.args[0] if isinstance(interruption, Interrupted) else signal.SIGINT
        if is_leader():
            print(f"Stopped by {signal.Signals(number).name}.", file=sys.stderr)
        return 128 + number
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _run(words: list[str]) -> int:
    try:
        command, words = split_command(words)
        # Ranks train and score together. Any other command, and help, is the first rank's alone.
        if is_leader() or (command in ("train", "score") and not train.only_prints(words)):
            COMMANDS[command](words)
    except (InputError, DivergedError) as error:
        return report(error)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        return 128 + signal.SIGPIPE
    return 0


def report(error: InputError | DivergedError) -> int:
    """Print the error once for all ranks, and return the exit status."""
    if is_leader() or _outlives_leader():
        print(f"error: {error}", file=sys.stderr, flush=True)
    return BAD_INPUT if isinstance(error, InputError) else DIVERGED


def _outlives_leader() -> bool:
    """torchrun stops all ranks when one exits, so the others wait to be stopped after rank 0 has spoken.

    A rank that is still here afterwards met an error that rank 0 did not, and has to speak for itself.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    time.sleep(SECONDS_FOR_RANK_0_TO_REPORT + int(os.environ["LOCAL_RANK"]))
    return True


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise Interrupted(number)
