"""A full disk: the state folder is a small tmpfs, in a mount namespace of its own."""

import subprocess
import sys

import psutil
import pytest

from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support.jobs import alive, gated, open_gate, started, starts, states

READER = """
import glob, sqlite3, sys
store = sqlite3.connect(f"file:{glob.glob('state/hosts/*/store.db')[0]}?mode=ro", uri=True)
store.execute("BEGIN")
print(store.execute("SELECT count(*) FROM jobs").fetchall(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def namespace():
    needs.root()
    needs.programs("unshare", "nsenter", "mount")
    command = ["unshare", "--mount", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        keeper.stdout.readline()
        yield ["nsenter", f"--mount=/proc/{keeper.pid}/ns/mnt"]


@pytest.fixture
def cramped(namespace, make_driver, standin):
    standin.resize(1)
    gpuce = make_driver(standin.environ, namespace)
    gpuce.home.mkdir()
    gpuce.execute("mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", gpuce.home)
    return gpuce


def fill(gpuce):
    assert "No space" in gpuce.execute("sh", "-c", "cat /dev/zero >> state/filler", status=1).stderr


def test_a_full_disk_stops_new_work_and_loses_none(cramped):
    running, waiting = cramped.sweep("--param", "n=3,0", *gated("{n}"))
    started(cramped, running)
    fill(cramped)
    open_gate(cramped)
    assert cramped.finish(running)["exit_code"] == 3
    assert "is full. Free some space" in cramped("submit", "--", "true", status=1).stderr
    assert "is full" in cramped("doctor", status=1).stdout
    assert cramped.show(waiting)["reason_code"] == "disk_full"
    cramped.kill_daemon()
    assert states(cramped) == ["failed", "waiting"]

    cramped.execute("rm", "state/filler")
    assert cramped.finish(waiting)["state"] == "succeeded"
    assert cramped.output(cramped.submit("--", "echo", "again")) == "again\n"
    assert (starts(cramped, running), starts(cramped, waiting)) == (1, 1)


@pytest.mark.slow
def test_a_shepherd_keeps_its_receipt_until_there_is_room_for_it(cramped):
    job = cramped.submit(*gated(3))
    program, shepherd = started(cramped, job)
    cramped("daemon", "stop")
    # With a mark that was made on a full disk, the receipt needs a new block.
    cramped.execute("sh", "-c", "rm state/hosts/*/reserve; truncate -s 0 state/submissions/*/*/*.taken")
    fill(cramped)
    open_gate(cramped)
    eventually(lambda: not alive(program))
    assert "Free some space" in cramped("ls", status=1).stderr
    assert alive(shepherd)
    cramped.execute("rm", "state/filler")
    assert cramped.finish(job)["exit_code"] == 3


def test_purge_makes_room_when_no_daemon_can_write(cramped):
    large = cramped.submit("--", "head", "-c", "14M", "/dev/zero")
    job = cramped.submit(*gated(3))
    program, _ = started(cramped, job)
    cramped("daemon", "stop")
    cramped.execute("sh", "-c", "rm state/hosts/*/reserve")
    fill(cramped)
    open_gate(cramped)
    eventually(lambda: not alive(program))
    assert "Free some space" in cramped("ls", status=1).stderr
    cramped("purge", large)
    assert cramped.finish(job)["exit_code"] == 3
    assert states(cramped) == ["failed"]


@pytest.mark.slow
def test_a_sweep_that_does_not_fit_is_refused_whole(cramped):
    job = cramped.submit(*gated(3))
    started(cramped, job)
    sweep = "--param", "n=1..3000", "--name", "{n}" + "x" * 10_000
    refused = cramped("submit", *sweep, "--", "true", status=1)
    assert "Free some space" in refused.stderr and refused.stdout == ""
    open_gate(cramped)
    assert cramped.finish(job)["exit_code"] == 3
    assert states(cramped) == ["failed"]
    assert cramped.output(cramped.submit("--", "echo", "again")) == "again\n"


@pytest.mark.slow
def test_purge_makes_room_when_another_writer_filled_the_disk_during_a_sweep(cramped):
    cramped.execute("mount", "-o", "remount,size=160m", cramped.home)
    large = cramped.submit("--", "head", "-c", "14M", "/dev/zero")
    cramped.finish(large)
    daemon = psutil.Process(cramped.daemon_pid())
    # While the store is being read, as for a backup, its log cannot be copied into it.
    with cramped.spawn(sys.executable, "-c", READER) as reader:
        reader.stdout.readline()
        sweep = "--param", "m=1..700", "--param", "n=1..700"
        with cramped.start("submit", *sweep, "--", "echo", "{m}", "{n}") as submit:
            eventually(lambda: cramped.json("daemon", "status")["jobs"].get("waiting", 0) > 20_000)
            daemon.suspend()
            # A writer that goes on takes the reserve too, as soon as that is given up.
            cramped.execute("sh", "-c", "rm state/hosts/*/reserve")
            fill(cramped)
            daemon.resume()
            ids, complaint = submit.communicate()
    assert (submit.returncode, ids) == (1, "") and "Free some space" in complaint
    assert states(cramped, "--state", "succeeded") == ["succeeded"]
    cramped("purge", large)
    eventually(lambda: not cramped.json("daemon", "status")["jobs"], "the sweep to be withdrawn")
    assert cramped.output(cramped.submit("--", "echo", "again")) == "again\n"
