"""Starting ranks on this machine."""

import logging
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def torchrun(ranks: int, program: list[str]) -> int:
    """Return the ranks' exit status. The torchrun command answers every failure with 1 and a traceback of its own."""
    logging.disable(logging.ERROR)
    try:
        # Port 0 takes a free one, so launches can run side by side.
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        run.main([*rendezvous, f"--nproc_per_node={ranks}", *program])
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as failure:
        rank, first = failure.get_first_failure()
        if first.exitcode < 0:
            print(f"error: rank {rank} was killed by {first.signal_name()}.", file=sys.stderr)
        return first.exitcode if first.exitcode > 0 else 128 - first.exitcode
    return 0
