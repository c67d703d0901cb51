import pytest

from tests.distributed.runs import FLAGS
from tests.support import torchrun


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The run of `FLAGS` on two ranks, left in peace."""
    folder = tmp_path_factory.mktemp("unbroken")
    result = torchrun(2, "-m", "fedminimax", *FLAGS, "--out", folder)
    assert result.returncode == 0, result.stderr
    return folder
