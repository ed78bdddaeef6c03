"""The contract suite over OpenSSH: to a host's own cards behind a jump host, and to the Slurm behind a login node."""

import pytest

from gpuce.testing.contract import TargetContract

pytestmark = pytest.mark.lab


class HostContract(TargetContract):
    shared_folder = False

    def test_a_cancelled_jobs_last_words_come_home(self, gpuce):
        script = "trap 'echo saved; exit 0' TERM; echo up; sleep 900 & wait"
        job = self.start(gpuce, command=["sh", "-c", script])
        gpuce("cancel", job)
        assert gpuce.finish(job)["state"] == "cancelled"
        assert gpuce("logs", job).stdout == "up\nsaved\n"


class TestOwnCards(HostContract):
    target = "box2"
    model, gpu_mem = "a100", "30G"
    verbs = HostContract.verbs | {"suspend"}

    @pytest.fixture
    def gpuce(self, real_hosts):
        real_hosts.add("box2")
        return real_hosts.laptop


class TestSlurmBehindALoginNode(HostContract):
    target = "big"
    model, gpu_mem = "a100", "30G"

    @pytest.fixture
    def gpuce(self, real_hosts_and_slurm):
        login = real_hosts_and_slurm.add("big", "login", on="slurm")
        login.there.configure(
            '[targets.slurm]\npoll_interval = "1s"\ngpu_memory = { a100 = "40G", k20m = "5G" }\n'
        )
        return real_hosts_and_slurm.laptop
