"""A shared site's own watch on a batch job's time, with a stand-in for Torque."""

from tests.support import needs, system
from tests.support.schedulers import pbs
from tests.targets.owned import files_of

SETTINGS = '[targets.torque]\npoll_interval = "0.4s"\ndevice_wait = "1s"\n[system]\nmax_overrun = "1s"\n'


def test_a_job_whose_owner_gave_its_shepherd_more_time_is_stopped_as_a_timeout(folder):
    needs.root()
    cluster = pbs.Torque(folder / "cluster")
    environ = cluster.install(query_other_jobs=True)
    cluster.share()
    with system.running(folder, SETTINGS, environ) as site:
        owner = site.user("daemon")
        words = "--gpus", 0, "--time", "3s", "--grace", "1s", "--native=-l", "--native=walltime=01:00:00"
        site.root("drain", "torque")
        job = owner.submit("--on", "torque", *words, "--", "sleep", 900)
        owner.execute("sh", "-c", 'mkdir -p "${0%/*}"; ln -s 3600 "$0.limit"', files_of(owner, job))
        site.root("undrain", "torque")
        shown = owner.finish(job)
        assert (shown["reason_code"], shown["reason"]) == ("timeout", "it reached its time limit")
