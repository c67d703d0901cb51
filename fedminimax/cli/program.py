"""The commands: running one, and turning its failures into one message and an exit status."""

import atexit
import gc
import io
import os
import pkgutil
import signal
import sys
import threading
import time
from collections.abc import Sequence
from types import FrameType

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
    suggestion,
)
from fedminimax.utils.capacity import explaining_memory

EXIT_STATUS = {LostRankError: 1, FailedRunError: 1, InputError: 2, DivergedError: 3}
SECONDS_FOR_RANK_0_TO_REPORT = 10
SECONDS_TO_LEAVE_A_FINALISER = 0.2
# For each command, the function in this package that takes its words, and its line in `--help`.
COMMANDS = {
    "train": ("train:run", "train a model, or resume its run (the default)"),
    "sweep": ("experiments:sweep", "train a grid of runs over settings, algorithms and seeds"),
    "status": ("status:run", "where a run or a study stands, and which sites are connected"),
    "report": ("experiments:report", "plots and tables that compare runs"),
    "list": ("preparation:list_parts", "the built-in algorithms, tasks, datasets, models and more"),
    "check": ("preparation:check", "what the data holds and where sites differ, without training"),
    "partition": ("preparation:partition", "show how the data is dealt to clients, without training"),
    "download": ("preparation:download", "fetch a dataset or trained weights ahead of time"),
    "sample": ("inference:sample", "draw synthetic rows, arrays or images from a generator"),
    "score": ("inference:score", "FID and its kin between runs, folders or datasets"),
    "predict": ("inference:predict", "score a file's rows with a trained model"),
    "evaluate": ("inference:evaluate", "judge a trained model on labelled rows, also by subgroup"),
    "card": ("inference:card", "one HTML page about a finished model, for a reviewer"),
    "export": ("inference:export", "save a trained model, with its preprocessing, as ONNX"),
    "invite": ("sites:invite", "make invitations for real sites, or revoke them"),
    "serve": ("sites:serve", "coordinate training across the invited sites"),
    "join": ("sites:join", "take part as one site, with rows that stay here"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may have letters that the terminal lacks.
    if arguments is None:  # The command is the whole process.
        atexit.register(_collect_once)
        sys.unraisablehook = _signal_again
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
        if is_leader() or (command in ("train", "score") and not only_prints(words)):
            with explaining_memory():
                run_command(command, words)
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


def _collect_once() -> None:
    """As it exits, Python would walk several times through all that importing torch has left, which takes a second."""
    gc.collect()
    gc.freeze()


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise Interrupted(number)


def _signal_again(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops what is raised within a finaliser, of which each import runs one. The command would then go on."""
    if not isinstance(interruption := unraisable.exc_value, Interrupted):
        sys.__unraisablehook__(unraisable)
        return
    target = (threading.get_ident(), interruption.args[0])
    timer = threading.Timer(SECONDS_TO_LEAVE_A_FINALISER, signal.pthread_kill, target)
    timer.daemon = True
    timer.start()


def split_command(words: list[str]) -> tuple[str, list[str]]:
    if not words or words[0].startswith("-"):
        return "train", words
    if (command := words[0].lower()) not in COMMANDS:
        hint = suggestion(command, COMMANDS)
        raise InputError(f"unknown command {words[0]!r}.{hint} The commands are: {', '.join(COMMANDS)}.")
    return command, words[1:]


def only_prints(words: list[str]) -> bool:
    return any(word.replace("_", "-") in ("-h", "--help", "--version", "--dry-run") for word in words)


def run_command(command: str, words: list[str]) -> None:
    """A command is imported only when it runs."""
    if not {"-h", "--help", "--version"} & set(words):
        from fedminimax.utils.requirements import check_versions  # Help does not wait for what this imports.

        check_versions()
    pkgutil.resolve_name(f"{__package__}.{COMMANDS[command][0]}")(words)
