"""Two torchrun nodes, each in a network namespace of its own, joined by one cable."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.distributed.runs import FLAGS, slow_down, speed_up, wait_for_round
from tests.support import assert_same_run, started, status

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")
NODES = [f"fedminimax-{os.getpid()}-{number}" for number in range(2)]


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@pytest.fixture(autouse=True)
def cable():
    for node in NODES:
        ip(f"netns add {node}")
    ip(f"-n {NODES[0]} link add cable type veth peer name cable netns {NODES[1]}")
    for number, node in enumerate(NODES):
        for words in (f"address add 10.99.0.{number + 1}/24 dev cable", "link set cable up", "link set lo up"):
            ip(f"-n {node} {words}")
    yield
    for node in NODES:
        ip(f"netns delete {node}")


@contextmanager
def both_nodes(*flags):
    def command(number):
        # `ip netns exec` also gives the command mounts of its own, so the second node can be given another disk.
        hiding = ["sh", "-c", 'mount -t tmpfs tmpfs disk && exec "$@"', "sh"] if number else []
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={number}"]
        program = ["--master-addr=10.99.0.1", "-m", "fedminimax", *FLAGS, *flags, "--out", "disk/run"]
        return ["ip", "netns", "exec", NODES[number], *hiding, *torchrun, *program]

    with started(*command(0), log="log0") as first, started(*command(1), log="log1") as second:
        yield first, second


@pytest.mark.slow
def test_a_cut_link_ends_both_nodes_and_a_relaunch_resumes_with_no_shared_disk(unbroken):
    Path("disk").mkdir()
    slow_down()
    with both_nodes("--checkpoint-every", "4", "--timeout", "8") as nodes:
        wait_for_round(10, "disk/run")
        ip(f"-n {NODES[1]} link set cable down")
        assert [node.wait(120) for node in nodes] == [1, 1]
    for number in range(2):
        assert f"error: rank {number} lost contact with another rank: no answer" in Path(f"log{number}").read_text()
    assert status("disk/run")["state"] == "failed"

    ip(f"-n {NODES[1]} link set cable up")
    speed_up()
    with both_nodes() as nodes:
        assert [node.wait(240) for node in nodes] == [0, 0]
    assert "Resuming from round" in Path("log0").read_text()
    assert_same_run("disk/run", unbroken)
