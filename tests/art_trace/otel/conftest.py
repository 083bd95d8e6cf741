import os

import pytest

from art_trace.otel import spans
from art_trace.otel.receiver import Receiver
from tests.art_trace.capture.conftest import client, provider, store, warned
from tests.art_trace.otel.support import Collector

__all__ = ["client", "provider", "store", "warned"]


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OTEL_", "OPENINFERENCE_"))]:
        monkeypatch.delenv(name)
    spans._own_emitter.cache_clear()
    yield
    spans._own_emitter.cache_clear()


@pytest.fixture
def receiver(store):
    receiver = Receiver(store.path)
    yield receiver
    receiver.close()


@pytest.fixture
def collector():
    with Collector() as server:
        yield server
