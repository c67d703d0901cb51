"""Signals, kills and hangs under a real torchrun."""

import os
import signal
import sys
from pathlib import Path

import pytest

from tests.distributed.runs import FLAGS, ROUNDS, slow_down, speed_up, wait_for_round
from tests.support import CHECKOUT, assert_same_run, execute, ranks_of, started, status, torchrun_command, wait_until

pytestmark = pytest.mark.slow
LAUNCH = CHECKOUT / "launch.sh"


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_a_signal_to_any_process_saves_the_round(unbroken, monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    flags, round = [*FLAGS, "--out", "run"], 0
    slow_down()
    for command, target, number, exit_status in [
        ([LAUNCH], "rank 1", signal.SIGINT, 130),
        ([LAUNCH], "launcher", signal.SIGTERM, 143),
        # torchrun does not handle this one, so it dies, and its ranks notice.
        (torchrun_command(2, "-m", "fedminimax"), "launcher", signal.SIGUSR1, -signal.SIGUSR1),
    ]:
        with started(*command, *flags) as launcher:
            wait_for_round(round + 1)
            ranks = ranks_of(launcher)
            os.kill(launcher.pid if target == "launcher" else ranks[1], number)
            assert launcher.wait(120) == exit_status
            wait_until(lambda ranks=ranks: not any(map(is_running, ranks)))
        assert status("run")["state"] == "interrupted"
        assert round < status("run")["round"] == status("run")["checkpoint_round"] < ROUNDS
        round = status("run")["round"]
    speed_up()
    assert execute(LAUNCH, *flags).returncode == 0
    assert_same_run("run", unbroken)
    assert Path("log").read_text().count("Stopped by") == 3
    assert "Traceback" not in Path("log").read_text()


def test_torchrun_restarts_a_killed_and_then_a_hung_rank(unbroken):
    flags = [*FLAGS, "--checkpoint-every", "4", "--timeout", "8"]
    slow_down()
    with started(*torchrun_command(2, "--max-restarts=2", "-m", "fedminimax", *flags)) as launcher:
        wait_for_round(5, "runs/*")
        os.kill(ranks_of(launcher)[0], signal.SIGKILL)
        wait_for_round(15, "runs/*")
        os.kill(hung := ranks_of(launcher)[1], signal.SIGSTOP)
        wait_until(lambda: "no answer within --timeout (8 s)" in Path("log").read_text())
        os.kill(hung, signal.SIGKILL)  # As torchrun would, half a minute later.
        speed_up()
        assert launcher.wait(240) == 0
    (folder,) = Path("runs").iterdir()
    assert_same_run(folder, unbroken)
    assert Path("log").read_text().count("Resuming from round") == 2


def test_kills_at_any_moment_change_nothing(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT), prepend=os.pathsep)
    result = execute(sys.executable, "-m", "benchmarks.kills", "--kills", "3")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("3 kills")
