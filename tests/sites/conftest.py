from contextlib import closing

import pytest

from tests.sites.support import Programs


@pytest.fixture
def programs():
    with closing(Programs()) as started:
        yield started
