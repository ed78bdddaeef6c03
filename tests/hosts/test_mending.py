"""Routed and handed jobs, when a store goes back in time, a disk fills, or the submitter's own queue changes hands."""

import contextlib
import json
import os
import shlex
import sys
import tomllib

import psutil
import pytest

from gpuce.api.calls import job_filter
from gpuce.connections.local import SocketConnection
from gpuce.testing.driver import eventually
from tests.hosts.test_login_nodes import under_name
from tests.hosts.test_routing import add, gated, targets
from tests.support import damage, needs
from tests.support.hosts import LAUNCHER, Account


def fill_both(laptop, folder):
    """Each place runs one job, and has one waiting."""
    jobs = laptop.sweep("--on", "a,b", "--gpus", 4, "--param", "n=1..4", "--", *gated(folder))
    eventually(lambda: targets(laptop, "--state", "running") == {"a": 1, "b": 1}, "both to be full")
    return jobs


def drain_b(laptop, folder):
    (folder / "b").touch()
    eventually(lambda: targets(laptop, "--state", "succeeded") == {"b": 3}, "a job to move")


def ran(folder):
    return sorted(map(int, (folder / "ran").read_text().split()))


def stop(driver):
    driver("daemon", "stop")
    return damage.store_of(driver)


@pytest.mark.parametrize("how", ["lost commits", "restore"])
def test_a_move_that_the_submitters_store_has_forgotten_runs_nothing_twice(hosts, laptop, folder, how):
    add(hosts, "a", "b")
    jobs = fill_both(laptop, folder)
    laptop("backup", folder / "backup.zip")
    earlier = stop(laptop).read_bytes()
    drain_b(laptop, folder)
    store = stop(laptop)
    if how == "restore":
        laptop("restore", folder / "backup.zip")
    else:
        store.write_bytes(earlier)
        laptop("repair")
    (folder / "a").touch()
    laptop("wait", "--all")
    assert ran(folder) == jobs and targets(laptop) == {"a": 1, "b": 3}


def test_a_host_whose_store_has_forgotten_a_move_does_not_run_the_job(hosts, laptop, folder):
    a, _ = add(hosts, "a", "b")
    jobs = fill_both(laptop, folder)
    a.there("backup", folder / "backup.zip")
    drain_b(laptop, folder)
    stop(laptop)
    eventually(lambda: not a.running("stdio"), "the agent to end")
    stop(a.there)
    a.there("restore", folder / "backup.zip")
    assert [job["state"] for job in a.there.json("ls", "--all")] == ["running", "cancelled"]
    (folder / "a").touch()
    laptop("wait", "--all")
    assert ran(folder) == jobs


def test_a_routed_sweep_has_one_job_file_one_notice_and_can_be_retried(hosts, laptop, folder):
    add(hosts, "a", "b")
    work = "sh", "-c", "echo {n}; [ $GPUCE_ATTEMPT = 2 ]"
    notify = "--notify-command", f"cat >>{folder}/told"
    jobs = laptop.sweep("--on", "a,b", "--param", "n=1..4", *notify, "--", *work)
    laptop("wait", "sweep:1", status=1)
    for word in "sweep:1", jobs[-1]:
        text = laptop("show", "--toml", word).stdout
        assert tomllib.loads(text)["on"] == "a,b" and "changed" not in text

    def told():
        return (folder / "told").read_text().split("\n")[:-1] if (folder / "told").exists() else []

    eventually(told, "a notice")
    laptop("retry", "sweep:1")
    assert [laptop.output(job) for job in jobs] == [f"{job}\n" * 2 for job in jobs]
    eventually(lambda: len(told()) > 1, "another notice")
    assert [json.loads(line)["counts"] for line in told()] == [{"failed": 4}, {"succeeded": 4}]


def test_making_room_keeps_the_means_to_fetch_a_hosts_results(hosts, laptop):
    hosts.add("box")
    laptop.output(job := laptop.submit("--on", "box", "sh", "-c", "echo said; echo 0.5 >loss"))
    log = laptop.folder / laptop.show(job)["stdout_path"]
    stop(laptop)
    with contextlib.closing(SocketConnection(laptop.environ)) as connection:
        connection._make_room({"verb": "purge", "asked_at": 0, "options": {}, **job_filter([str(job)])})
    assert not log.exists()
    laptop("purge", job)
    assert (laptop.folder / "loss").read_text() == "0.5\n"


def test_another_workstation_takes_over_a_routed_sweep(hosts, laptop, folder):
    needs.root()
    needs.programs("unshare")
    for host in add(hosts, "a", "b"):
        # The stand-in for ssh would pass on the workstation's name.
        program = shlex.join([*under_name(os.uname().nodename), sys.executable, "-P", "-m", "gpuce"])
        host.there.write(LAUNCHER, f'#!/bin/sh\nexec {program} "$@"\n', 0o755)
    jobs = fill_both(laptop, folder)
    settings = laptop.settings.read_text()
    other = Account(laptop.user_home, laptop.folder, laptop.environ, under_name("desk"))
    other.configure(settings)
    other("ls")
    laptop("daemon", "stop")
    eventually(lambda: [job["host"] for job in other.json("ls", "--all")] == [None] * 4, "the take-over")
    drain_b(other, folder)
    (folder / "a").touch()
    other("wait", "--all")
    assert ran(folder) == jobs and {job["host"] for job in laptop.json("ls", "--all")} == {"desk"}


def test_the_end_of_an_allocation_cancels_only_the_jobs_on_its_own_cards(hosts, laptop, standin, folder):
    laptop.environ |= standin.environ | {"SLURM_JOB_ID": "7", "WHERE": "here"}
    (box,) = add(hosts, "box")
    laptop.sweep("--on", "box,local", "--gpus", 4, "--param", "n=1,2", "--", *gated(folder))
    eventually(lambda: targets(laptop, "--state", "running") == {"box": 1, "local": 1}, "both to run")
    daemon = psutil.Process(laptop.daemon_pid())
    daemon.terminate()
    eventually(lambda: targets(laptop, "--state", "cancelled") == {"local": 1}, "the local job to end")
    (folder / "box").touch()
    assert box.there.finish(1)["state"] == "succeeded"
