"""Starting and finding a daemon where the file system or the installation is not what it should be."""

import errno
import fcntl
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from gpuce.connections.starting import abstract_name
from gpuce.daemon import lock as locking
from gpuce.daemon.lock import lock_queue
from gpuce.home import Home
from gpuce.testing.driver import Driver, eventually
from tests.support import jobs, needs

# Takes the abstract name that it is given, and prints what anyone sends there.
SQUATTER = """
import socket, sys
listener = socket.socket(socket.AF_UNIX)
listener.bind("\\0" + sys.argv[1])
listener.listen(100)
print(flush=True)
sys.stdin.read()
listener.setblocking(False)
try:
    while True:
        print(listener.accept()[0].recv(1000).decode(), end="")
except BlockingIOError:
    pass
"""


@pytest.fixture
def limited(make_driver, standin, folder):
    needs.programs("gcc")
    source = Path(__file__).parents[1] / "lab/limited_file_system.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "limited.so", source, "-ldl"], check=True)
    preload = {"LD_PRELOAD": str(folder / "limited.so")}
    return lambda *lacks: make_driver(standin.environ | preload | dict.fromkeys(lacks, "1"))


def squatter(name):
    command = [*needs.as_user(4242), sys.executable, "-c", SQUATTER, name]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd="/")
    process.stdout.readline()
    return process


@pytest.mark.slow
@pytest.mark.parametrize("lacks", [["NO_FLOCK"], ["NO_SOCKETS"], ["NO_FLOCK", "NO_SOCKETS"]], ids="-".join)
def test_the_queue_works_with_no_locks_or_sockets_in_its_folder(limited, lacks):
    gpuce = limited(*lacks)
    racers = [gpuce.start("submit", "--gpus", "8", *jobs.gated()) for _ in range(4)]
    assert sorted(int(racer.communicate()[0]) for racer in racers) == [1, 2, 3, 4]
    eventually(lambda: len(jobs.services(gpuce, "daemon")) == 1, "the daemons that lost to end")
    assert (jobs.host_folder(gpuce) / "socket").is_socket() == ("NO_SOCKETS" not in lacks)
    assert "a daemon is using the store" in gpuce.refusal("repair")
    # Whichever was stored first has all the cards, and that need not be the one with the lowest id.
    eventually(lambda: any(jobs.starts(gpuce, job) for job in (1, 2, 3, 4)), "a job to start")
    gpuce.kill_daemon()
    jobs.open_gate(gpuce)
    for job in 1, 2, 3, 4:
        jobs.lines(gpuce, f"started.{job}")
    gpuce("wait", "--all")
    assert [jobs.starts(gpuce, job) for job in (1, 2, 3, 4)] == [1] * 4


def test_a_daemon_that_could_not_lock_keeps_out_one_that_can(limited):
    gpuce = limited("NO_FLOCK")
    gpuce("ls")
    assert lock_queue(Home(gpuce.environ)) is None


def test_a_rival_that_is_about_to_listen_on_the_locks_name_is_given_way(tmp_path, monkeypatch):
    home, ask = Home({"GPUCE_HOME": str(tmp_path)}), locking.connect_abstract
    lock_queue(home).close()
    lock = os.stat(f"{home.local}/lock")

    def no_locks(descriptor):
        raise OSError(errno.ENOLCK, "No locks available")

    def asked_too_soon(*arguments):
        holder = ask(*arguments)
        rival.listen()
        return holder

    monkeypatch.setattr(locking.disk, "try_lock", no_locks)
    monkeypatch.setattr(locking, "connect_abstract", asked_too_soon)
    with socket.socket(socket.AF_UNIX) as rival:
        rival.bind(f"\0gpuce-lock/{os.getuid()}/{lock.st_dev}/{lock.st_ino}")
        assert lock_queue(home) is None


def test_the_lock_file_that_earlier_releases_go_by_is_taken_and_heeded(tmp_path):
    home = Home({"GPUCE_HOME": str(tmp_path)})
    with lock_queue(home), open(f"{home.local}/lock") as earlier, pytest.raises(BlockingIOError):
        fcntl.flock(earlier, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with open(f"{home.local}/lock") as earlier:
        fcntl.flock(earlier, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert lock_queue(home) is None


@pytest.mark.slow
def test_another_user_who_takes_the_daemons_name_hears_nothing(limited):
    gpuce = limited("NO_SOCKETS")
    with squatter(abstract_name(Home(gpuce.environ))) as other:
        assert gpuce.output(gpuce.submit("--", "echo", "private")) == "private\n"
        assert other.communicate()[0] == ""


@pytest.mark.slow
def test_another_user_who_takes_the_locks_name_matters_only_with_no_locks(limited):
    gpuce = limited()
    gpuce("ls")
    gpuce("daemon", "stop")
    lock = (jobs.host_folder(gpuce) / "lock").stat()
    with squatter(f"gpuce-lock/{os.getuid()}/{lock.st_dev}/{lock.st_ino}"):
        assert "its file system has no locks" in gpuce("ls", env={"NO_FLOCK": "1"}, status=1).stderr
        gpuce("ls")


def test_doctor_names_an_installation_that_was_removed_under_the_daemon(gpuce):
    # Python takes the link's folder for its virtual environment.
    (gpuce.folder / "venv/bin").mkdir(parents=True)
    python = gpuce.folder / "venv/bin/python"
    python.symlink_to(sys.executable)
    for name in "pyvenv.cfg", "lib":
        (gpuce.folder / "venv" / name).symlink_to(Path(sys.prefix, name))
    gpuce.execute(python, "-m", "gpuce", "ls")
    python.unlink()
    (finding,) = gpuce.json("doctor", status=1)
    assert finding["check"] == "installation" and f"{python} is gone" in finding["detail"]
    gpuce("daemon", "stop")
    assert "installation" not in gpuce("doctor", status=None).stdout


def test_a_read_only_state_folder_can_be_read_and_says_why_it_cannot_be_changed(gpuce):
    needs.root()
    needs.programs("unshare", "mount")
    done = gpuce.submit("--", "echo", "kept")
    gpuce("wait", done)
    running = gpuce.submit(*jobs.gated())
    jobs.started(gpuce, running)
    gpuce("daemon", "stop")
    script = f'mount --bind -o ro {gpuce.home} {gpuce.home}; exec "$@"'
    reader = Driver(gpuce.folder, gpuce.environ, ["unshare", "--mount", "sh", "-ec", script, "-"])
    assert jobs.states(reader) == ["succeeded", "running"]
    assert len(reader.json("ls")) == 2
    assert reader.output(done) == "kept\n"
    assert reader.json("usage")["total"]["jobs"] == 1
    for command in (
        ["submit", "--", "true"],
        ["cancel", running],
        ["purge", done],
        ["wait", "--all"],
        ["repair"],
    ):
        assert "read-only" in reader(*command, status=1).stderr.lower()
    assert "read-only" in reader("doctor", status=1).stdout
    jobs.open_gate(gpuce)
    assert reader.finish(running)["state"] == "succeeded"
    eventually(lambda: not jobs.services(gpuce, "daemon"), "the readers to end")


def test_a_client_goes_on_to_a_real_daemon_once_it_may_write_again(make_driver):
    become = needs.as_user(4242) if os.getuid() == 0 else ()
    gpuce = make_driver({"GPUCE_PRETEND": "1"}, become)
    gpuce("wait", gpuce.submit("--", "true"))
    gpuce("daemon", "stop")
    program = """
import os, gpuce
client = gpuce.Client()
print(client.job(1).state)
os.system("chmod -R u+w state")
print(client.submit(["true"]).id)
"""
    gpuce.execute("chmod", "-R", "u-w", "state")
    assert "you may not write there" in gpuce("submit", "--", "true", status=1).stderr
    assert gpuce.execute(sys.executable, "-c", program).stdout == "succeeded\n2\n"
