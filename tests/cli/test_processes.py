"""The program as a shell sees it: launchers, signals, terminals."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from tests.support import CHECKOUT, execute, status, torchrun

LAUNCH = CHECKOUT / "launch.sh"


@pytest.fixture(autouse=True)
def two_ranks(monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "2")


def test_a_terminal_without_unicode_gets_escapes(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    result = execute(sys.executable, "-m", "fedminimax", "--help")
    assert (result.returncode, r"NAME=VALUE\u2026" in result.stdout) == (0, True)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "words"), [(8, "--algorithm CODASKA"), (2, "--clients 5000")])
def test_under_torchrun_one_rank_reports_bad_input(ranks, words):
    result = torchrun(ranks, "-m", "fedminimax", *words.split())
    assert result.stderr.count("error: ") == 1
    assert "exitcode  : 2" in result.stderr.partition("Root Cause")[2]
    assert f'File "{CHECKOUT}/fedminimax' not in result.stderr


@pytest.mark.slow
def test_bad_input_on_one_rank_is_reported_once_and_stops_them_all():
    Path("net.py").write_text(
        "import os\nfrom fedminimax.models.classifiers import linear\nassert os.environ['RANK'] == '0'"
    )
    result = execute(LAUNCH, "--model", "net.py:linear")
    assert result.returncode == 2
    assert result.stderr.startswith("error: on rank 1: importing")
    assert result.stderr.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "exit_status", "error_lines"),
    [("--rounds 30", 0, 0), ("--rouds 2", 2, 1), ("--task saddle --dual-lr 50", 3, 1)],
)
def test_the_launcher_keeps_the_exit_status(words, exit_status, error_lines):
    result = execute(LAUNCH, *words.split(), "--charts", "no", "--out", "my run")
    assert (result.returncode, result.stderr.count("\n")) == (exit_status, error_lines), result.stderr
    if not exit_status:
        assert status("my run")["ranks"] == 2
        assert result.stdout.endswith(f"tensorboard --logdir '{Path('my run').absolute()}'\n")


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_the_time_left():
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    shown = b""
    with subprocess.Popen([sys.executable, "-m", "fedminimax", "--rounds", "20", "--charts", "no"], stdout=terminal):
        os.close(terminal)
        with contextlib.suppress(OSError):  # Linux reports the other side's closing as an error.
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert b"\r100%|" in shown
    assert b"round 20/20, 00:00 left, auc 0." in shown


SIGNAL_IN_A_FINALISER = """
import signal, sys, time
from fedminimax.cli import program

class Finalised:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

def run_command(command, words):
    Finalised()
    time.sleep(60)

program.run_command = run_command
sys.exit(program.main())
"""


def test_a_signal_that_arrives_within_a_finaliser_still_stops_the_command():
    result = execute(sys.executable, "-c", SIGNAL_IN_A_FINALISER)
    assert (result.returncode, result.stderr) == (128 + signal.SIGTERM, "")
