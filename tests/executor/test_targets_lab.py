"""Calls on real batch systems, and in real containers."""

import json
import sys

import pytest

from tests.support import lab
from tests.support.caller_script import files_with_the_secret, make_calls
from tests.support.containers import Box

pytestmark = pytest.mark.lab

CANCELLING = """
import sys, time, gpuce
pool = gpuce.Executor(on="slurm", gpus=4, pack=int(sys.argv[1]) or None)
futures = pool.sweep(time.sleep, [900] * 3)
while sum(future.running() for future in futures) < 2:
    time.sleep(0.05)
print(sorted(future.cancel() for future in futures))
"""


@pytest.fixture(scope="module")
def slurm():
    with lab.running("slurm") as running:
        running.admin("bash", lab.SCRIPTS / "containers.sh", running.folder, "rootless")
        yield running


@pytest.fixture(scope="module")
def htcondor():
    with lab.running("htcondor") as running:
        yield running


@pytest.fixture
def on_slurm(make_driver, slurm):
    driver = make_driver(prefix=slurm.user)
    driver.configure('[targets.slurm]\npoll_interval = "1s"')
    return driver


def test_on_slurm_a_call_has_the_callers_python(on_slurm):
    assert make_calls(on_slurm, on="slurm") == [str(on_slurm.folder), sys.executable]


@pytest.mark.parametrize("pack", [0, 2])
def test_on_slurm_only_a_call_that_waits_is_cancelled(on_slurm, pack):
    assert on_slurm.execute(sys.executable, "-c", CANCELLING, pack).stdout == "[False, False, True]\n"


def test_a_packed_map_runs_in_few_allocations_and_a_call_may_run_on_each_node(on_slurm):
    make_calls(on_slurm, on="slurm", pack=1)
    assert len({job["native_id"] for job in on_slurm.json("ls", "sweep:2")}) == 1
    call = "gpuce.Executor(on='slurm', nodes=2, each_node=True).submit(lambda: os.environ['NODE_RANK'])"
    assert on_slurm.execute(sys.executable, "-c", f"import gpuce, os; print({call}.result())").stdout == "0\n"


@pytest.mark.parametrize("runtime", ["podman", "apptainer"])
def test_in_a_container_a_call_has_the_images_python(make_driver, slurm, standin, runtime):
    box = Box(slurm, make_driver, runtime, standin.environ)
    borrowed = {"mount": ["/usr:ro", f"{sys.base_prefix}:ro"], "env": {"PATH": f"{sys.base_prefix}/bin:/bin"}}
    _, python = make_calls(box.gpuce, gpus=0, runtime=runtime, image=str(box.options[-1]), **borrowed)
    assert python == f"{sys.base_prefix}/bin/python3"


def test_htcondor_carries_calls_to_a_node_that_shares_no_folder(make_driver, htcondor):
    gpuce = make_driver(prefix=htcondor.user)
    hide = f"""unshare -rm sh -c 'mount -t tmpfs none {gpuce.folder} && exec python3 "$@"' -"""
    gpuce.configure(
        f'[targets.htcondor]\npoll_interval = "1s"\nshared_folder = false\npython = {json.dumps(hide)}'
    )
    folder, python = make_calls(gpuce, on="htcondor", env={"PATH": f"{sys.base_prefix}/bin:/bin"})
    assert not folder.startswith(str(gpuce.folder)) and python == f"{sys.base_prefix}/bin/python3"
    program = "import gpuce; print(gpuce.Client().shares_folders('htcondor'))"
    assert gpuce.execute(sys.executable, "-c", program).stdout == "False\n"
    gpuce("purge", "--all")
    assert not files_with_the_secret(gpuce.home)
