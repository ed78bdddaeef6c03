"""A state folder on Linux's NFS server, shared by two login nodes and two nodes of Slurm."""

import contextlib
import random
import subprocess
import time

import pytest

from benchmarks import slurm_campaign as campaign
from benchmarks.campaign_allocations import Allocations, starts_in
from benchmarks.campaign_user import at_work
from gpuce.testing.driver import Driver, eventually
from tests.support import jobs, lab

pytestmark = [pytest.mark.lab, pytest.mark.timeout(900)]
AS_ALICE = (
    "setpriv",
    "--reuid=alice",
    "--regid=alice",
    "--init-groups",
    "env",
    "HOME=/home/alice",
    "USER=alice",
)


@pytest.fixture(scope="module")
def cluster():
    with lab.running("nfs", WITH_SLURM="1") as running:
        yield running


@pytest.fixture
def login(cluster):
    """Makes alice's driver on a host. It works in a folder that is not on NFS, and so stays within reach."""
    folder = cluster.shared_folder()

    def make(host, mount="/home", pretend="2"):
        environ = {"GPUCE_HOME": f"{mount}/alice/{folder.name}", "GPUCE_CONFIG": "", "GPUCE_PRETEND": pretend}
        return Driver(folder, environ, [str(cluster.folder / "on"), host, "root", *AS_ALICE])

    yield make
    print(
        cluster.admin(
            "sh", "-c", f"tail -n 30 $(find /export/alice/{folder.name} -name daemon.log)", check=False
        )
    )
    cluster.admin("sh", "-c", "scancel -u alice; while pkill -KILL -u alice; do sleep 0.2; done", check=False)
    cluster.admin("setquota", "-u", "alice", 0, 0, 0, 0, "/export")


@contextlib.contextmanager
def stalled(cluster):
    cluster.admin("tc", "qdisc", "replace", "dev", "br0", "root", "netem", "loss", "100%")
    try:
        yield
    finally:
        cluster.admin("tc", "qdisc", "del", "dev", "br0", "root")


def is_running(cluster, gate):
    return bool(cluster.admin("pgrep", "-u", "alice", "-f", f"^sh -c .* {gate} ", check=False))


@pytest.mark.parametrize("mount", ["v4", "v3", "nolock"])
def test_two_hosts_share_a_state_folder_and_a_daemon_is_killed(login, mount):
    one, two = (login(host, f"/nfs/{mount}") for host in ("login1", "login2"))
    assert one.submit(*jobs.gated(3)) == 1
    assert two.submit("--", "hostname") == 2
    jobs.lines(one, "started.1")
    one.kill_daemon()
    jobs.open_gate(one)
    assert (one.finish(1)["exit_code"], jobs.starts(one, 1)) == (3, 1)
    assert two.output(2) == "login2\n"
    assert one.json("usage")["total"]["jobs"] == 2


def test_neither_another_client_nor_the_server_adopts_a_hosts_queue(login, cluster):
    one = login("login1")
    one("wait", one.submit("--", "true"))
    one("daemon", "stop")
    queues = f"{one.environ['GPUCE_HOME']}/pretend/hosts"
    for host in "server", "login2":
        login(host)("ls")
        login(host)("daemon", "stop")
        assert cluster.admin("ls", queues).split() == ["login1", host]
        cluster.admin("rm", "-r", f"{queues}/{host}")


def test_a_home_over_its_quota_is_named_and_can_be_purged(login, cluster):
    gpuce = login("login1")
    gpuce("wait", gpuce.submit("--", "head", "-c", "30M", "/dev/zero"))
    running = gpuce.submit(*jobs.gated())
    jobs.lines(gpuce, f"started.{running}")
    # The daemon's log then has no room left in its last block either.
    gpuce.execute(
        "truncate", "--size=%4096", f"{gpuce.environ['GPUCE_HOME']}/pretend/hosts/login1/daemon.log"
    )
    cluster.admin("setquota", "-u", "alice", 0, "25M", 0, 0, "/export")
    gpuce.kill_daemon()
    jobs.open_gate(gpuce)
    eventually(lambda: not is_running(cluster, "gate"), "the job to end")
    for command in ["submit", "--", "true"], ["doctor"]:
        refused = gpuce(*command, status=1)
        assert "Free some space" in refused.stdout + refused.stderr
    listed = gpuce("ls", status=None)
    assert listed.returncode == 0 or "quota" in listed.stderr
    gpuce("purge", 1)
    assert gpuce.finish(running)["state"] == "succeeded"
    assert gpuce.output(gpuce.submit("--", "echo", "room")) == "room\n"


def test_a_job_whose_output_goes_over_the_quota_keeps_its_status(login, cluster):
    gpuce = login("login1")
    # Its last act is the shell's own, since `touch` fails if it cannot close its standard output.
    script = "touch began; until [ -e gate ]; do sleep 0.1; done; head -c 200k /dev/zero; : >ended"
    job = gpuce.submit("--", "sh", "-c", script)
    eventually((gpuce.folder / "began").exists)
    cluster.admin("setquota", "-u", "alice", 0, 1, 0, 0, "/export")
    jobs.open_gate(gpuce)
    eventually(
        lambda: (
            (gpuce.folder / "ended").exists()
            and not cluster.admin("pgrep", "-f", "^sh -c touch", check=False)
        )
    )
    gpuce("ls", status=None)
    cluster.admin("setquota", "-u", "alice", 0, 0, 0, 0, "/export")
    ended = gpuce.finish(job)
    assert (ended["state"], ended["exit_code"]) == ("succeeded", 0), gpuce("logs", job).stderr
    assert any("output" in warning for warning in ended["warnings"]), ended


def test_a_cancel_from_the_other_login_node_does_not_wait_for_a_cache(login, cluster):
    one, two = (login(host, "/nfs/cached", pretend="0") for host in ("login1", "login2"))
    job = one.submit("--on", "slurm", *jobs.gated(gate="never"))
    jobs.lines(one, f"started.{job}")
    two("cancel", job)
    eventually(lambda: not is_running(cluster, "never"), "the job to end")
    assert one.finish(job)["state"] == "cancelled"


def test_a_time_limit_is_kept_while_the_server_stalls(login, cluster):
    gpuce = login("login1")
    job = gpuce.submit("--time", "20s", *jobs.gated(gate="never"))
    jobs.lines(gpuce, f"started.{job}")
    with stalled(cluster):
        eventually(lambda: not is_running(cluster, "never"), "the job to end")
    assert gpuce.finish(job)["reason_code"] == "timeout"


def test_a_cancel_is_carried_out_while_the_server_stalls(login, cluster):
    gpuce = login("login1")
    job = gpuce.submit(*jobs.gated(gate="never"))
    jobs.lines(gpuce, f"started.{job}")
    with stalled(cluster):
        cancel = gpuce.start("cancel", job)
        eventually(lambda: not is_running(cluster, "never"), "the job to end")
    cancel.communicate()
    assert (cancel.returncode, gpuce.finish(job)["state"]) == (0, "cancelled")


def test_a_command_says_that_it_waits_for_a_stalled_server(login, cluster):
    gpuce = login("login1")
    gpuce("ls")
    with stalled(cluster):
        submit = gpuce.start("submit", "--", "true")
        said = submit.stderr.readline()
    assert "waiting for" in said and gpuce.environ["GPUCE_HOME"] in said
    assert gpuce.finish(int(submit.communicate()[0]))["state"] == "succeeded"


def test_packed_sweeps_keep_their_promises_with_takers_on_two_clients(login, cluster):
    gpuce, pack, seconds = login("login1", pretend="0"), 3, 3600
    gpuce.environ["GPUCE_CONFIG"] = str(gpuce.folder / "config.toml")
    gpuce.configure('[targets.slurm]\npatience = "10s"\n')
    (trace := gpuce.folder.parent / "trace").touch()
    trace.chmod(0o666)
    allocations = Allocations(cluster, gpuce, trace, pack, on=lambda node: ("on", node, "root"))
    user = campaign.packing_user(gpuce, None, trace, 1, pack, seconds, "--queue", "wide")
    faults, chance, due = ["scancel", "daemon", "shepherd", "preemption"], random.Random(1), 8

    def has_struck(fault):
        return gpuce.kill_daemon() is None if fault == "daemon" else allocations.strike(fault, chance)

    for numbers in campaign.sweeps(800, 100):
        with at_work([user], [numbers]) as busy:
            while busy():
                time.sleep(0.2)
                if faults and len(starts_in(trace)) >= due and has_struck(faults[0]):
                    faults, due = faults[1:], len(starts_in(trace)) + 8
        if not faults:
            break
    assert campaign.packed_untruths(user, trace, allocations, seconds) == []
    assert not faults and {start.node for start in starts_in(trace)} == {"node1", "node2"}


@pytest.fixture
def site(cluster):
    """Each user's driver on login1, with a state folder that only that host has."""
    folder = cluster.shared_folder()

    def driver(user):
        become = [] if user == "root" else ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
        environ = {"GPUCE_SYSTEM": f"/tmp/{folder.name}", "GPUCE_CONFIG": str(folder / "config.toml")}
        made = Driver(folder, environ, [str(cluster.folder / "on"), "login1", "root", *become])
        del made.environ["GPUCE_HOME"]
        return made

    return {user: driver(user) for user in ("root", "alice", "bob")}


@pytest.fixture
def system_daemon(site):
    root = site["root"]
    root.configure('[system]\nshared_folder = "/home/site"\n[targets.slurm]\npoll_interval = "1s"\n')
    daemon = root.start("daemon", "system", stdin=subprocess.DEVNULL, stdout=None, stderr=None)
    try:
        pid = eventually(root.daemon_pid, "the system daemon")
        yield
        root.execute("kill", pid)
    finally:
        daemon.kill()
        daemon.wait()


@pytest.mark.parametrize("state", ["/home/state", "/home/open/state"])
def test_a_state_folder_on_a_squashed_export_is_refused_with_the_remedy(site, cluster, state):
    cluster.admin("install", "-d", "-m", "1777", "/export/open")
    said = site["root"].refusal("daemon", "system", "--state", state)
    assert "root_squash" in said and "shared_folder" in said
    assert cluster.admin("ls", "-A", "/export/open") == ""


def test_a_batch_site_works_on_a_squashed_export(site, cluster, system_daemon):
    root, alice, bob = site.values()
    on = "--on", "slurm"
    said = alice("submit", *on, "--", "true", status=1).stderr
    assert "root_squash" in said and "install -d -o root -m 1777" in said
    cluster.admin("install", "-d", "-o", "root", "-m", "1777", "/export/site")
    eventually(lambda: root.execute("test", "-d", "/home/site", status=None).returncode == 0)

    job = alice.submit(
        *on, "--env", "WORD=up", "--native=--comment=x", "--", "sh", "-c", "echo $WORD; hostname"
    )
    assert alice.output(job) == "up\nnode1\n"
    assert root("logs", job).stdout == "up\nnode1\n"
    assert len(alice.show(job)["gpus"]) == 1
    (own,) = cluster.admin("sh", "-c", "echo /export/site/*").replace("/export", "/home").split()
    for attack in ["ls", own], ["mv", own, "/home/site/taken"]:
        assert bob.execute(*attack, status=None).returncode != 0
    assert "root_squash" in root("submit", *on, "--", "true", status=1).stderr

    alice.write("in", "text\n")
    boxed = alice.submit(*on, "--input", "in", "--output", "out", "--", "cp", "in", "out")
    alice.output(boxed)
    alice("output", boxed, "--dir", ".")
    assert (alice.folder / "out").read_text() == "text\n"
    alice("purge", job, boxed)
    assert cluster.admin("find", "/export/site", "-type", "f", "-not", "-name", "*.pyz") == ""

    # Once a user's folder has gone, anyone can take its name.
    alice.execute("rm", "-r", own)
    bob.execute("mkdir", "-m", "777", own)
    assert alice.output(alice.submit(*on, "--", "echo", "again")) == "again\n"
    assert bob.execute("ls", "-A", own).stdout == ""
