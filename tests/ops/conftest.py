import pytest

from graphsdk.ir import REGISTRY


@pytest.fixture
def scratch_operators():
    """Lets a test declare operators, which are forgotten after it."""
    before = dict(REGISTRY)
    yield
    REGISTRY.clear()
    REGISTRY.update(before)
