"""Forming the process group."""

import atexit
import ipaddress
import os
import socket
import struct
import sys
import time
import uuid
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from fedminimax.distributed.rank import Rank, this_rank
from fedminimax.errors import LostRankError, describe

GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR
SECONDS_FOR_THREADS = 0.3


def join(address: str, port: int, seconds: float) -> None:
    rank, timeout = this_rank(), timedelta(seconds=seconds)
    if rank.ranks > rank.local_ranks and (interface := _interface_for_gloo(address, port)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    try:
        hosts_store = rank.number == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        store = TCPStore(address, port, is_master=hosts_store, timeout=timeout, wait_for_workers=False)
        fresh = PrefixStore(_fresh_prefix(store, rank, seconds), store)
        dist.init_process_group("gloo", None, timeout, rank.ranks, rank.number, fresh)
    except (RuntimeError, TimeoutError) as error:
        raise LostRankError(
            f"rank {rank.number} could not meet the others at {address}:{port} ({describe(error)}). "
            "Check that every node started and can reach that address, or set MASTER_ADDR and MASTER_PORT."
        ) from error
    atexit.register(_leave)


def _fresh_prefix(store: TCPStore, rank: Rank, seconds: float) -> str:
    """A name that all ranks share, and no earlier attempt did. torchrun's store outlives a restart."""
    mine = uuid.uuid4().hex
    if rank.number:
        store.set(f"fedminimax/rank {rank.number}", mine)
        prefix = store.get(f"fedminimax/answer to {mine}").decode()
        store.set(f"{prefix}/rank {rank.number}", "here")
        return prefix
    missing, deadline = list(range(1, rank.ranks)), time.monotonic() + seconds
    while missing := [other for other in missing if not store.check([f"{mine}/rank {other}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank {missing[0]} did not come within {seconds:g} s")
        for key in (f"fedminimax/rank {other}" for other in missing):
            if store.check([key]):
                store.set(f"fedminimax/answer to {store.get(key).decode()}", mine)
        time.sleep(0.02)
    return mine


def _interface_for_gloo(address: str, port: int) -> str | None:
    """Gloo listens where the host's name points, which on many systems is loopback. Then take the way to `address`."""
    if sys.platform != "linux":
        return None
    import fcntl

    with suppress(OSError):
        if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return None
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, port))  # Chooses a route, and sends nothing.
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                found = fcntl.ioctl(probe, GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(found[20:24]) == probe.getsockname()[0]:
                    return name
    return None


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
        # Gloo's threads outlive that if any module holds the group. They need the GIL to let go of their last tensors,
        # and asking for it once Python is shutting down aborts the process.
        time.sleep(SECONDS_FOR_THREADS)
