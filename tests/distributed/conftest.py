import os

import pytest

from tests.distributed.runs import FLAGS
from tests.support import execute, torchrun_command


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The run of `FLAGS` on two ranks, left in peace."""
    folder = tmp_path_factory.mktemp("unbroken")
    command = torchrun_command(2, "-m", "fedminimax", *FLAGS, "--out", folder)
    result = execute(*command, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert result.returncode == 0, result.stderr
    return folder
