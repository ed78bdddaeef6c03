"""A full disk: the state folder is a small tmpfs, in a mount namespace of its own."""

import subprocess

import pytest

from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support.jobs import alive, gated, open_gate, started, starts, states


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
