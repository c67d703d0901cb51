"""What the stand-in is doing, and how it refuses what a GPU would."""

import os
import traceback
from dataclasses import dataclass
from pathlib import Path

from tests.standin import LOG_VARIABLE


@dataclass
class State:
    is_initialised: bool = False
    # Whether `torch.cuda.set_sync_debug_mode("error")` is in force.
    forbids_waiting: bool = False
    # The kernel calls of the CUDA graph that is being recorded, if one is.
    tape: list | None = None


state = State()


def note(fault):
    """The package catches some errors and takes a slower path, so a test must be able to see them afterwards."""
    frames = [frame for frame in traceback.extract_stack() if f"{os.sep}fedminimax{os.sep}" in frame.filename]
    place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "outside the package"
    with Path(os.environ[LOG_VARIABLE]).open("a") as log:
        print(f"{place}: {fault}", file=log)


def refuse(fault):
    note(fault)
    raise RuntimeError(fault)


def transfer(what, waits=True):
    """Stand for a copy between the host and the GPU. Unless it is asynchronous, the host waits for it."""
    if state.tape is not None:
        refuse(f"{what} is not permitted when stream is capturing")
    if waits and state.forbids_waiting:
        refuse(f"called a synchronizing CUDA operation: {what}")
