import pytest

from tests.support import system as systems


@pytest.fixture
def system(folder, standin):
    with systems.running(folder, environ=standin.environ) as running:
        yield running


@pytest.fixture
def ann(system):
    return system.user("daemon")


@pytest.fixture
def bob(system):
    return system.user("bin")
