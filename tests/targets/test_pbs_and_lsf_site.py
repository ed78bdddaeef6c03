"""PBS's and LSF's stand-ins under the system daemon, with real Unix users."""

import contextlib
import os

import pytest

from gpuce.testing.driver import eventually
from tests.support import needs, system
from tests.support.marks import slow_after
from tests.support.schedulers import lsf, pbs
from tests.targets.owned import end, figures, files_of, forge_receipt, outlast_a_poll, start_gated

OWNER, ADMINISTRATOR = "daemon", "bin"
THIS_ROOT = f"root@{os.uname().nodename}"
# Each target's stand-in, the uid that it answers about others' jobs, and its own words for two GPUs.
SITES = {
    "torque": (pbs.Torque, 0, ["-l", "nodes=1:ppn=3:gpus=2"]),
    "maui": (pbs.Maui, 0, ["-l", "nodes=1:ppn=2", "-W", "x=GRES:gpu@1"]),
    "openpbs": (pbs.OpenPBS, 0, ["-l", "select=1:ncpus=3:ngpus=2"]),
    "lsf": (lsf.LSF, system.USERS[ADMINISTRATOR], ["-n", "3", "-gpu", "num=2"]),
    "lsf-legacy": (lsf.LegacyLSF, system.USERS[ADMINISTRATOR], ["-n", "3", "-R", "rusage[ngpus_excl_p=2]"]),
}
SHORT_OVERRUN = 'device_wait = "1s"\n[system]\nmax_overrun = "1s"\n'
LIKE_A_ROW = "x<\n    job_state = C\nx"
STATUS_COMMANDS = "qstat", "qselect", "bjobs", "bhist"


@contextlib.contextmanager
def site_with(folder, target, settings="", **configuration):
    needs.root()
    cluster = SITES[target][0](folder / "cluster")
    environ = cluster.install(**{"operators": THIS_ROOT, "administrator": ADMINISTRATOR, **configuration})
    cluster.share()
    with system.running(folder, f'[targets.{target}]\npoll_interval = "0.4s"\n{settings}', environ) as site:
        yield site, site.user(OWNER), cluster


def reconfigure(cluster, **configuration):
    with cluster.opened():
        cluster.site |= configuration


def askers(cluster):
    with cluster.opened():
        return {uid for uid, program, *_ in cluster.site["asked"] if program in STATUS_COMMANDS}


@pytest.mark.parametrize("target", slow_after(1, SITES))
def test_the_figures_are_the_schedulers_and_the_owner_is_never_asked(folder, target):
    _, asker, native = SITES[target]
    with site_with(folder, target) as (_, owner, cluster):
        job = start_gated(owner, target, "--gpus", 0, *(f"--native={word}" for word in native))
        forge_receipt(owner, job, devices=[{"kind": "gpu", "model": "Cheap"}])
        outlast_a_poll(owner, target)
        assert owner.show(job)["state"] == "running"
        # No listing has shown so early a start, so only the scheduler's record can give it.
        with cluster.opened():
            cluster.jobs[0].started_at -= 100
        end(owner, job, 3)
        found = figures(owner, job)
        with cluster.opened():
            record = cluster.jobs[0]
        began = int(record.started_at)
        assert found == ("failed", began, int(record.ended_at) - began, 2)
        shown = owner.show(job)
        assert shown["exit_code"] == record.exit
        assert ["k80" in gpu["model"].lower() for gpu in shown["gpus"]] == [True, True]
        assert askers(cluster) == {asker}


@pytest.mark.parametrize("target", slow_after(1, ["openpbs", "torque"]))
def test_a_pbs_that_hides_jobs_from_root_ends_none_and_gets_no_more(folder, target):
    with site_with(folder, target, operators="", query_other_jobs=True) as (site, owner, cluster):
        job = start_gated(owner, target, "--gpus", 0)
        owner.reach(job, "running")
        reconfigure(cluster, query_other_jobs=False)
        eventually(lambda: owner.show(job)["stale"], "the state to become stale")
        assert "set server operators += root@" in owner.refusal("submit", "--on", target, "--", "true")
        assert "set server operators" in site.root("doctor", "--on", target, status=1).stdout
        assert owner.show(job)["state"] == "running"
        reconfigure(cluster, operators=THIS_ROOT)
        end(owner, job, 0)
        assert owner.finish(job)["state"] == "succeeded"
        elsewhere = "submit", "--on", target, "--queue", "batch@other", "--", "true"
        assert "only on its own PBS server" in owner.refusal(*elsewhere)


def test_an_lsf_whose_administrator_has_no_account_here_is_refused(folder):
    with site_with(folder, "lsf", administrator="nosuchadmin") as (_, owner, _):
        assert "nosuchadmin, who has no account" in owner.refusal("submit", "--on", "lsf", "--", "true")


@pytest.mark.slow
@pytest.mark.parametrize(("target", "program"), [("openpbs", "qsub"), ("lsf", "bsub")])
def test_a_job_that_ended_before_its_id_was_known_is_found_and_counted(folder, target, program):
    with site_with(folder, target) as (_, owner, cluster):
        # LSF's listing may forget a job that its history still has, and PBS's always does.
        reconfigure(cluster, history=program == "qsub")
        command = folder / "cluster/bin" / program
        real = command.parent.parent / program
        command.rename(real)
        over = f"""until grep -q '"ended_at"' {folder}/cluster/state; do sleep 0.1; done"""
        command.write_text(f'#!/bin/sh\n{real} "$@" >/dev/null; {over}\n')
        command.chmod(0o755)
        job = owner.submit("--on", target, "--gpus", 0, "--", "true")
        shown = owner.finish(job)
        assert (shown["state"], shown["native_id"].partition(".")[0]) == ("succeeded", "1")


def rename(job, target, name):
    """PBS lets an owner change the variable that has the job's folder too."""
    job.name = name
    if not target.startswith("lsf"):
        job.cwd = "/elsewhere"


@pytest.mark.parametrize("target", slow_after(1, ["openpbs", "torque", "lsf-legacy"]))
def test_a_job_renamed_behind_the_daemons_back_is_cancelled_and_another_under_its_id_is_not(folder, target):
    hold = "--native=" + ("-H" if target.startswith("lsf") else "-h")
    with site_with(folder, target, 'patience = "1s"') as (site, owner, cluster):
        jobs = [owner.submit("--on", target, hold, "--", "true") for _ in range(3)]
        owner.reach(jobs[-1], "held")
        site.stop()
        with cluster.opened():
            renamed, later, anothers = cluster.jobs
            rename(renamed, target, "renamed")
            later.name, later.cwd = anothers.name, anothers.cwd = "stranger", "/elsewhere"
            later.submitted_at += 600
            anothers.uid = system.USERS["sys"]
        site.start()
        site.root("cancel", *jobs, status=None)
        assert [owner.finish(job)["state"] for job in jobs] == ["cancelled"] * 3
        with cluster.opened():
            assert [job.state for job in cluster.jobs] == ["ended", "held", "held"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "when"), [("torque", "running"), ("lsf-legacy", "running"), ("torque", "held")]
)
def test_a_job_whose_name_spoils_the_listing_is_stopped_at_its_limit(folder, target, when):
    with site_with(folder, target, SHORT_OVERRUN, careless=True) as (_, owner, cluster):
        hold = "--native=" + ("-H" if target.startswith("lsf") else "-h")
        words = "--gpus", 0, "--time", "3s", "--grace", "1s", hold
        job = owner.submit("--on", target, *words, "--", "sleep", 900)
        owner.reach(job, "held")
        # Neither its shepherd nor its scheduler keeps to the limit.
        owner.execute("sh", "-c", 'mkdir -p "${0%/*}"; ln -s 3600 "$0.limit"', files_of(owner, job))
        with cluster.opened():
            cluster.jobs[0].seconds = None
        if when == "running":
            owner("release", job)
            eventually(lambda: owner.show(job)["started_at"], "its start")
        with cluster.opened():
            cluster.jobs[0].name = LIKE_A_ROW

        def ended():
            with cluster.opened():
                return cluster.jobs[0].state == "ended"

        eventually(ended, "the job to be stopped")
        with cluster.opened():
            cluster.jobs[0].name = "plain"
        assert owner.finish(job)["reason_code"] == "timeout"
