"""`attach` and `forward` on the real Slurm."""

import random

import psutil
import pytest

from gpuce.testing.driver import eventually
from tests.support import lab
from tests.support.jobs import kill, lines
from tests.support.visiting import address_of, answer_for, echoing, started, use_a_shell
from tests.targets.owned import alice_of, site_on

pytestmark = pytest.mark.lab

ON = "--on", "slurm"
WHO = "--", "sh", "-c", "echo $GPUCE_JOB_ID $CUDA_VISIBLE_DEVICES $SLURM_JOB_ID $SECRET $(pwd -P)"


@pytest.fixture(scope="module", params=lab.SLURM_RELEASES)
def slurm(request):
    with lab.slurm(request.param) as running:
        yield running


@pytest.fixture
def gpuce(make_driver, slurm):
    gpuce = make_driver(prefix=slurm.user)
    gpuce.configure('[targets.slurm]\npoll_interval = "1s"\n')
    return gpuce


def test_a_shell_and_a_command_run_beside_the_right_task_of_an_array(gpuce):
    script = f"{WHO[-1]} > saw.$GPUCE_JOB_ID; exec sleep 900"
    options = "--param", "n=1..2", "--env", "SECRET=hunter{n}", "--env", "SHELL=/bin/sh"
    # A user's own settings for srun must not reach the step that lets them in.
    sweep = gpuce.sweep(*ON, *options, "--", "sh", "-c", script, env={"SLURM_LABELIO": "1"})
    for job in sweep:
        assert gpuce("attach", "--wait", job, *WHO).stdout.splitlines() == lines(gpuce, f"saw.{job}")
    use_a_shell(gpuce, "attach", sweep[0])

    data = gpuce.write("data", random.Random(1).randbytes(3 << 20))
    with open(data) as source, open(gpuce.folder / "copy", "w") as copy:
        assert gpuce.start("attach", sweep[0], "cat", stdin=source, stdout=copy).wait() == 0
    assert (gpuce.folder / "copy").read_bytes() == data.read_bytes()


def test_all_connections_share_one_step_which_goes_with_its_client(gpuce, slurm):
    job = gpuce.submit(*ON, *echoing())

    def steps():
        return [one for one in slurm.admin("squeue", "-hs", "--format=%j").split() if one == "gpuce-enter"]

    with started(gpuce, "forward", job, "--json") as forward:
        port = address_of(forward)["port"]
        before = slurm.admin("squeue", "-hs", "--format=%i")
        assert [answer_for(gpuce, port) for _ in range(3)] == ["1hello"] * 3
        assert slurm.admin("squeue", "-hs", "--format=%i") == before and steps() == ["gpuce-enter"]
        # The command that enters the lab is its parent.
        kill(*psutil.Process(forward.pid).children())
    eventually(lambda: not steps(), "the step to end")

    with started(gpuce, "forward", job, "--json") as forward:
        assert address_of(forward)["job_port"] == eventually(lambda: gpuce.show(job)["port"], "its port")
        gpuce("cancel", job)
        assert forward.wait() == 0


def test_a_packed_job_is_entered_and_its_visitor_does_not_last_into_the_next(gpuce):
    script = "for pid in $(cat visitor); do cat /proc/$pid/cmdline; done; "
    script += 'until [ -e "gate$GPUCE_JOB_ID" ]; do sleep 0.1; done'
    sweep = gpuce.sweep(*ON, "--pack", 1, "--param", "n=1..2", "--", "sh", "-c", script, "{n}")
    (first,) = eventually(lambda: [job for job in sweep if gpuce.show(job)["started_at"]], "one to start")
    (second,) = set(sweep) - {first}
    stubborn = 'trap "" HUP TERM; echo $$ > visitor; echo $GPUCE_JOB_ID; exec sleep 900'
    with started(gpuce, "attach", "--wait", first, "--", "sh", "-c", stubborn) as attached:
        assert attached.stdout.readline() == f"{first}\n"
        gpuce.write(f"gate{first}", "")
        assert attached.wait() == 125
    assert gpuce("attach", "--wait", second, "printenv", "GPUCE_JOB_ID").stdout == f"{second}\n"
    gpuce.write(f"gate{second}", "")
    assert gpuce.output(second) == ""


def test_a_job_on_each_node_is_entered_on_its_first(gpuce):
    job = gpuce.submit(*ON, "--nodes", 2, "--each-node", "--", "sleep", 900)
    assert gpuce("attach", "--wait", job, "printenv", "NODE_RANK").stdout == "0\n"


def test_under_the_system_daemon_and_cgroups_a_command_has_the_jobs_own_cards(folder, slurm, standin):
    standin.resize(4)
    for index in range(4):
        standin.set(index, device=slurm.folder / f"dev/n1/nvidia{index}", minor=index)
    look = f"for node in {slurm.folder}/dev/n1/nvidia?; do cat $node 2>&1 | grep -c 'No such device'; done; id -un"
    cgroups = "TaskPlugin=task/cgroup", "ProctrackType=proctrack/cgroup", "PartitionName=only Nodes=n1"
    with slurm.changed(*cgroups), site_on(folder, slurm, "slurm", environ=standin.environ) as site:
        alice = alice_of(site, slurm)
        job = alice.submit(*ON, "--queue", "only", "--gpus", 2, *echoing())
        assert alice("attach", "--wait", job, "--", "sh", "-c", look).stdout.split() == [*"1100", "alice"]
        assert "only its owner" in site.root.refusal("attach", job, "--", "true")
        with started(alice, "forward", job, "--json") as forward:
            assert answer_for(alice, address_of(forward)["port"]) == "1hello"
            alice("cancel", job)
            assert forward.wait() == 0
