"""Whose queue it is when a host's name changes, or a container with another name shares the state folder."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest

from gpuce.connections.starting import locate
from gpuce.home import FORMER_NAMES, ON_NETWORK, Home
from gpuce.testing.driver import Driver, eventually
from tests.support import jobs, needs, system


@pytest.fixture
def host():
    """Makes a host with a name of its own, and returns the prefix that enters it."""
    needs.root()
    needs.programs("unshare", "nsenter")
    with contextlib.ExitStack() as stack:

        def make(name):
            command = ["unshare", "--uts", "sh", "-c", f"hostname {name}; echo; exec cat"]
            holder = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            holder.stdout.readline()
            return ["nsenter", "--uts", "--target", str(holder.pid)]

        yield make


@pytest.fixture
def laptop(host, make_driver, standin):
    return make_driver(standin.environ, host("old"))


def beside(gpuce, prefix):
    other = Driver(gpuce.folder, gpuce.environ, prefix)
    return contextlib.closing(other)


def queues(gpuce):
    return sorted(os.listdir(gpuce.home / "hosts"))


@pytest.mark.slow
def test_a_renamed_host_keeps_its_jobs_keys_and_drains(laptop):
    done = laptop.submit("--key", "k", "--", "echo", "kept")
    laptop("wait", done)
    laptop("drain", "0")
    for name in "new", "newer", "old":
        laptop("daemon", "stop")
        laptop.execute("hostname", name)
        assert jobs.states(laptop) == ["succeeded"]
        assert queues(laptop) == [name]
        assert laptop.submit("--key", "k", "--", "echo", "kept") == done
    assert laptop.output(done) == "kept\n"
    assert jobs.cards(laptop.finish(laptop.submit("--", "true"))) == [1]


@pytest.mark.slow
def test_a_daemon_that_is_alive_goes_on_serving_and_its_jobs_outlast_it(laptop):
    ending, cancelled = laptop.submit(*jobs.gated(3)), laptop.submit(*jobs.gated(gate="never"))
    jobs.started(laptop, ending), jobs.started(laptop, cancelled)
    first = laptop.daemon_pid()
    laptop.execute("hostname", "new")
    assert (laptop.daemon_pid(), jobs.states(laptop)) == (first, ["running", "running"])
    laptop.kill_daemon()
    eventually(lambda: queues(laptop) == ["new"], "a shepherd to start a daemon, which adopts the queue")
    laptop("cancel", cancelled)
    assert laptop.finish(cancelled)["state"] == "cancelled"
    jobs.open_gate(laptop)
    assert (laptop.finish(ending)["exit_code"], jobs.starts(laptop, ending)) == (3, 1)
    assert queues(laptop) == ["new"]


@pytest.mark.slow
def test_a_shepherd_that_began_after_the_renaming_restarts_the_daemon(laptop):
    laptop("ls")
    laptop.execute("hostname", "new")
    laptop("wait", laptop.submit("--", "true"))
    laptop.submit("--gpus", "8", *jobs.gated())
    waiting = laptop.submit(*jobs.gated())
    laptop.kill_daemon()
    jobs.open_gate(laptop)
    assert jobs.lines(laptop, f"started.{waiting}") and queues(laptop) == ["new"]


@pytest.mark.slow
def test_commands_that_race_adopt_the_queue_once(laptop):
    laptop("wait", laptop.submit("--", "true"))
    laptop("daemon", "stop")
    laptop.execute("hostname", "new")
    racers = [laptop.start("submit", "--", "true") for _ in range(6)]
    assert sorted(int(racer.communicate()[0]) for racer in racers) == list(range(2, 8))
    laptop("wait", "--all")
    assert (queues(laptop), jobs.states(laptop)) == (["new"], ["succeeded"] * 7)


def test_an_adoption_that_was_killed_before_its_rename_is_made_again(laptop):
    laptop("wait", laptop.submit("--", "true"))
    laptop("daemon", "stop")
    (laptop.home / "hosts/old" / FORMER_NAMES).mkdir()
    (laptop.home / "hosts/old" / FORMER_NAMES / "old").touch()
    (laptop.home / "hosts/new").mkdir()
    laptop.execute("hostname", "new")
    assert (jobs.states(laptop), queues(laptop)) == (["succeeded"], ["new"])


@pytest.mark.slow
def test_a_container_beside_a_live_daemon_has_a_queue_of_its_own(laptop, host):
    laptop("ls")
    with beside(laptop, host("container")) as container:
        assert container.output(container.submit("--", "hostname")) == "container\n"
        assert laptop.output(laptop.submit("--", "hostname")) == "old\n"
        assert queues(laptop) == ["container", "old"]
        laptop("daemon", "stop")
        container("daemon", "stop")
    with beside(laptop, host("third")) as third:
        third("ls")
        assert queues(laptop) == ["container", "old", "third"]


def test_a_daemon_that_dies_as_it_is_reached_is_not_taken_for_a_containers(tmp_path):
    home = Home({"GPUCE_HOME": str(tmp_path)})
    (old := tmp_path / "hosts/former-name").mkdir(parents=True)
    (old / "store.db").touch()
    with socket.socket(socket.AF_UNIX) as listener:
        # The process that listened has gone, and the socket still takes a connection.
        script = "import socket; s = socket.socket(fileno=0); s.bind('socket'); s.listen()"
        subprocess.run([sys.executable, "-c", script], stdin=listener, cwd=old, check=True)
        locate(home)
    assert home.instance == old.name


@pytest.mark.slow
def test_a_file_server_does_not_adopt_the_queue_of_its_client(laptop):
    laptop("ls")
    laptop("daemon", "stop")
    (laptop.home / "hosts/old" / ON_NETWORK).touch()
    laptop.execute("hostname", "server")
    laptop("ls")
    assert queues(laptop) == ["old", "server"]


def test_a_former_name_is_ours_until_it_has_a_queue_of_its_own(tmp_path):
    home = Home({"GPUCE_HOME": str(tmp_path)})
    os.makedirs(f"{home.local}/{FORMER_NAMES}")
    open(f"{home.local}/{FORMER_NAMES}/was", "w").close()
    assert [home.is_own(name) for name in (home.instance, "was", "other", "")] == [True, True, False, False]
    (tmp_path / "hosts/was").mkdir()
    (tmp_path / "hosts/was/store.db").touch()
    assert not home.is_own("was")


@pytest.mark.slow
def test_users_reach_the_system_daemon_of_a_renamed_host(host, folder, standin):
    with system.running(folder, environ=standin.environ, prefix=host("old")) as machine:
        user = machine.user("bin")
        job = user.submit("--", "echo", "kept")
        machine.root.execute("hostname", "new")
        assert user.output(job) == "kept\n"
        machine.stop()
        machine.start()
        assert (user.output(job), os.listdir(machine.state / "hosts")) == ("kept\n", ["new"])
