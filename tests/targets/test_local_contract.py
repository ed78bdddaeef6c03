import pytest

from gpuce.testing.contract import TargetContract


class TestLocal(TargetContract):
    target = "local"
    model, gpu_mem = "a100", "40G"
    verbs = frozenset({"cancel", "hold", "release", "suspend", "resume"})

    @pytest.fixture
    def gpuce(self, make_driver, standin):
        return make_driver(standin.environ)
