"""What the daemon keeps, and what it does when there is much to do or something is stuck."""

import resource
import shutil
import socket
import sys
from pathlib import Path

import pytest

import gpuce as package
from gpuce.api import calls
from gpuce.connections.channel import Channel
from gpuce.testing.driver import eventually
from tests.support.jobs import alive, gated, host_folder, open_gate, started


def files_in(gpuce):
    return len(list(gpuce.home.rglob("*")))


def test_more_clients_may_wait_than_the_usual_limit_on_open_files_allows(gpuce):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 2000:
        pytest.skip("needs a hard limit of 2,000 open files")
    gpuce.prefix = ["sh", "-c", 'ulimit -Sn 1024; exec "$@"', "sh"]
    job = gpuce.submit("--", "sh", "-c", "until [ -e gate ]; do sleep 0.1; done; ulimit -Sn")
    daemon = gpuce.daemon_pid()
    request = {"method": calls.WAIT.name, "arguments": {"ids": [str(job)], "timeout": 30}, "repeats": 0}
    request |= {"version": package.__version__, "config": "", "config_required": False, "pretend": ""}
    channels = []
    resource.setrlimit(resource.RLIMIT_NOFILE, (2000, hard))
    try:
        for _ in range(1100):
            channels.append(Channel(socket.socket(socket.AF_UNIX)))
            channels[-1].socket.connect(str(host_folder(gpuce) / "socket"))
            channels[-1].send(request)
        assert gpuce.output(gpuce.submit("--", "echo", "meanwhile")) == "meanwhile\n"
        open_gate(gpuce)
        assert all("result" in channel.read()[0] for channel in channels)
    finally:
        for channel in channels:
            channel.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert (gpuce.output(job), gpuce.daemon_pid()) == ("1024\n", daemon)


def test_a_sweeps_job_leaves_three_files_and_purging_by_age_gives_all_back(gpuce):
    gpuce("submit", "--wait", "--param", "n=1..2", "--", "echo", "{n}")
    eventually(lambda: not list(gpuce.home.rglob("context.json")))
    before = files_in(gpuce)
    gpuce("submit", "--wait", "--param", "n=1..40", "--", "echo", "{n}")
    # Its folder, its record and the link that holds its ids.
    eventually(lambda: files_in(gpuce) - before == 3 * 40 + 3, "only what is kept to be left")

    assert gpuce.json("purge", "--older-than", "1h")["count"] == 0
    waiting = gpuce.submit("--after", gpuce.submit(*gated()), "--", "true")
    gpuce.configure('[daemon]\npurge_after = "0.1s"')
    gpuce("gpus")
    eventually(lambda: [job["id"] for job in gpuce.json("ls", "--all")] == [waiting - 1, waiting])
    eventually(
        lambda: {path.stem for path in gpuce.home.glob("submissions/0/*")} == {str(waiting - 1), str(waiting)}
    )


def test_the_store_shrinks_when_jobs_are_purged(gpuce):
    def size():
        gpuce("daemon", "stop")
        return (host_folder(gpuce) / "store.db").stat().st_size

    gpuce("drain", "local")
    empty = size()
    gpuce("submit", "--param", "n=1..10000", "--", "echo", "{n}")
    gpuce("cancel", "--all")
    assert size() > empty + 1_000_000
    gpuce("purge", "--all")
    assert size() == empty


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
def test_a_stopped_shepherd_does_not_keep_its_job_from_ending(gpuce, ending):
    job = gpuce.submit(*["--time", "2s"] * (ending == "timeout"), *gated())
    program, shepherd = started(gpuce, job)
    shepherd.suspend()
    if ending == "cancel":
        gpuce("cancel", job)
    assert gpuce.finish(job)["reason_code"] == {"cancel": "cancelled", "timeout": "timeout"}[ending]
    assert not alive(program)


def test_jobs_say_so_when_the_installation_is_removed_under_the_daemon(gpuce):
    source = Path(package.__file__).parent
    if (source.parent / "msgspec").exists():
        pytest.skip("needs gpuce to be installed from a checkout")
    copy = shutil.copytree(source, gpuce.folder / "installed/gpuce")
    use_copy = f"import sys; sys.path[sys.path.index({str(source.parent)!r})] = {str(copy.parent)!r}"
    start = f"{use_copy}; from gpuce.cli import main; main(['gpus'])"
    gpuce.execute(sys.executable, "-c", start)
    running = gpuce.submit(*gated())
    started(gpuce, running)
    shutil.rmtree(copy)
    gpuce.submit(*gated())  # There may be one spare shepherd.
    waiting = gpuce.submit("--", "echo", "ran")
    eventually(lambda: "has been removed" in (gpuce.show(waiting)["reason"] or ""), "the true reason")
    assert "has been removed" in (host_folder(gpuce) / "daemon.log").read_text()
    gpuce("daemon", "stop")
    assert gpuce.output(waiting) == "ran\n"
    open_gate(gpuce)
    assert gpuce.output(running) == ""
