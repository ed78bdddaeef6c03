import os

import pytest

from gpuce import Client, Executor


@pytest.fixture
def client(gpuce, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GPUCE_", "CUDA_"))]:
        monkeypatch.delenv(name)
    for name, value in gpuce.environ.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(gpuce.folder)
    return Client()


@pytest.fixture
def make_pool(client):
    """Afterwards every job is stopped, so that no thread is left to start a daemon."""
    pools = []

    def make(**options):
        pools.append(Executor(**options))
        return pools[-1]

    yield make
    client.cancel(client.jobs())
    for pool in pools:
        pool.shutdown()


@pytest.fixture
def pool(make_pool):
    return make_pool()
