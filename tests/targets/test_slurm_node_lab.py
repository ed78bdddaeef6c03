"""What a job has on a node of the real Slurm: its variables, and a time limit that may be changed."""

import sys
import tomllib

import pytest

from gpuce.shepherd.environment import OWN_NAMES
from gpuce.testing.driver import eventually
from tests.support import lab
from tests.targets.owned import alice_of, site_on
from tests.targets.test_slurm_sites_lab import SITES

pytestmark = pytest.mark.lab

ON = "--on", "slurm"
SETTINGS = '[targets.slurm]\npoll_interval = "0.5s"\n'
HELD = "--native=--hold"


@pytest.fixture(scope="module", params=lab.SLURM_RELEASES)
def slurm(request):
    with lab.slurm(request.param) as running:
        yield running


@pytest.fixture
def gpuce(make_driver, slurm):
    driver = make_driver(prefix=slurm.user)
    driver.configure(SETTINGS)
    return driver


def set_limit(slurm, user, job, minutes):
    slurm.admin("scontrol", "update", f"JobId={user.show(job)['native_id']}", f"TimeLimit={minutes}")


@pytest.mark.parametrize("setup", ["", 'setup = ["true"]'])
def test_a_job_has_all_that_plain_sbatch_gives(gpuce, slurm, setup):
    gpuce.configure(SETTINGS + setup)
    prolog = gpuce.write("prolog", "#!/bin/sh\necho export SCRATCH=/scratch/of/the/job\n", 0o755)
    gpuce.write(
        "show",
        "#!/bin/sh\nenv; echo files=$(ulimit -n); echo stack=$(ulimit -s); echo umask=$(umask)\n",
        0o755,
    )
    gpuce.environ |= {"SCRATCH": "/of/the/login/host", "MINE": "kept"}
    gpuce.prefix += ["sh", "-c", 'ulimit -Sn 777; ulimit -Ss 9000; umask 027; exec "$@"', "sh"]
    with slurm.changed(f"TaskProlog={prolog}", "PropagateResourceLimitsExcept=STACK"):
        plain = (
            "--nodes=1",
            "--gres=gpu:1",
            "--cpus-per-task=2",
            "--mem=200M",
            "--job-name=my run",
            "--no-requeue",
        )
        gpuce.execute("sbatch", "--wait", *plain, "--output=plain", "show")
        eventually(lambda: not gpuce.execute("squeue", "--noheader").stdout)
        job = gpuce.submit(*ON, "--cpus", 2, "--mem", "200M", "--name", "my run", "--", "./show")
        texts = (gpuce.folder / "plain").read_text(), gpuce.output(job)
    given, ours = (dict(line.split("=", 1) for line in text.splitlines()) for text in texts)
    assert (given["SLURM_JOB_NAME"], given["SCRATCH"], given["files"]) == (
        "my run",
        "/scratch/of/the/job",
        "777",
    )
    assert given["stack"] != "9000" and given.keys() - ours.keys() <= {"_", "SHLVL"}
    differing = {name for name in given.keys() & ours.keys() if given[name] != ours[name]}
    assert differing <= {
        "SLURM_JOB_ID",
        "SLURM_JOBID",
        "SLURM_TASK_PID",
        "SLURM_JOB_START_TIME",
        "SLURM_JOB_END_TIME",
    }
    assert all(
        name in OWN_NAMES or name.startswith(("GPUCE_", "SLURM_")) for name in ours.keys() - given.keys()
    )


def test_with_no_daemon_a_shepherd_asks_for_its_own_tasks_raised_limit(gpuce, slurm):
    script = 'trap "echo warned" USR1; [ $N = 2 ] || sleep 900; for second in $(seq 8); do sleep 1; done; echo done'
    words = HELD, "--time", "4s", "--signal", "USR1@1s", "--param", "n=1..3", "--env", "N={n}"
    jobs = first, raised, last = gpuce.sweep(*ON, *words, "--", "sh", "-c", script)
    array = gpuce.reach(last, "held")["native_id"].partition("_")[0]
    set_limit(slurm, gpuce, raised, 10)
    gpuce("daemon", "stop")
    slurm.admin("scontrol", "release", array)
    eventually(lambda: not slurm.admin("squeue", "--noheader"))
    assert [gpuce.finish(job)["reason_code"] for job in jobs] == ["timeout", None, "timeout"]
    assert gpuce.output(raised) == "done\n" and gpuce.show(first)["reason"] == "reached its time limit of 4s"


def test_a_lowered_limit_brings_the_warning_forward_and_ends_the_job(gpuce, slurm):
    script = 'trap "echo warned" USR1; echo up; while :; do sleep 0.2; done'
    job = gpuce.submit(*ON, "--time", "1h", "--signal", "USR1@10m", "--", "sh", "-c", script)
    eventually(lambda: gpuce("logs", job).stdout)
    set_limit(slurm, gpuce, job, 9)
    eventually(lambda: gpuce("logs", job).stdout == "up\nwarned\n", "the warning")
    set_limit(slurm, gpuce, job, 1)
    # Slurm has no limit shorter than a minute.
    eventually(lambda: gpuce.show(job)["ended_at"], "the job to end", timeout=240)
    assert gpuce.finish(job)["reason_code"] == "timeout" and gpuce("logs", job).stdout == "up\nwarned\n"


def test_the_system_daemon_follows_an_operators_raise_and_not_an_owners(folder, slurm):
    with site_on(folder, slurm, "slurm", 'device_wait = "1s"\n[system]\nmax_overrun = "1s"\n') as site:
        alice, words = (
            alice_of(site, slurm),
            (*ON, "--time", "20s", "--grace", "1s", HELD, "--", "sleep", 900),
        )
        extended, sly = alice.submit(*words), alice.submit(*words)
        alice("release", extended)
        alice.reach(extended, "running")
        set_limit(slurm, alice, extended, 30)
        # It starts later with the same limit, so the first job has outlived its own once this has been stopped.
        alice.execute("scontrol", "update", f"JobId={alice.show(sly)['native_id']}", "TimeLimit=30")
        alice("release", sly)
        assert alice.finish(sly)["reason_code"] == "timeout"
        assert alice.show(extended)["state"] == "running"


def test_a_probe_prints_the_settings_that_make_requests_by_memory_and_model_work(gpuce, slurm, standin):
    standin.resize(4)
    for index in 0, 1:
        standin.set(index, name="Tesla K20m", mem_total=4743)
    gpuce.environ |= standin.environ
    types = "Gres=gpu:k20m:2,gpu:ampere:2"
    gres = ["Name=gpu Type=k20m File={dev}/nvidia[0-1]", "Name=gpu Type=ampere File={dev}/nvidia[2-3]"]
    with slurm.changed(f"NodeName=DEFAULT {types}", "AccountingStorageTRES=gres/gpu", gres=gres):
        request = *ON, "--gpu-model", "a100", "--gpu-mem", "40G", "--", sys.executable, "-c", ""
        gpuce.refusal("submit", *request)
        printed = gpuce("doctor", *ON, "--probe", "--queue", "gpu").stdout.partition("\n\n")[2]
        assert tomllib.loads(printed)["targets"]["slurm"] == {
            "gpu_memory": {"k20m": "4743M", "ampere": "40G"},
            "gpu_models": {"a100": "ampere"},
            "defaults": {"queue": "gpu"},
        }
        gpuce.configure(printed)
        assert gpuce.finish(gpuce.submit(*request))["gpus"][0]["uuid"] in standin.uuids[2:]
        assert "\n\n" not in gpuce("doctor", *ON, "--probe", "--queue", "gpu").stdout


@pytest.mark.parametrize("name", ["private data", "CPU default", "features", "no GRES"])
def test_a_probe_passes_at_a_site_or_names_the_setting_to_add(gpuce, slurm, standin, name):
    standin.resize(4)
    gpuce.environ |= standin.environ
    lines, files = SITES[name]
    with slurm.changed(*lines, **files):
        if name == "no GRES":
            assert 'gres = ""' in gpuce.json("doctor", *ON, "--probe", status=1)[-1]["detail"]
            gpuce.configure(SETTINGS + 'gres = ""')
        found = {one["check"]: one for one in gpuce.json("doctor", *ON, "--probe")}
        assert [found[check]["status"] for check in ("probe", "python", "driver", "devices")] == ["ok"] * 4
