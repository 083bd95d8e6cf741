import pytest

from art_trace.store import Store


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")
