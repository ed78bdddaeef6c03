import pytest

from tests.support import workflows


@pytest.fixture(scope="session")
def tools():
    with workflows.environment() as programs:
        yield programs


@pytest.fixture
def gpuce(gpuce, tools):
    return workflows.with_tools(gpuce, tools)
