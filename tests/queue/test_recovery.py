"""A store that has lost its last commits, and files that are of another job."""

import os
import subprocess
from contextlib import suppress
from unittest import mock

import psutil
import pytest

from gpuce.model.life import Ended
from gpuce.queue import recovery
from gpuce.queue.dependencies import After
from gpuce.shepherd import files
from gpuce.targets import jobfiles
from gpuce.targets.target import FoundAttempt
from gpuce.testing.driver import eventually
from tests.support import damage
from tests.support import system as systems
from tests.support.jobs import alive, gated, host_folder, kill, open_gate, started, starts
from tests.support.queues import on_a_bench
from tests.support.schedulers import pbs


def lose_commits(gpuce, folder=None):
    """All that the daemon has written since it started. It is frozen first, so that it writes nothing more."""
    daemon = psutil.Process(gpuce.daemon_pid())
    daemon.suspend()
    with open((folder or host_folder(gpuce)) / "store.db-wal", "r+b") as log:
        log.write(bytes(512))
    kill(daemon)


@pytest.fixture
def on(request, gpuce, folder):
    if request.param == "local":
        yield ()
        return
    cluster = pbs.Torque(folder / "cluster")
    gpuce.environ |= cluster.install()
    gpuce.configure('[targets.torque]\npoll_interval = "0.4s"\n')
    yield "--on", "torque", "--gpus", 0
    gpuce.close()
    eventually(lambda: not cluster.busy(), "the scheduler's jobs to end")


@pytest.mark.parametrize("on", ["local", "torque"], indirect=True)
def test_files_that_are_ahead_of_the_store_are_noticed_and_nothing_runs_again(gpuce, on):
    gpuce("drain", "local", "torque") if on else gpuce("drain", "local")
    ended, running = gpuce.submit(*on, *gated(3, "open")), gpuce.submit(*on, *gated(4))
    gpuce("daemon", "stop")
    gpuce("undrain", "torque" if on else "local")
    open_gate(gpuce, "open")
    later = gpuce.submit(*on, *gated(5, "open"))
    unwanted = gpuce.submit(*on, "--after", running, *gated())
    gpuce("wait", ended, later, status=1)
    gpuce("cancel", unwanted)
    program, _ = started(gpuce, running)
    lose_commits(gpuce)

    assert [job["exit_code"] for job in gpuce.json("wait", ended, later, status=1)] == [3, 5]
    assert gpuce.show(unwanted)["state"] == "held" and gpuce.reach(running, "running")["attempts"] == 1
    gpuce("undrain", "torque" if on else "local")
    assert alive(program)
    gpuce("cancel", running)
    assert gpuce.finish(running)["state"] == "cancelled" and not alive(program)
    assert [starts(gpuce, job) for job in (ended, running, later, unwanted)] == [1, 1, 1, 0]
    assert gpuce.submit("--gpus", 0, "--", "true") == unwanted + 1


@pytest.mark.parametrize("on", ["local", "torque"], indirect=True)
def test_a_submission_that_started_before_its_client_was_answered_is_not_run_again(gpuce, on):
    submission = *on, "--key", "k", *gated(3)
    job = gpuce.submit(*submission)
    started(gpuce, job)
    with damage.daemon_kept_away(gpuce) as store:
        damage.lose_log(store)
        (record,) = gpuce.home.glob(f"submissions/*/{job}.json")
        record.rename(f"{record}.draft")
    assert gpuce.submit(*submission) == job
    assert gpuce.show(job)["state"] != "held"
    open_gate(gpuce)
    assert (gpuce.finish(job)["exit_code"], starts(gpuce, job)) == (3, 1)


def test_a_retry_that_the_store_has_lost_is_not_run_a_second_time(gpuce):
    job = gpuce.submit("--", "sh", "-c", "echo ran >>trace; exit $(wc -l <trace)")
    assert gpuce.finish(job)["exit_code"] == 1
    gpuce("daemon", "stop")
    for attempt in range(2):
        gpuce("retry", job)
        assert gpuce.finish(job)["exit_code"] == 2
        attempt or lose_commits(gpuce)


@pytest.mark.parametrize("on", ["local", "torque"], indirect=True)
def test_jobs_whose_purge_the_store_has_lost_do_not_run_again(gpuce, on):
    target = "torque" if on else "local"
    gpuce("drain", target)
    purged, kept, last = gpuce.sweep(*on, "--param", "n=1..3", "--name", "{n}", *gated())
    gpuce("hold", last)
    gpuce("daemon", "stop")
    open_gate(gpuce)
    gpuce("undrain", target)
    gpuce("wait", purged, kept)
    gpuce("purge", purged)
    lose_commits(gpuce)

    gpuce("undrain", target)
    assert [gpuce.finish(job)["state"] for job in (purged, kept)] == ["cancelled", "succeeded"]
    assert (starts(gpuce, purged), starts(gpuce, kept), gpuce.show(last)["state"]) == (1, 1, "held")
    # Its owner can still have it run, whatever daemon comes to start it.
    gpuce("drain", target)
    gpuce("retry", purged)
    gpuce("daemon", "stop")
    gpuce("undrain", target)
    assert (gpuce.finish(purged)["state"], starts(gpuce, purged)) == ("succeeded", 2)


def test_a_private_queue_counts_once_the_attempts_that_its_store_has_lost(gpuce):
    gpuce("ls")
    gpuce("daemon", "stop")
    job = gpuce.submit(
        "--retries",
        1,
        "--",
        "sh",
        "-c",
        '[ -e tried ] || { touch tried; exit 3; }; exec "$@"',
        "-",
        *gated()[1:],
    )
    started(gpuce, job)
    gpuce("run", "--", "true")
    lose_commits(gpuce)
    open_gate(gpuce)
    gpuce("wait", job, job + 1)
    assert (gpuce.show(job)["attempts"], gpuce.json("usage")["total"]["jobs"]) == (2, 3)


def restart_without_its_commits(system, *also_lost):
    lose_commits(system.root, host := next(system.state.glob("hosts/*")))
    system.daemon.wait()
    system.root.execute("rm", "-rf", *(host / name for name in also_lost))
    system.start()


def test_a_site_counts_once_the_attempts_that_its_store_has_lost(folder, standin):
    with systems.running(folder, "[limits]\ngpus = 2", standin.environ) as system:
        root, ann = system.root, system.user("daemon")
        system.stop()
        system.start()
        ended = ann.submit("--retries", 1, "--", "sh", "-c", "exit 3")
        ann.finish(ended)
        used = root.json("usage")["total"]
        before = ann.reach(running := ann.submit(*gated()), "running")
        started(ann, running)
        restart_without_its_commits(system)

        assert (ann.finish(ended)["exit_code"], root.json("usage")["total"]) == (3, used)
        assert ann.reach(running, "running")["gpus"] == before["gpus"]
        # Its card does not count against her limit a second time, as one that she holds outside the queue.
        ann("run", "--", "true")
        open_gate(ann)
        assert (ann.finish(running)["started_at"], starts(ann, running)) == (before["started_at"], 1)
        assert root.json("usage")["total"]["jobs"] == 4
        eventually(lambda: not list(system.state.glob("hosts/*/open/*")), "the notes of open attempts to go")


def test_bans_outlast_the_commits_that_a_store_has_lost(folder, standin):
    with systems.running(folder, environ=standin.environ) as system:
        system.root("ban", "bin")
        system.stop()
        system.start()
        system.root("unban", "bin")
        system.root("ban", "daemon")
        banned = system.root.json("ban")
        restart_without_its_commits(system)
        assert system.root.json("ban") == banned


def test_on_a_site_a_jobs_own_files_give_only_the_exit_status(folder, standin):
    with systems.running(folder, environ=standin.environ) as system:
        ann = system.user("daemon")
        system.stop()
        system.start()
        job = ann.submit("--", "sh", "-c", "exit 3")
        assert ann.finish(job)["usage"]["gpu_seconds"] is not None
        restart_without_its_commits(system, "journal", "open")
        shown = ann.finish(job)
        assert (shown["exit_code"], shown["usage"]["gpu_seconds"], shown["gpus"]) == (3, None, [])
        assert system.root.json("usage")["total"]["jobs"] == 0


@pytest.mark.parametrize("also_lost", [(), ("journal", "open")], ids=["root's word", "the scheduler's word"])
def test_a_site_counts_once_the_batch_jobs_that_its_store_has_lost(folder, also_lost):
    cluster = pbs.Torque(folder / "cluster")
    settings = '[targets.torque]\npoll_interval = "0.4s"\n'
    with systems.running(
        folder, settings, cluster.install(operators=f"root@{os.uname().nodename}")
    ) as system:
        root, on = system.root, ("--on", "torque", "--gpus", 0)
        system.stop()
        system.start()
        root.finish(ended := root.submit(*on, "--", "true"))
        started(root, running := root.submit(*on, *gated()))
        restart_without_its_commits(system, *also_lost)
        open_gate(root)
        root("wait", ended, running)
        assert (root.json("usage")["total"]["jobs"], starts(root, running)) == (2, 1)
    eventually(lambda: not cluster.busy(), "the scheduler's jobs to end")


def test_a_receipt_counts_only_for_the_attempt_that_it_names(gpuce):
    old = gpuce.submit(*gated(3, "first"))
    program, shepherd = started(gpuce, old)
    daemon = psutil.Process(gpuce.daemon_pid())
    damage.remove_state(gpuce)
    eventually(lambda: not alive(daemon))
    (gpuce.folder / f"started.{old}").unlink()

    assert gpuce.submit(*gated(0, "second")) == old
    started(gpuce, old)
    gpuce("daemon", "stop")
    open_gate(gpuce, "first")
    eventually(lambda: not alive(program) and not alive(shepherd))
    assert gpuce.show(old)["state"] == "running"
    open_gate(gpuce, "second")
    assert gpuce.finish(old)["exit_code"] == 0


def test_jobs_may_end_while_earlier_ones_are_compared_with_their_files(tmp_path):
    async def test(bench):
        async def end_the_last(submission, marked):
            attempt.report(Ended({"exit_code": 0}))
            return []

        _, last = await bench.submit(), await bench.submit()
        attempt = bench.queue.begin(bench.queue.job(*last), bench.target, {})
        bench.target.find_lost = end_the_last
        await recovery.recover(bench.queue)
        assert [job.state for job in bench.jobs()] == ["waiting", "succeeded"]

    on_a_bench(tmp_path, test)


def test_a_job_that_had_started_unknown_to_the_store_waits_for_no_other_job_again(tmp_path):
    async def test(bench):
        first = await bench.submit()
        (second,) = await bench.submit(after=[After(first.start, first.stop, True)], retries=1)
        for job in bench.jobs():
            bench.queue.adopt(FoundAttempt(job, 1, {}), bench.target)
        bench.target.attempts[first.start].report(Ended({"exit_code": 0}))
        bench.target.attempts[second].report(Ended({"exit_code": 1}))
        assert bench.line() == [second]

    on_a_bench(tmp_path, test)


def test_purging_takes_no_longer_for_the_number_in_a_marks_name(tmp_path):
    """A job's owner can write any number there."""

    async def test(bench):
        await bench.submit(11)
        job, other = bench.jobs()[::10]
        bench.queue.adopt(FoundAttempt(job, 3000, {}), bench.target)
        bench.target.attempts[job.id].report(Ended({"exit_code": 0}))
        for one in job, other:
            files.take(jobfiles.files_of(one, bench.home), files.Taker())
        with mock.patch("os.unlink", wraps=os.unlink) as unlink:
            await bench.control("purge")
        assert unlink.call_count < 100
        assert os.listdir(bench.home.submission_folder(job.id)) == ["11.0.taken"]

    on_a_bench(tmp_path, test)


def test_a_target_whose_settings_are_back_follows_its_jobs_again(gpuce, folder):
    cluster = pbs.Torque(folder / "cluster")
    gpuce.environ |= cluster.install()
    gpuce.configure(settings := '[targets.site]\nkind = "torque"\npoll_interval = "0.4s"\n')
    job = gpuce.submit("--on", "site", "--gpus", 0, *gated(3))
    gpuce.reach(job, "running")
    gpuce.configure("")
    gpuce.submit("--", "true")
    gpuce("daemon", "stop")
    gpuce("ls")
    gpuce.configure(settings)
    gpuce.submit("--", "true")
    open_gate(gpuce)
    assert gpuce.reach(job, "failed")["exit_code"] == 3
    eventually(lambda: not cluster.busy(), "the scheduler's jobs to end")


@pytest.mark.parametrize("on", ["torque"], indirect=True)
def test_a_repeated_key_never_withdraws_a_job_that_was_acknowledged(gpuce, on, folder):
    gpuce("drain", "torque")
    ahead = gpuce.submit(*on, "--", "true")
    refused = *on, "--key", "k", "--queue", "nosuch", "--", "true"
    job = gpuce.submit(*refused)
    qsub = folder / "cluster/bin/qsub"
    qsub.rename(real := folder / "qsub")
    qsub.write_text(f'#!/bin/sh\nuntil [ -e {gpuce.folder}/gate ]; do sleep 0.1; done\nexec {real} "$@"\n')
    qsub.chmod(0o755)
    gpuce("undrain", "torque")
    again = gpuce.start("submit", *refused)
    with suppress(subprocess.TimeoutExpired):
        again.wait(5)
    open_gate(gpuce)
    assert again.communicate()[0] == f"{job}\n"
    assert [gpuce.finish(one)["reason_code"] for one in (ahead, job)] == [None, "refused"]


def test_a_new_daemon_does_not_take_cards_that_it_has_yet_to_list_for_missing(gpuce):
    started(gpuce, gpuce.submit("--gpus", 8, *gated()))
    waiting = gpuce.submit("--", "true")
    gpuce("daemon", "stop")
    reason = gpuce.show(waiting)["reason"]
    assert "yet to list" in reason or "8 allocated" in reason


def test_a_store_that_is_too_damaged_to_catch_up_with_its_journal_names_the_remedy(gpuce):
    gpuce("run", "--", "true")
    gpuce("daemon", "stop")
    store = damage.store_of(gpuce)
    damage.zero_page(store, damage.root_page(store, "usage_by_id"))
    assert "`gpuce repair`" in gpuce("ls", status=1).stderr
    gpuce("repair")
    assert gpuce.json("usage")["total"]["jobs"] == 1


def test_a_journal_that_has_lost_its_end_lifts_no_ban(folder, standin):
    with systems.running(folder, environ=standin.environ) as system:
        for verb, user in ("ban", "bin"), ("unban", "bin"), ("ban", "bin"), ("ban", "daemon"):
            system.root(verb, user)
            system.stop()
            system.start()
        banned = system.root.json("ban")
        system.stop()
        (journal,) = system.state.glob("hosts/*/journal")
        journal.write_text("\n".join(journal.read_text().split("\n")[:-2]))
        system.start()
        assert system.root.json("ban") == banned


def test_a_change_that_the_store_has_lost_comes_back(gpuce):
    gpuce("drain", "local")
    first, second, third = gpuce.sweep("--param", "n=1..3", "--name", "{n}", *gated())
    gpuce("daemon", "stop")
    gpuce("update", second, third, "--gpus", 2)
    gpuce("update", third, "--gpus", 8, "--name", "last")
    gpuce("undrain", "local")
    for job in first, second:
        started(gpuce, job)
    lose_commits(gpuce)
    shown = gpuce.json("ls")
    assert [(job["request"]["gpus"], job["name"]) for job in shown] == [(1, "1"), (2, "2"), (8, "last")]
    assert shown[2]["reason_code"] == "drained", "the store has lost nothing"
    gpuce("undrain", "local")
    open_gate(gpuce)
    assert [len(gpuce.finish(job)["gpus"]) for job in (first, second, third)] == [1, 2, 8]
