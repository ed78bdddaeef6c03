"""Packed sweeps on the stand-in schedulers."""

import sqlite3
import time
from contextlib import closing, contextmanager

import pytest

from gpuce.system import export
from gpuce.testing.driver import eventually
from tests.support.hosts import StandinHosts
from tests.support.jobs import host_folder, lines, open_gate, starts, states
from tests.support.packing import GATED
from tests.support.schedulers import lsf, pbs
from tests.targets.owned import files_of, forge_receipt
from tests.targets.test_pbs_and_lsf_site import reconfigure, site_with

QUICK = 'poll_interval = "0.4s"\n'


@pytest.fixture
def cluster(folder, request):
    return getattr(request, "param", pbs.Torque)(folder / "cluster")


@pytest.fixture
def gpuce(make_driver, standin, cluster):
    standin.resize(2)
    driver = make_driver(standin.environ | cluster.install())
    tables = "".join(f"[targets.{name}]\n{QUICK}" for name in ("torque", "openpbs", "lsf", "other"))
    driver.configure(tables + 'kind = "torque"\n')
    yield driver
    driver.close()
    eventually(lambda: not cluster.busy(), "the scheduler's jobs to end")


def packed(gpuce, count, most, *options, on="torque", line=GATED):
    words = "--on", on, "--pack", most, "--param", f"n=1..{count}", *options
    return gpuce.sweep(*words, "--", "sh", "-c", line, "{n}")


def running(gpuce, job):
    lines(gpuce, f"started.{job}")
    return gpuce.reach(job, "running")


@contextmanager
def allocation_left_open(gpuce):
    """The scheduler does not say that it has ended until the daemon has been stopped."""
    qstat = "../cluster/bin/qstat"
    real = (gpuce.folder / qstat).read_text()
    gpuce.write(qstat, "#!/bin/sh\necho cannot connect to server >&2; exit 1\n", 0o755)
    try:
        yield
        gpuce("daemon", "stop")
    finally:
        gpuce.write(qstat, real, 0o755)
    gpuce("ls")


def charged(gpuce, jobs):
    eventually(lambda: gpuce.json("usage")["total"]["jobs"] == jobs, f"{jobs} jobs in the accounts")


def stored(gpuce, statement):
    with closing(sqlite3.connect(host_folder(gpuce) / "store.db")) as store, store:
        return store.execute(statement).fetchall()


@pytest.mark.parametrize(
    ("cluster", "target"),
    [(pbs.OpenPBS, "openpbs"), pytest.param(lsf.LSF, "lsf", marks=pytest.mark.slow)],
    indirect=["cluster"],
)
def test_the_jobs_of_an_array_script_run_once_each_in_few_allocations(gpuce, cluster, target):
    script = "#!/bin/sh\n#SBATCH --array=1-6\n#SBATCH -o out.%a\necho $SLURM_ARRAY_TASK_ID | tee -a ran\n"
    jobs = gpuce.sweep("--on", target, "--pack", 2, gpuce.write("job.sbatch", script))
    gpuce("wait", *jobs)
    assert sorted(lines(gpuce, "ran")) == list("123456") and lines(gpuce, "out.4") == ["4"]
    charged(gpuce, 6)
    with cluster.opened():
        assert len(cluster.jobs) <= 2


@pytest.mark.parametrize("options", [(), pytest.param(("--output", "started.*"), marks=pytest.mark.slow)])
def test_a_cancelled_job_does_not_run_once_it_has_been_purged(gpuce, options):
    first, purged, last = packed(
        gpuce, 3, 1, *options, line=f"cd {gpuce.folder}; touch $OLDPWD/started.0; {GATED}"
    )
    running(gpuce, first)
    gpuce("cancel", purged)
    gpuce.reach(purged, "cancelled")
    gpuce("purge", purged)
    open_gate(gpuce)
    gpuce("wait", first, last)
    assert [starts(gpuce, job) for job in (first, purged, last)] == [1, 0, 1]


@pytest.mark.slow
def test_a_sites_time_limit_and_a_planned_drain_are_held_against_the_allocation(folder):
    with site_with(folder, "torque", '[limits]\ntime = "2h"\n') as (site, owner, _):
        sweep = "submit", "--on", "torque", "--pack", 2, "--param", "n=1,2"
        assert "walltime=02:0" in owner(*sweep, "--dry-run", "echo", "{n}").stdout
        assert "--time must be shorter" in owner.refusal(*sweep, "--time", "2h", "echo", "{n}")
        in_an_hour = time.strftime("%Y-%m-%dT%H:%M+00:00", time.gmtime(time.time() + 3600))
        site.root("drain", "torque", "--at", in_an_hour)
        jobs = packed(owner, 2, 1, "--time", "1m", line="true")
        eventually(lambda: "whose --pack-time ends sooner" in owner.show(jobs[0])["reason"], "its reason")
        owner("update", *jobs, "--pack-time", "10m")
        owner("wait", *jobs)


def test_each_of_two_targets_has_allocations_of_its_own(gpuce):
    jobs = packed(gpuce, 4, 1, on="torque,other")
    shown = [running(gpuce, job) for job in (jobs[0], jobs[2])]
    assert {job["target"] for job in shown} == {"torque", "other"}
    open_gate(gpuce)
    gpuce("wait", *jobs)
    assert [starts(gpuce, job) for job in jobs] == [1] * 4
    charged(gpuce, 4)


@pytest.mark.slow
def test_a_job_that_waits_for_its_turn_is_moved_to_an_idle_target(gpuce, cluster):
    gpuce("drain", "other")
    # Both targets list the one card that is free, which only one of these jobs can have where it is.
    jobs = packed(gpuce, 3, 1, on="torque,other")
    running(gpuce, jobs[0])
    gpuce("undrain", "other")
    assert running(gpuce, jobs[2])["target"] == "other"
    open_gate(gpuce)
    gpuce("wait", *jobs)
    assert [starts(gpuce, job) for job in jobs] == [1] * 3


def test_an_allocation_that_outlasts_its_jobs_and_the_daemon_is_charged(gpuce):
    jobs = packed(gpuce, 2, 1)
    running(gpuce, jobs[0])
    with allocation_left_open(gpuce):
        open_gate(gpuce)
        gpuce("wait", *jobs)
        gpuce("purge", jobs[0])
    charged(gpuce, 2)


@pytest.mark.slow
def test_a_key_is_free_once_its_sweep_is_purged_although_an_allocation_is_open(gpuce):
    jobs = packed(gpuce, 2, 1, "--key", "k")
    running(gpuce, jobs[0])
    with allocation_left_open(gpuce):
        open_gate(gpuce)
        gpuce("wait", *jobs)
        gpuce("purge", *jobs)
        again = gpuce.submit("--gpus", 0, "--key", "k", "true")
        gpuce("wait", again)
    charged(gpuce, 3)
    eventually(lambda: not list(gpuce.home.glob(f"submissions/*/{jobs[0]}")), "its files to go")
    assert gpuce.submit("--gpus", 0, "--key", "k", "true") == again


@pytest.mark.slow
def test_refusals_beside_an_allocation_that_works_fail_no_job(gpuce, cluster):
    reconfigure(cluster, limit=1)
    jobs = packed(gpuce, 3, 2)
    running(gpuce, jobs[0])
    reconfigure(cluster, refusal="one job at a time")
    eventually(lambda: len(list(gpuce.home.glob("submissions/*/*/g*/script"))) >= 4, "three refusals")
    with cluster.opened():
        del cluster.site["refusal"]
        cluster.end(cluster.jobs[0], "cancelled")
    open_gate(gpuce)
    gpuce("wait", *jobs[1:])


def test_a_job_that_was_cancelled_after_a_backup_is_held_once_that_is_restored(gpuce):
    jobs = first, cancelled, _ = packed(gpuce, 3, 1)
    running(gpuce, first)
    gpuce("backup", "backup.zip")
    gpuce("cancel", cancelled)
    gpuce.reach(cancelled, "cancelled")
    open_gate(gpuce)
    gpuce("wait", *jobs, status=1)
    charged(gpuce, 2)
    gpuce("daemon", "stop")
    gpuce("restore", "backup.zip")
    eventually(lambda: states(gpuce) == ["succeeded", "held", "succeeded"], "the jobs' true states")
    gpuce("release", cancelled)
    gpuce("wait", *jobs)
    assert [starts(gpuce, job) for job in jobs] == [1] * 3
    charged(gpuce, 3)


@pytest.mark.slow
def test_an_allocation_whose_row_is_damaged_is_found_again_after_a_repair(gpuce):
    jobs = packed(gpuce, 2, 1)
    running(gpuce, jobs[0])
    gpuce("daemon", "stop")
    stored(gpuce, "UPDATE allocations SET details = '{'")
    gpuce("repair")
    running(gpuce, jobs[0])
    open_gate(gpuce)
    gpuce("wait", *jobs)
    assert [starts(gpuce, job) for job in jobs] == [1] * 2
    charged(gpuce, 2)


@pytest.mark.slow
def test_a_sweep_waits_for_the_schedulers_limit_on_jobs_and_for_other_jobs(gpuce, cluster):
    reconfigure(cluster, limit=0)
    assert "refused" in gpuce.refusal(
        "submit", "--on", "torque", "--pack", 2, "--param", "n=1,2", "echo", "{n}"
    )
    reconfigure(cluster, limit=1)
    before = packed(gpuce, 3, 2, "--gpus", 0)
    after = packed(gpuce, 3, 2, "--gpus", 0, "--after-each", f"sweep:{before[0]}")
    open_gate(gpuce)
    gpuce("wait", *before, *after)
    assert [starts(gpuce, job) for job in before + after] == [1] * 6


@pytest.mark.slow
def test_through_a_host_it_is_the_hosts_target_that_packs(folder, nvml_library, cluster):
    with closing(StandinHosts(folder, nvml_library)) as hosts:
        cluster.install()
        (hosts["box"].home / ".profile").write_text(f"PATH={folder}/cluster/bin:$PATH\n")
        hosts["box"].there.configure(f"[targets.torque]\n{QUICK}")
        hosts.add("box", on="torque")
        hosts.connect("box")
        jobs = packed(hosts.laptop, 6, 2, "--gpus", 0, on="box", line="echo $0 $GPUCE_JOB_ID | tee out.$0")
        assert list(map(hosts.laptop.output, jobs)) == [f"{job} {job}\n" for job in jobs]
        hosts.laptop("output", jobs[-1])
        assert (hosts.laptop.folder / "out.6").read_text() == "6 6\n"
        charged(hosts["box"].there, 6)
        with cluster.opened():
            assert len(cluster.jobs) <= 2
        later = packed(hosts.laptop, 2, 1, "--gpus", 0, on="box", line="echo $0 $GPUCE_JOB_ID")
        assert list(map(hosts.laptop.output, later)) == ["1 7\n", "2 8\n"]


@pytest.mark.slow
def test_a_site_stops_and_charges_an_allocation_on_its_export_whatever_its_owner_forges(folder):
    export.prepare(shared := f"{folder}/export")
    with site_with(folder, "torque", f'[system]\nshared_folder = "{shared}"\n') as (site, owner, cluster):
        first, second = packed(owner, 2, 1, "--grace", "1s")
        running(owner, first)
        # No listing has shown so early a start, so only the scheduler's record can give it.
        with cluster.opened():
            cluster.jobs[0].started_at -= 100
        forge_receipt(owner, second, seconds=1e6, devices=[{"kind": "gpu"}] * 50)
        owner.execute("rm", files_of(owner, first) + ".taken")
        site.root("cancel", first, second, status=None)
        assert owner.finish(first)["state"] == "cancelled"
        total = eventually(
            lambda: (total := site.root.json("usage")["total"])["jobs"] and total, "the charge"
        )
        with cluster.opened():
            (allocation,) = cluster.jobs
        assert round(3600 * total["gpu_hours"]) == int(allocation.ended_at) - int(allocation.started_at)
