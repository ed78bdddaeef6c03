"""A login name that leads to several login nodes, which share a home folder."""

import os
import shlex
import sys

import psutil
import pytest

from gpuce.api import calls
from gpuce.api.agent import SUBMIT_THERE
from gpuce.connections.opening import open_host
from gpuce.daemon.keys import key_of
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import Principal
from gpuce.testing.driver import eventually
from tests.support import damage, needs
from tests.support.hosts import LAUNCHER, Account, kill


def under_name(name):
    return ["unshare", "--uts", "sh", "-c", f'hostname {name}; exec "$@"', "sh"]


class Cluster:
    """The target `big`. `nodes[NAME]` runs commands on a node, and each has a queue from the start."""

    def __init__(self, hosts):
        self.host = host = hosts.add("big", setup=["export WHERE=big"])
        program = shlex.join([*under_name('"$(cat "$HOME/node")"'), sys.executable, "-P", "-m", "gpuce"])
        host.there.write(LAUNCHER, f'#!/bin/sh\nexec {program} "$@"\n', 0o755)
        self.nodes = {
            name: Account(host.home, host.home, host.there.environ, under_name(name))
            for name in ("one", "two")
        }
        for node in self.nodes.values():
            node("ls")
        self.lead_to("one")

    def lead_to(self, name):
        """Ends the open connections, and the next lands there."""
        self.host.there.write("node", name)
        psutil.wait_procs(kill(self.host.running("gpuce stdio")), timeout=30)

    def queues(self):
        """The node of each job."""
        return [job["host"] or "two" for job in self.nodes["two"].json("ls", "--all")]


@pytest.fixture
def cluster(hosts):
    needs.root()
    needs.programs("unshare")
    yield (made := Cluster(hosts))
    eventually(lambda: not kill(hosts.on_laptop()), "the laptop's processes to end")
    for node in made.nodes.values():
        node("cancel", "--all", status=None)
        node("wait", "--all", status=None)
    for node in made.nodes.values():
        node("daemon", "stop", status=None)
    eventually(lambda: not made.host.kill(), "the nodes to be idle")
    hosts["big"].there.home = made.host.home / "no-queue"


def gated(gate, then="true"):
    return "--", "sh", "-c", f"echo up; until [ -e {gate} ]; do sleep 0.05; done; {then}"


def start(laptop, *words):
    job = laptop.submit("--on", "big", *words)
    eventually(lambda: laptop("logs", job).stdout == "up\n", "a live log")
    laptop.reach(job, "running")
    return job


def move(cluster, laptop, name):
    cluster.lead_to(name)
    eventually(lambda: laptop("gpus", "--on", "big", status=None).returncode == 0, "a new connection")


def test_jobs_are_followed_and_controlled_from_another_node(cluster, laptop, folder):
    work = gated(folder / "gate", "echo $GPUCE_ATTEMPT | tee result; [ $GPUCE_ATTEMPT = 2 ]")
    filler = start(laptop, "--gpus", 4, "--retries", 1, *work)
    changed = laptop.submit("--on", "big", "sh", "-c", "echo $GPUCE_GPU_COUNT $WORD")
    dropped = laptop.submit("--on", "big", "true")
    move(cluster, laptop, "two")

    assert "queue of one" in str(laptop.json("why", changed))
    laptop("hold", changed)
    assert cluster.nodes["one"].show(changed)["state"] == "held"
    laptop("update", changed, "--gpus", 2, "--env", "WORD=new")
    laptop("release", changed)
    laptop("cancel", dropped)
    assert laptop.finish(dropped)["state"] == "cancelled"
    (folder / "gate").touch()
    assert (laptop.output(filler), laptop.output(changed)) == ("up\n1\nup\n2\n", "2 new\n")
    laptop("output", filler)
    assert (laptop.folder / "result").read_text() == "2\n"
    laptop("purge", f"{filler}-{dropped}")
    assert cluster.nodes["one"].json("ls", "--all") == []


def test_dependants_of_jobs_on_both_nodes_go_on_while_the_laptop_is_away(cluster, laptop, folder):
    first = laptop.sweep("--on", "big", "--param", "n=0,1", *gated(folder / "gate", "exit {n}"))
    move(cluster, laptop, "two")
    second = laptop.submit("--on", "big", *gated(folder / "gate"))
    for words in ("--after", f"{first[0]},{second}"), ("--param", "m=a,b", "--after-each", "sweep:1"):
        assert "does not have" not in laptop("submit", "--on", "big", *words, "echo", "{m}").stderr
    two = cluster.nodes["two"]
    assert [job["state"] for job in two.json("ls", "4-6")] == ["waiting"] * 3
    cluster.host.cut(closing=True)
    (folder / "gate").touch()
    assert [two.finish(job)["state"] for job in (4, 5, 6)] == ["succeeded", "succeeded", "cancelled"]
    assert cluster.queues() == ["one"] * 2 + ["two"] * 4


def test_jobs_move_out_of_another_nodes_queue(cluster, hosts, laptop, folder):
    hosts.add("box", setup=["export WHERE=box"])
    work = gated(f"{folder}/$WHERE", f"echo {{n}} >>{folder}/ran")
    jobs = laptop.sweep("--on", "big,box", "--gpus", 4, "--param", "n=1..4", *work)
    eventually(lambda: len(laptop.json("ls", "--state", "running")) == 2, "both places to be full")
    move(cluster, laptop, "two")
    (folder / "box").touch()
    eventually(lambda: len(laptop.json("ls", "--all", "--state", "succeeded")) == 3, "a job to move")
    (folder / "big").touch()
    laptop("wait", "--all")
    assert sorted(map(int, (folder / "ran").read_text().split())) == jobs


def test_jobs_of_a_node_that_has_gone_or_cannot_be_read_are_stale(cluster, laptop, folder):
    running, waiting = (
        start(laptop, "--gpus", 4, *gated(folder / "gate")),
        laptop.submit("--on", "big", "true"),
    )
    cluster.lead_to("two")
    cluster.nodes["one"]("daemon", "stop")
    for job in running, waiting:
        eventually(
            lambda job=job: "no daemon" in str(laptop.json("why", waiting)) and laptop.show(job)["stale"]
        )

    store = cluster.host.there.home / "hosts/one/store.db"
    sound = store.read_bytes()
    store.write_bytes(b"damaged" * 1000)
    cluster.nodes["two"]("daemon", "stop")
    eventually(lambda: "cannot be read" in str(laptop.json("why", waiting)), "the trouble to be named")
    assert laptop.output(laptop.submit("--on", "big", "--gpus", 0, "echo", "new")) == "new\n"
    store.write_bytes(sound)
    (folder / "gate").touch()
    cluster.nodes["one"]("ls")
    assert [laptop.finish(job)["state"] for job in (running, waiting)] == ["succeeded"] * 2


def test_a_hand_over_whose_answer_is_not_known_is_found_from_another_node(cluster, laptop, folder):
    laptop.output(laptop.submit("--gpus", 0, "true"))
    laptop("daemon", "stop")
    earlier = (store := damage.store_of(laptop)).read_bytes()
    job = start(laptop, *gated(folder / "gate"))
    laptop("daemon", "stop")
    store.write_bytes(earlier)
    cluster.lead_to("two")
    laptop.reach(job, "running")
    (folder / "gate").touch()
    assert laptop.output(job) == "up\n" and cluster.queues() == ["one"]


@pytest.fixture
def call(cluster, laptop):
    def on(node, row, params):
        cluster.lead_to(node)
        with open_host("ssh://big", os.environ | laptop.environ, None, 60, True) as connection:
            return connection.call(row, params)

    return on


def keyed(key, *command):
    nothing = dict.fromkeys(["copy", "table", "lines", "sandbox", "script", "vo", "commit", "batch"])
    job = {"folder": ".", "command": list(command), "options": {"gpus": 0, "key": key}, "params": {}}
    return job | nothing | {"variables": [], "foreground": False, "nonce": os.urandom(16).hex()}


def test_a_hand_over_that_is_repeated_on_another_node_is_the_same_job(cluster, call):
    first = call("one", SUBMIT_THERE, keyed("k", "true"))["id"]
    cluster.nodes["one"].finish(first)
    for _ in "while its node runs", "and once that has gone":
        assert call("two", SUBMIT_THERE, keyed("k", "true"))["id"] == first
        with pytest.raises(Refused, match="is different"):
            call("two", SUBMIT_THERE, keyed("k", "false"))
        cluster.nodes["one"]("daemon", "stop")
    assert cluster.queues() == ["one"]


def test_a_key_that_is_taken_and_has_no_job_yet_is_no_refusal(cluster, call):
    home = cluster.host.there.home
    (home / "keys").mkdir(exist_ok=True)
    for key in "abc":
        (home / "keys" / key_of(Principal(os.getuid()), key)).symlink_to("one")
    news = call("two", calls.FOLLOW, {"keys": ["a", "never"], "jobs": [], "cursor": None, "timeout": 0})
    assert (news["batches"], news["out_of_sight"]) == ({}, ["a"])
    call("two", SUBMIT_THERE, keyed("a", "true"))
    cluster.nodes["one"]("wait", "--all")
    cluster.nodes["one"]("daemon", "stop")
    call("two", SUBMIT_THERE, keyed("b", "true"))
    assert cluster.queues() == ["one", "two"]

    sound = (store := home / "hosts/one/store.db").read_bytes()
    store.write_bytes(b"damaged" * 1000)
    with pytest.raises(GpuceError) as failure:
        call("two", SUBMIT_THERE, keyed("c", "true"))
    store.write_bytes(sound)
    assert not isinstance(failure.value, Refused)


def test_a_hosts_queue_is_used_directly_through_either_node(cluster, laptop, folder):
    def there(*words):
        return laptop("--server", "ssh://big", *words).stdout

    there("submit", *gated(folder / "gate", "echo 1 >loss"))
    cluster.lead_to("two")
    there("submit", "--after", 1, "echo", "next")
    there("submit", "--after", 1, "true")
    cluster.lead_to("one")
    there("cancel", 3)
    cluster.lead_to("two")
    (folder / "gate").touch()
    there("wait", 1, 2)
    assert (there("logs", 1), there("logs", 2)) == ("up\n", "next\n")
    there("output", 1)
    assert (laptop.folder / "loss").read_text() == "1\n"


@pytest.mark.lab
def test_slurm_jobs_go_on_when_the_first_login_node_dies(real_hosts_and_slurm):
    hosts, laptop = real_hosts_and_slurm, real_hosts_and_slurm.laptop
    login, shared = hosts.add("login", on="slurm"), hosts.shared
    sshd = "/usr/sbin/sshd", "-f", login.folder / "sshd_config", "-p", "2222", "-o", "PidFile=/run/two.pid"
    login.lab.admin(*under_name("two"), *sshd)
    try:
        work = gated(shared / "gate", f"echo $GPUCE_JOB_ID >>{shared}/ran; [ $GPUCE_ATTEMPT = 2 ]")
        first = laptop.submit("--on", "login", "--retries", 1, *work)
        second = laptop.submit("--on", "login", "--after", first, "echo", "second")
        unwanted = laptop.submit("--on", "login", *gated(shared / "never"))
        laptop.reach(first, "running")
        # On a local disk, a name that has no queue would adopt the only one.
        login.there.execute("touch", login.there.home / "hosts/head/on-network")
        laptop.write(
            laptop.user_home / ".ssh/config", "Host login\n  Port 2222\n  HostKeyAlias login\n", 0o644
        )
        # An agent on the first node would start its daemon again.
        agents = login.running("gpuce stdio")
        kill(hosts.on_laptop("ssh"))
        psutil.wait_procs(kill(agents), timeout=30)
        login.there("daemon", "stop")

        laptop("cancel", unwanted)
        third = laptop.submit("--on", "login", "--after", second, "echo", "third")
        (shared / "gate").touch()
        assert [laptop.output(job) for job in (first, second, third)] == ["up\nup\n", "second\n", "third\n"]
        assert laptop.finish(unwanted)["state"] == "cancelled"
        assert (shared / "ran").read_text() == f"{first}\n" * 2
        assert [job["host"] for job in login.there.json("ls", "--all")] == ["two"] * 4
    finally:
        login.lab.admin("sh", "-c", "kill $(cat /run/two.pid)")
