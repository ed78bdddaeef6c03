"""`gpuce backup` and `gpuce restore`, on private queues and on a site."""

import json
import os
import shutil
import sqlite3
import subprocess
import zipfile
from contextlib import closing

import pytest

from gpuce.system import export
from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support import site as sites
from tests.support import system as systems
from tests.support.apelserver import ApelServer
from tests.support.jobs import cards, gated, host_folder, open_gate, started, starts, states
from tests.support.schedulers import pbs


@pytest.fixture
def system(folder, standin):
    standin.resize(1)
    with systems.running(
        folder, '[site]\nname = "SITE"\npublish_vos = ["*"]', environ=standin.environ
    ) as running:
        yield running


def jobs_in_accounts(driver):
    return driver.json("usage")["total"]["jobs"]


def published(driver):
    return driver.json("apel", "--out", driver.folder / "outgoing")["records"]["jobs"]


def test_a_job_that_ran_after_the_backup_neither_runs_nor_counts_again(gpuce, standin):
    standin.resize(1)
    running, ran, cancelled = (gpuce.submit(*gated()) for _ in range(3))
    started(gpuce, running)
    assert gpuce.json("backup", "backup.zip")["jobs"] == 3
    assert (gpuce.folder / "backup.zip").stat().st_mode & 0o777 == 0o600
    gpuce("cancel", cancelled)
    open_gate(gpuce)
    later = gpuce.submit(*gated())
    gpuce("wait", running, ran, later)

    assert "daemon stop" in gpuce.refusal("restore", "backup.zip")
    gpuce("daemon", "stop")
    replaced = (host_folder(gpuce) / "store.db").read_bytes()
    result = gpuce.json("restore", "backup.zip")
    assert (result["held"], result["lost"]) == (2, 0)
    with open(f"{result['kept']}/store.db", "rb") as kept:
        assert kept.read() == replaced

    eventually(
        lambda: states(gpuce) == ["succeeded", "succeeded", "held", "succeeded"], "the jobs' true states"
    )
    gpuce("release", "--all")
    gpuce("wait", "--all")
    assert [starts(gpuce, job) for job in (running, ran, cancelled, later)] == [1, 1, 1, 1]
    assert jobs_in_accounts(gpuce) == 4


def test_a_job_that_ran_and_was_purged_after_the_backup_is_lost(gpuce, standin):
    standin.resize(1)
    jobs = gpuce.sweep("--param", "n=1..2", "--name", "{n}", *gated())
    started(gpuce, jobs[0])
    gpuce("backup", "backup.zip")
    open_gate(gpuce)
    gpuce("wait", *jobs)
    gpuce("purge", "--all")
    gpuce("daemon", "stop")
    assert gpuce.json("restore", "backup.zip")["lost"] == 2
    gpuce("release", "--all")
    assert states(gpuce) == ["lost", "lost"]
    assert ([starts(gpuce, job) for job in jobs], jobs_in_accounts(gpuce)) == ([1, 1], 2)


def test_the_rest_of_a_sweep_that_was_purged_in_part_is_not_lost(gpuce):
    gpuce("drain", "local")
    purged, waiting = gpuce.sweep("--param", "n=1..2", "--name", "{n}", *gated())
    gpuce("hold", waiting)
    gpuce("backup", "backup.zip")
    open_gate(gpuce)
    gpuce("undrain", "local")
    gpuce("wait", purged)
    gpuce("purge", purged)
    gpuce("daemon", "stop")
    gpuce("restore", "backup.zip")
    assert states(gpuce) == ["cancelled", "held"]


def test_a_damaged_or_newer_file_is_refused_and_changes_nothing(gpuce):
    gpuce("run", "--", "true")
    gpuce("backup", "good.zip")
    gpuce("daemon", "stop")
    good, store = (gpuce.folder / "good.zip").read_bytes(), (host_folder(gpuce) / "store.db").read_bytes()
    gpuce.write("cut.zip", good[: len(good) // 2])
    gpuce.write("changed.zip", good[:500] + bytes([good[500] ^ 1]) + good[501:])
    with zipfile.ZipFile(gpuce.folder / "good.zip") as source:
        manifest = json.loads(source.read("gpuce-backup.json"))
    for name, change in ("newer", {"store_format": 99}), ("outside", {"files": {"../x": 0}}):
        with zipfile.ZipFile(gpuce.folder / f"{name}.zip", "w") as changed:
            changed.writestr("gpuce-backup.json", json.dumps(manifest | change))
    for name, cause in {
        "cut": "damaged",
        "changed": "damaged",
        "newer": "newer gpuce",
        "outside": "path",
    }.items():
        assert cause in gpuce.refusal("restore", f"{name}.zip")
    assert (host_folder(gpuce) / "store.db").read_bytes() == store
    assert not [*gpuce.home.glob("replaced-*"), *gpuce.home.glob(".restoring-*")]
    assert "is no backup" in gpuce.refusal("backup", "config.toml")


def test_a_damaged_store_does_not_replace_a_good_backup_and_is_restored_from_it(gpuce):
    gpuce("run", "--", "true")
    gpuce("backup", "backup.zip")
    gpuce("daemon", "stop")
    os.truncate(host_folder(gpuce) / "store.db", 9000)
    assert "damaged" in gpuce("backup", "backup.zip", status=1).stderr
    gpuce("restore", "backup.zip")
    assert (states(gpuce), jobs_in_accounts(gpuce)) == (["succeeded"], 1)


def test_a_backup_during_a_submission_is_of_one_moment(gpuce):
    gpuce("drain", "local")
    with gpuce.start(
        "submit", "--param", "n=1..40000", "--", "echo", "{n}", stdout=subprocess.DEVNULL
    ) as submit:
        eventually(lambda: gpuce.json("daemon", "status")["jobs"], "its first jobs")
        saved = gpuce.json("backup", "backup.zip")["jobs"]
    assert submit.returncode == 0
    with zipfile.ZipFile(gpuce.folder / "backup.zip") as zipped:
        copy = zipped.extract(f"hosts/{os.uname().nodename}/store.db", gpuce.folder / "copy")
    with closing(sqlite3.connect(copy)) as store:
        assert store.execute("SELECT count(*), max(id) FROM jobs").fetchone() == (saved, saved)
    gpuce("daemon", "stop")
    shutil.rmtree(gpuce.home)


def test_a_site_takes_back_no_ban_revocation_or_published_record(system):
    root, ann, bob = system.root, system.user("daemon"), system.user("bin")
    ann("run", "--", "true")
    running, waiting = (ann.submit(*gated()) for _ in range(2))
    started(ann, running)
    root("token", "create", "--user", "daemon")
    assert published(root) == 1
    assert "only root" in ann.refusal("backup", "backup.zip")
    root("backup", "backup.zip")

    open_gate(ann)
    ann("wait", running, waiting)
    root("ban", "bin")
    root("token", "revoke", json.loads(root("token", "list", "--json").stdout)[0]["id"])
    assert published(root) == 2
    system.stop()
    root("restore", "backup.zip")
    system.start()

    eventually(lambda: states(ann) == ["succeeded"] * 3, "the jobs' true states")
    assert (starts(ann, waiting), jobs_in_accounts(root), published(root)) == (1, 3, 0)
    assert "banned" in bob.refusal("submit", "--", "true")
    assert json.loads(root("token", "list", "--json").stdout) == []


def test_jobs_that_started_after_the_backup_and_still_run_are_counted_in_full(folder, standin):
    with systems.running(folder, environ=standin.environ) as system:
        root, ann = system.root, system.user("daemon")
        root("drain", "local")
        earlier = ann.submit(*gated())
        ann("cancel", purged := ann.submit("--key", "again", "--", "true"))
        root("backup", "backup.zip")
        root("undrain", "local")
        ann("purge", purged)
        jobs = earlier, ann.submit("--key", "again", *gated())
        before = [ann.reach(job, "running") for job in jobs]
        system.stop()
        assert "site init" in root("restore", "backup.zip").stdout
        system.start()
        open_gate(ann)
        after = [ann.finish(job) for job in jobs]
        assert [cards(job) for job in after] == [cards(job) for job in before]
        assert all(job["usage"]["gpu_seconds"] for job in after) and jobs_in_accounts(root) == 2
        assert "systemctl stop gpuce" in root.refusal("restore", "backup.zip")


def test_a_site_moves_to_a_new_machine(system):
    root, ann = system.root, system.user("daemon")
    done = ann.submit("--", "true")
    ann.finish(done)
    assert published(root) == 1
    root("drain", "local")
    waiting = ann.submit("--", "printenv", "SECRET", env={"SECRET": "hers"})
    piped = ann.submit("--", "true")
    (context := system.state / f"submissions/0/{piped}/context.json").unlink()
    os.mkfifo(context)
    root("ban", "bin")
    root("backup", "backup.zip")
    system.stop()
    shutil.rmtree(system.state)

    # It has been tried out, and so has given the same ids to other jobs.
    system.start()
    root("wait", root.submit("--", "echo", "trial"))
    system.stop()
    (system.state / "hosts" / os.uname().nodename).rename(system.state / "hosts/former-name")
    assert root.json("restore", "backup.zip")["lost"] == 2
    system.start()

    assert states(ann) == ["succeeded", "lost", "lost"]
    assert "banned" in system.user("bin").refusal("submit", "--", "true")
    assert "daemon" in root("audit", "--user", "daemon").stdout
    assert published(root) == 1  # Only the trial's.
    assert (system.state / f"submissions/0/{waiting}/context.json").stat().st_uid == 1
    root("undrain", "local")
    ann("retry", waiting)
    assert ann.output(waiting) == "hers\n"
    assert ann.submit("--", "true") > 10_000_000


def test_a_site_that_has_moved_follows_the_batch_jobs_on_its_export(folder):
    cluster = pbs.Torque(folder / "cluster")
    settings = f'[system]\nshared_folder = "{folder}/export"\n[targets.torque]\npoll_interval = "0.4s"\n'
    with systems.running(
        folder, settings, cluster.install(operators=f"root@{os.uname().nodename}")
    ) as system:
        root, on = system.root, ("--on", "torque", "--gpus", 0)
        # As while it is not mounted.
        assert "shared_folder" in root("submit", *on, "--", "true", status=1).stderr
        export.prepare(f"{folder}/export")
        running, queued = root.submit(*on, *gated(3)), root.submit(*on, "--native=-h", *gated(4))
        started(root, running)
        root.reach(queued, "held")
        root("backup", "backup.zip")
        system.stop()
        shutil.rmtree(system.state)
        system.start()
        system.stop()
        assert root.json("restore", "backup.zip")["lost"] == 0
        system.start()
        open_gate(root)
        root("release", queued)
        assert [root.finish(job)["exit_code"] for job in (running, queued)] == [3, 4]
        assert [starts(root, job) for job in (running, queued)] == [1, 1]
    eventually(lambda: not cluster.busy(), "the scheduler's jobs to end")


def test_variables_are_not_restored_to_an_account_that_has_passed_to_someone_else(folder, standin):
    with sites.running(folder, standin.environ) as site:
        site.configure('account = "pool01"')
        site.root("drain", "local")
        job = site.submit(site.issuer.token("ann"), "true")
        site.root("backup", "backup.zip")
        site.root("cancel", job)
        site.root("leases", "end", "pool01")
        assert site.account_of("ben") == "pool01"
        site.system.stop()
        site.root("restore", "backup.zip")
        site.system.start()
        assert (site.account_of("ben"), states(site.root)) == ("pool01", ["lost"])
        assert list(site.system.state.glob("submissions/*/*/context.json")) == []


def test_a_private_queue_moves_to_a_host_with_another_name(gpuce, make_driver, standin):
    needs.root()
    needs.programs("unshare", "hostname")
    job = gpuce.submit("--key", "once", "--cwd", "/", "--", "true")
    gpuce.finish(job)
    gpuce("backup", "backup.zip")
    other = make_driver(
        standin.environ, ["unshare", "--uts", "sh", "-c", 'hostname elsewhere; exec "$@"', "sh"]
    )
    other("restore", gpuce.folder / "backup.zip")
    assert (states(other), jobs_in_accounts(other)) == (["succeeded"], 1)
    assert other.submit("--key", "once", "--cwd", "/", "--", "true") == job
    assert [path.name for path in (other.home / "hosts").iterdir()] == ["elsewhere"]


def restore(system, unreadable):
    system.stop()
    if unreadable:
        os.truncate(next(system.state.glob("hosts/*/store.db")), 9000)
    system.root("restore", "backup.zip")


def summed(driver, server, *words):
    """The jobs in the server's summaries, once it has been sent what is new."""
    driver("apel", "--records", "summaries", "--out", driver.folder / "outgoing", *words)
    server.receive(driver.folder / "outgoing")
    return sum(jobs for (jobs,) in server.used("NumberOfJobs"))


def test_an_unreadable_store_takes_no_run_out_of_the_accounts_or_a_summary(system):
    root, ann, server = system.root, system.user("daemon"), ApelServer()
    ann("run", "--", "true")
    running, waiting = (ann.submit(*gated()) for _ in range(2))
    started(ann, running)
    root("backup", "backup.zip")
    open_gate(ann)
    ann("wait", running, waiting, purged := ann.submit("--", "true"))
    ann("purge", purged)
    assert (summed(root, server), published(root)) == (4, 4)
    used = root.json("usage")["total"]

    restore(system, unreadable=True)
    assert summed(root, server) == 4
    system.start()
    eventually(lambda: states(ann) == ["succeeded"] * 3, "the jobs' true states")
    assert (root.json("usage")["total"], published(root)) == (used, 0)


def test_a_repair_takes_the_accounts_and_bans_from_what_is_sound_in_the_journal(system):
    root, ann = system.root, system.user("daemon")
    ann("run", "--", "true")
    root("ban", "bin")
    system.stop()
    (host,) = system.state.glob("hosts/*")
    with open(host / "journal", "a") as journal:
        journal.write('\n["usage",1,[["local"]]]\n["usagf",1,[]]\n["ban",1,')
    system.start()
    ann("purge", ann.finish(ann.submit("--", "true"))["id"])
    before = root.json("usage")["total"], root.json("ban")
    system.stop()
    os.truncate(host / "store.db", 9000)
    root("repair")
    system.start()
    assert (root.json("usage")["total"], root.json("ban")) == before


def test_a_job_that_still_runs_when_an_unreadable_store_is_replaced_is_counted_in_full(system):
    root, ann = system.root, system.user("daemon")
    root("backup", "backup.zip")
    before = ann.reach(job := ann.submit(*gated()), "running")
    started(ann, job)
    restore(system, unreadable=True)
    system.start()
    assert cards(ann.reach(job, "running")) == cards(before)
    open_gate(ann)
    assert (ann.finish(job)["started_at"], jobs_in_accounts(root)) == (before["started_at"], 1)


def test_a_restored_job_that_has_ended_since_leaves_its_shepherds_next_job_alone(system):
    root, ann = system.root, system.user("daemon")
    _, shepherd = started(ann, first := ann.submit(*gated(3, "first")))
    second = ann.submit("--after-any", first, *gated())
    root("backup", "backup.zip")
    open_gate(ann, "first")
    assert started(ann, second)[1] == shepherd
    restore(system, unreadable=False)
    system.start()
    assert (ann.finish(first)["exit_code"], ann.show(second)["state"]) == (3, "running")
    open_gate(ann)
    assert (ann.finish(second)["state"], jobs_in_accounts(root)) == ("succeeded", 2)


def test_a_site_that_has_moved_replaces_no_summary_until_it_is_told_to(system):
    root, ann, server = system.root, system.user("daemon"), ApelServer()
    ann("run", "--", "true")
    root("backup", "backup.zip")
    ann("run", "--", "true")
    assert summed(root, server) == 2
    system.stop()
    shutil.rmtree(system.state)
    system.start()
    restore(system, unreadable=False)
    system.start()
    assert summed(root, server) == 2
    assert "--republish --month" in root("apel", "--records", "summaries", "--out", "outgoing").stderr
    assert summed(root, server, "--republish", "--since", "1d") == 1
    ann("run", "--", "true")
    assert summed(root, server) == 2


@pytest.mark.parametrize("unreadable", [False, True], ids=["readable", "unreadable"])
def test_bans_leases_and_holds_are_as_they_were_before_a_restore(folder, standin, unreadable):
    with sites.running(folder, standin.environ) as site:
        root = site.root
        root("drain", "local")
        root("hold", held := root.submit("--", "true"))
        root("ban", "alice")
        root("backup", "backup.zip")
        root("unban", "alice")
        root("ban", "bob", "--reason", "since")
        site.account_of("ann")
        before = root.json("ban"), root.json("leases"), root.show(held)["reason"]
        restore(site.system, unreadable)
        site.system.start()
        assert (root.json("ban"), root.json("leases"), root.show(held)["reason"]) == before
