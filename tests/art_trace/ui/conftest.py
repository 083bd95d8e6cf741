import pytest

from art_trace import Store
from tests.art_trace.ui.support import dashboard


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def ui(store):
    with dashboard(store) as client:
        yield client
