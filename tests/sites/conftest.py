import pytest

from tests.sites.support import Programs


@pytest.fixture
def programs():
    started = Programs()
    yield started
    started.kill_all()
