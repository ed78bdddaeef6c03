"""What one user may take of a shared machine, and how an administrator sees and stops it."""

import contextlib
import os
import shutil
import subprocess
import time
from datetime import datetime

import pytest

from gpuce.cli.drains import moment
from gpuce.model.errors import Refused
from gpuce.model.job import JobSpec
from gpuce.targets.local.host import HostResources
from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support import system as systems

SLEEPER = "--", "sleep", "900"
GIB = 1 << 30
STEADY = "while :; do head -c 2M /dev/zero; sleep 0.1; done"


def row_of(driver, user):
    return next((row for row in driver.json("users") if row["user"] == user), {})


@contextlib.contextmanager
def holding_cards(how, count, standin, make_driver):
    """As the user daemon, without the machine's queue."""
    if how == "private queue":
        private = make_driver(standin.environ, needs.as_user(1))
        private.reach(job := private.submit("--gpus", count, *SLEEPER), "running")
        yield
        private("cancel", job)
        return
    with subprocess.Popen(["sleep", "900"], user=1) as program:
        try:
            for index in range(count):
                standin.occupy(index, pid=program.pid)
            yield
        finally:
            program.kill()
    for index in range(count):
        standin.vacate(index)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["private queue", "plain program"])
def test_cards_held_outside_the_queue_count_against_the_limit_and_are_shown(
    system, standin, make_driver, ann, bob, how
):
    system.root.configure("[limits]\ngpus = 4")
    with holding_cards(how, 4, standin, make_driver):
        job = ann.submit("--", "true")
        eventually(lambda: "4 GPUs that its owner holds outside" in (ann.show(job)["reason"] or ""))
        assert bob("run", "--gpus", 4, "--", "echo", "mine").stdout == "mine\n"
        assert row_of(system.root, "daemon")["gpus_outside"] == 4
        assert "daemon holds 4 GPUs outside" in system.root("ls").stderr
        eventually(lambda: row_of(bob, "daemon")["recent_gpu_hours"] * 3600 > 4)
        assert ann.show(job)["state"] == "waiting"
    assert ann.finish(job)["state"] == "succeeded"


@pytest.mark.slow
def test_nobody_stays_charged_for_a_drained_card_that_they_have_left(system, standin, make_driver):
    with holding_cards("plain program", 1, standin, make_driver):
        eventually(lambda: row_of(system.root, "daemon").get("gpus_outside"))
        system.root("drain", 0)
    eventually(lambda: not row_of(system.root, "daemon").get("gpus_outside"))


@pytest.mark.slow
def test_a_site_can_turn_private_queues_off(folder, standin, make_driver):
    (etc := folder / "etc").mkdir()
    (etc / "gpuce").mkdir()
    (etc / "gpuce/config.toml").write_text("[system]\nprivate_queues = false")
    script = f'mount -t overlay -o lowerdir={etc}:/etc overlay /etc; exec "$@"'
    private = make_driver(
        standin.environ, ["unshare", "--mount", "sh", "-ec", script, "-", *needs.as_user(1)]
    )
    assert "only by its shared queue" in private.refusal("submit", "--", "true")
    assert private("run", "--gpus", 0, "--", "echo", "ran").stdout == "ran\n"
    private.configure("[system]\nprivate_queues = true")
    assert "are the site's" in private.refusal("submit", "--", "true")


@pytest.mark.slow
def test_jobs_without_gpus_leave_cpus_and_memory_for_those_with_them(system, ann, bob):
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    assert "kept for jobs on the other GPUs" in ann.refusal(
        "submit", "--gpus", 0, "--mem", f"{memory - 1}M", *SLEEPER
    )
    greedy = "--gpus", 0, "--cpus", os.cpu_count(), "--mem", f"{memory // 2}M", *SLEEPER
    ann.reach(ann.submit(*greedy), "running")
    second = ann.submit(*greedy)
    assert bob("run", "--cpus", 1, "--mem", f"{memory // 20}M", "--", "echo", "ran").stdout == "ran\n"
    assert ann.show(second)["reason_code"] == "cpus"
    assert row_of(bob, "daemon")["recent_gpu_hours"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "each", "too_much"),
    [("cpus = 1", "--cpus=1", "--cpus=2"), ('mem = "1G"', "--mem=600M", "--mem=2G")],
)
def test_a_site_can_limit_a_users_cpus_and_memory(system, ann, bob, limit, each, too_much):
    system.root.configure(f"[limits]\n{limit}")
    assert "at once" in ann.refusal("submit", too_much, *SLEEPER)
    assert "mem" not in limit or "with --mem" in ann.refusal("submit", *SLEEPER)
    first, second = ann.submit(each, *SLEEPER), ann.submit(each, "--", "true")
    ann.reach(first, "running")
    bob("run", each, "--", "true")
    assert ann.show(second)["reason_code"] == "limit"
    ann("cancel", first)
    assert ann.finish(second)["state"] == "succeeded"


def test_no_mix_of_jobs_reserves_more_memory_than_the_machine_has():
    host = HostResources(cpus=128, mem=512 * GIB, gpus=8, kept=0.5)
    assert host.own(JobSpec(gpus=8)).mem + host.common.mem == host.mem
    assert host.drawn(JobSpec(gpus=2, cpus=16, mem=64 * GIB)) == (0, 0)
    assert host.drawn(JobSpec(gpus=1, cpus=16, mem=64 * GIB)) == (8, 32 * GIB)
    assert host.drawn(JobSpec(gpus=1, share=True, mem=64 * GIB)).mem == 62 * GIB
    assert host._replace(kept=0).drawn(JobSpec(gpus=1, cpus=16, mem=64 * GIB)) == (16, 64 * GIB)


def test_a_job_is_charged_for_the_largest_part_that_it_takes():
    host = HostResources(cpus=128, mem=512 * GIB, gpus=8, kept=0.5)
    specs = JobSpec(gpus=2, cpus=8), JobSpec(gpus=0, cpus=64), JobSpec(gpus=1, mem=128 * GIB)
    assert [host.in_gpus(spec) for spec in specs] == [2, 4, 2]


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["yes", STEADY])
def test_a_log_that_fills_the_disk_holds_up_only_its_owner(folder, standin, writer):
    with systems.small_disk(folder) as prefix, systems.running(folder, "", standin.environ, prefix) as system:
        ann, bob = system.user("daemon"), system.user("bin")
        innocent = ann.submit(*SLEEPER)
        later = ann.submit("--after-any", innocent, "--", "true")
        filler = ann.submit("--", "sh", "-c", writer)
        eventually(lambda: ann("show", filler, "--json", status=None).stdout.count('"ended_at": "'))
        eventually(lambda: bob("submit", "--", "echo", "served", status=None).returncode == 0)
        assert bob("run", "--", "echo", "served").stdout == "served\n"
        assert "daemon's jobs take" in ann.refusal("submit", "--", "true")
        assert "daemon's jobs take" in system.root("doctor", status=1).stdout
        assert row_of(system.root, "daemon")["disk_bytes"] > 50 << 20
        assert row_of(bob, "daemon")["held_up"] and row_of(bob, "daemon")["disk_bytes"] is None
        assert ann.show(innocent)["state"] == "running"
        ann("cancel", innocent)
        eventually(lambda: ann.show(later)["reason_code"] == "disk_full")
        ann("purge", filler)
        assert ann.finish(later)["state"] == "succeeded"


@pytest.mark.slow
def test_only_the_job_that_fills_the_disk_is_cancelled(folder, standin):
    with systems.small_disk(folder) as prefix, systems.running(folder, "", standin.environ, prefix) as system:
        ann = system.user("daemon")
        script = f"[ {{n}} = 1 ] || exec sleep 900; {STEADY}"
        filler, sibling = ann.sweep("--param", "n=1..2", "--", "sh", "-c", script)
        assert "filling the disk" in ann.finish(filler)["reason"]
        assert (ann.show(sibling)["state"], ann.show(sibling)["reason"]) == ("running", None)


@pytest.mark.slow
def test_a_quiet_job_is_not_cancelled_when_something_else_fills_the_disk(folder, standin):
    with systems.small_disk(folder) as prefix, systems.running(folder, "", standin.environ, prefix) as system:
        ann, other = system.user("daemon"), system.state / "other"
        script = "head -c 20M /dev/zero; find $(dirname $(readlink /proc/$$/fd/1)) | xargs touch -d yesterday"
        quiet = ann.submit("--gpus", 0, "--", "sh", "-c", f"{script}; touch written; exec sleep 900")
        eventually((ann.folder / "written").exists)
        system.root.execute("sh", "-c", f"cat /dev/zero >{other}", status=None)
        eventually(lambda: row_of(ann, "daemon")["held_up"])
        system.root.execute("rm", other)
        eventually(lambda: not row_of(ann, "daemon")["held_up"])
        assert (ann.show(quiet)["state"], ann.show(quiet)["reason"]) == ("running", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [
        "rm $(readlink /proc/$$/fd/1); yes; sleep 900",
        "cd $(dirname $(readlink /proc/$$/fd/1)); seq 4000 | xargs touch",
    ],
    ids=["a deleted log", "inodes"],
)
def test_others_go_on_however_the_disk_was_filled(folder, standin, script):
    with (
        systems.small_disk(folder, 3000) as prefix,
        systems.running(folder, "", standin.environ, prefix) as system,
    ):
        ann, bob = system.user("daemon"), system.user("bin")
        ann.submit("--stderr", "/dev/null", "--", "sh", "-c", script)
        eventually(lambda: "daemon's jobs take" in (folder / "system.log").read_text())
        eventually(lambda: bob("run", "--", "true", status=None).returncode == 0)


@pytest.mark.slow
def test_the_daemon_outlives_a_disk_that_it_cannot_measure(folder, standin):
    with systems.small_disk(folder) as prefix:
        subprocess.run([*prefix, "mount", "--bind", "/dev/null", shutil.which("du")], check=True)
        with systems.running(folder, "", standin.environ, prefix) as system:
            system.root.execute("sh", "-c", f"head -c 60M /dev/zero >{system.state}/other", status=None)
            eventually(lambda: "cannot measure" in (folder / "system.log").read_text())
            assert system.root.json("users") == []


@pytest.mark.slow
def test_users_shows_who_holds_and_waits_for_what(system, ann, bob):
    system.root.configure("[limits]\ngpus = 3\n[limits.users.bin]\nweight = 2")
    jobs = ann.sweep("--gpus", 2, "--name", "{n}", "--param", "n=1..4", *SLEEPER)
    ann.reach(jobs[0], "running")
    ann("hold", jobs[3])
    bob("run", "--", "true")
    hers, his = system.root.json("users")
    figures = "user", "running", "waiting", "held", "gpus", "gpus_wanted", "gpu_limit", "weight"
    assert [hers[key] for key in figures] == ["daemon", 1, 2, 1, 2, 4, 3, 1]
    assert [his[key] for key in figures] == ["bin", 0, 0, 0, 0, 0, 3, 2]
    assert hers["share"] > his["share"] > 0 and hers["disk_bytes"] > 0
    assert bob("users").stdout.splitlines()[1].split()[:6] == ["daemon", "1", "3", "2/3", "0", "4"]


@pytest.mark.slow
@pytest.mark.parametrize("what", ["local", "0"])
def test_until_a_planned_drain_only_jobs_that_will_have_ended_start(system, standin, ann, what):
    standin.resize(1)
    assert "to be drained at" in system.root("drain", what, "--at", "2h", "--reason", "new fans").stdout
    system.stop()
    system.start()
    long, endless = ann.submit("--time", "3h", "--", "true"), ann.submit("--", "true")
    assert ann("run", "--time", "1h", "--", "echo", "fits").stdout == "fits\n"
    assert [ann.show(job)["reason_code"] for job in (long, endless)] == ["drained"] * 2
    assert "new fans" in ann("gpus").stdout
    system.root("undrain", what)
    assert ann.finish(endless)["state"] == "succeeded"

    running = ann.submit(*SLEEPER)
    ann.reach(running, "running")
    assert f"job {running} of daemon may still be running" in system.root("drain", what, "--at", "1s").stderr
    eventually(lambda: "is drained" in system.root("doctor", status=None).stdout)
    assert ann.show(running)["state"] == "running"


def test_the_time_of_a_drain_is_written_as_people_do():
    assert moment("2999-01-15 08:00") == datetime(2999, 1, 15, 8).timestamp()
    assert moment("+2h") == pytest.approx(time.time() + 7200, abs=60)
    assert time.localtime(at := moment("8:30"))[3:5] == (8, 30) and 0 < at - time.time() <= 25 * 3600
    for text, complaint in ("2001-01-01", "has passed"), ("25:00", "not a time"), ("soon", "not a time"):
        with pytest.raises(Refused, match=complaint):
            moment(text)
