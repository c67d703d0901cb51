import signal
import sys
from pathlib import Path

import pytest

from tests.support import execute

LAUNCHER = """
import sys
from fedminimax.distributed.torchrun import torchrun
sys.exit(torchrun(1, ["rank.py"], seconds_to_save=2))
"""
RANK = """
import os, pathlib, signal, time
signal.signal(signal.SIGUSR1, lambda *_: pathlib.Path("signalled").touch())
os.kill(os.getppid(), signal.SIGUSR1)
time.sleep(25)
pathlib.Path("outlived").touch()
"""


@pytest.mark.slow
def test_the_launcher_passes_a_signal_on_and_waits_as_long_as_it_is_told_to():
    """Left to itself, torchrun waits 30 s. A shorter time shows the setting at work, and keeps the test short."""
    Path("rank.py").write_text(RANK)
    assert execute(sys.executable, "-c", LAUNCHER).returncode == 128 + signal.SIGUSR1
    assert Path("signalled").exists()
    assert not Path("outlived").exists()
