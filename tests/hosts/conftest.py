import contextlib

import pytest

from tests.support.hosts import StandinHosts, sshd_lab


@pytest.fixture
def hosts(folder, nvml_library):
    """Behind a stand-in for ssh."""
    with contextlib.closing(StandinHosts(folder, nvml_library)) as made:
        yield made


@pytest.fixture
def laptop(hosts):
    return hosts.laptop


@pytest.fixture(scope="module")
def ssh_lab(nvml_library):
    with sshd_lab(nvml_library, slurm=False) as make:
        yield make


@pytest.fixture(scope="module")
def ssh_and_slurm_lab(nvml_library):
    with sshd_lab(nvml_library, slurm=True) as make:
        yield make


@pytest.fixture
def real_hosts(ssh_lab):
    """box1 and box2, with OpenSSH."""
    with contextlib.closing(ssh_lab()) as made:
        yield made


@pytest.fixture
def real_hosts_and_slurm(ssh_and_slurm_lab):
    """Those, and `login`."""
    with contextlib.closing(ssh_and_slurm_lab()) as made:
        yield made
