import pytest
from filelock import FileLock

from tests.distributed.runs import FLAGS
from tests.support import CHECKOUT, forking_torchrun


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, request):
    """The run of `FLAGS` on two ranks, left in peace. Pytest's workers share it."""
    own = tmp_path_factory.getbasetemp()
    common = own.parent if hasattr(request.config, "workerinput") else own
    with FileLock(common / "unbroken.lock"):
        if not (common / "unbroken").exists():
            folder = tmp_path_factory.mktemp("unbroken")
            result = forking_torchrun(2, CHECKOUT / "fedminimax/__main__.py", *FLAGS, "--out", folder)
            assert result.returncode == 0, result.stderr
            folder.rename(common / "unbroken")
    return common / "unbroken"
