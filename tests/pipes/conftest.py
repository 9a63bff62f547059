import pytest

from harness.kafka import Broker


@pytest.fixture
def wd(new_waldelta):
    """Without a source."""
    return new_waldelta(None)


@pytest.fixture
def broker():
    with Broker() as own:
        yield own
