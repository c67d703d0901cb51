"""Starting ranks on this machine."""

import logging
import os
import signal
import sys
from typing import NamedTuple

from torch.distributed import run
from torch.distributed.elastic.multiprocessing import PContext, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig

from fedminimax.errors import LostRankError, describe


class Node(NamedTuple):
    """This machine's place among several, and where they meet."""

    number: int
    nodes: int
    address: str
    port: int


def torchrun(ranks: int, program: list[str], seconds_to_save: float, node: Node | None = None) -> int:
    """Return the ranks' exit status. The torchrun command answers every failure with 1 and a traceback of its own."""
    logging.disable(logging.ERROR)
    _allow_for_saving(seconds_to_save)
    # Port 0 takes a free one, so launches can run side by side.
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    if node:
        options = [f"--node-rank={node.number}", f"--nnodes={node.nodes}"]
        options += [f"--master-addr={node.address}", f"--master-port={node.port}"]
    options += [f"--nproc_per_node={ranks}", "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"]
    try:
        run.main([*options, *program])
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as failure:
        rank, first = failure.get_first_failure()
        if first.exitcode < 0:
            print(f"error: rank {rank} was killed by {first.signal_name()}.", file=sys.stderr)
        return first.exitcode if first.exitcode > 0 else 128 - first.exitcode
    except RuntimeError as error:
        raise LostRankError(f"the nodes could not meet ({describe(error)}). Check the network between them.") from error
    return 0


def _allow_for_saving(seconds: float) -> None:
    """How long ranks have between a signal that torchrun passes on and its SIGKILL."""
    timeout = int(os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(round(seconds))))
    if hasattr(LaunchConfig, "shutdown_timeout"):
        return
    # torch 2.11 does not read that variable, and always gives 30 s. It names no signal where a rank has failed.
    close = PContext.close

    def close_patiently(ranks: PContext, death_sig: signal.Signals | None = None) -> None:
        return close(ranks, death_sig, timeout) if death_sig else close(ranks)

    PContext.close = close_patiently  # type: ignore[method-assign, assignment]
