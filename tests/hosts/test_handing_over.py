"""Hand-overs whose answer is lost, and hosts that are full, slow or replaced."""

import shlex
import sys

import psutil
import pytest

from gpuce.testing.driver import eventually
from tests.hosts.test_login_nodes import under_name
from tests.hosts.test_routing import add, gated, targets
from tests.support import needs
from tests.support import site as sites
from tests.support.hosts import LAUNCHER, kill


def waiting_for(gate):
    return f"until [ -e {gate} ]; do sleep 0.05; done"


def hand_over_slowly(hosts, laptop, folder):
    """Returns once the host's agent has job 1, which it passes on when `gate` is there."""
    box = hosts.add("box", setup=[f"touch {folder}/arrived", waiting_for(folder / "gate")])
    box.cut(closing=True)
    laptop.submit("--on", "box", "sh", "-c", f"echo $GPUCE_ATTEMPT >>{folder}/ran")
    box.mend()
    eventually((folder / "arrived").exists, "the hand-over")
    return box


def end_the_laptop(hosts):
    eventually(lambda: not kill(hosts.on_laptop()), "the laptop's processes to end")


@pytest.mark.parametrize("purged", [False, True])
def test_a_job_that_ran_unbeknown_to_its_submitter_is_not_run_again(hosts, laptop, folder, purged):
    box = hand_over_slowly(hosts, laptop, folder)
    # It cannot hear the answer.
    psutil.Process(laptop.daemon_pid()).suspend()
    (folder / "gate").touch()
    eventually((folder / "ran").exists, "the job to run")
    box.there.finish(1)
    end_the_laptop(hosts)
    if purged:
        box.there("purge", 1)
    assert laptop.finish(1)["state"] == ("lost" if purged else "succeeded")
    assert (folder / "ran").read_text() == "1\n"


def test_a_job_whose_hand_over_was_broken_off_is_cancelled_without_reaching_the_host(hosts, laptop, folder):
    box = hand_over_slowly(hosts, laptop, folder)
    end_the_laptop(hosts)
    # Otherwise the new daemon may hand it over again before it hears of the cancel.
    box.cut(closing=True)
    laptop("cancel", 1)
    box.mend()
    assert laptop.finish(1)["state"] == "cancelled"
    (folder / "gate").touch()
    assert box.there.json("ls", "--all") == []


def test_a_sweep_waits_here_for_as_long_as_a_site_allows_no_more(laptop, folder, standin):
    (folder / "site").mkdir()
    (folder / "site").chmod(0o777)
    with sites.running(folder / "site", standin.environ) as site:
        site.configure('account = "pool01"', "[limits]\nwaiting = 2")
        site.root("drain", "local")
        laptop.environ["BEARER_TOKEN"] = site.issuer.token("ann")
        laptop("host", "add", "site", str(site.http.base_url).removesuffix("/api/v1/"))
        said = laptop("submit", "--on", "site", "--param", "n=1..4", "echo", "{n}").stderr
        assert "does not have jobs 3-4 yet" in said and "no more waiting jobs" in said
        site.root("undrain", "local")
        assert [laptop.output(job) for job in range(1, 5)] == [f"{n}\n" for n in range(1, 5)]


def test_a_large_sweep_goes_in_one_batch_up_to_max_queued(hosts, laptop):
    box = hosts.add("box", max_queued=1500)
    box.there("drain", "local")
    said = laptop("submit", "--on", "box", "--param", "n=1..1510", "echo", "{n}").stderr
    assert "does not have jobs 1501-1510 yet" in said and "max_queued" in said
    assert (box.there.show(1500)["sweep"], box.there.show(1500)["params"]) == (1, {"n": "1500"})


def test_a_silent_place_is_dealt_nothing(hosts, laptop):
    hosts.add("a")
    hosts.add("b", timeout="1h").cut()
    hosts.connect("a")
    submitted = laptop("submit", "--on", "b,a", "--gpus", 0, "--param", "n=1..6", "--wait", "echo", "{n}")
    assert targets(laptop) == {"a": 6} and "does not have" not in submitted.stderr


def test_a_job_that_has_moved_is_not_retried_where_it_was(hosts, laptop, folder):
    a, _ = add(hosts, "a", "b")
    laptop.sweep("--on", "a,b", "--gpus", 4, "--param", "n=1..4", "--", *gated(folder))
    (folder / "b").touch()
    eventually(lambda: targets(laptop, "--state", "succeeded") == {"b": 3}, "a job to move")
    assert "taken back by its submitter" in a.there.refusal("retry", 2)
    a.there("retry", "sweep:1", status=None)
    assert a.there.show(2)["state"] == "cancelled"


def test_jobs_on_a_node_with_a_state_folder_of_its_own_are_only_out_of_sight(hosts, laptop, folder):
    needs.root()
    needs.programs("unshare")
    host = hosts.add("big")
    program = shlex.join([*under_name('"$(cat "$HOME/node")"'), sys.executable, "-P", "-m", "gpuce"])
    launcher = f'#!/bin/sh\nexport GPUCE_HOME="$HOME/$(cat "$HOME/node")"\nexec {program} "$@"\n'
    host.there.write(LAUNCHER, launcher, 0o755)

    def lead_to(node):
        host.there.write("node", node)
        psutil.wait_procs(kill(host.running("gpuce stdio")), timeout=30)

    try:
        lead_to("one")
        first = laptop.submit("--on", "big", "sh", "-c", f"{waiting_for(folder / 'gate')}; echo first")
        laptop.reach(first, "running")
        lead_to("two")
        second = laptop.submit("--on", "big", "echo", "second")
        assert laptop.output(second) == "second\n"
        assert laptop.show(second)["native_id"] == laptop.show(first)["native_id"]
        assert laptop.show(first)["stale"] and "it went to one" in laptop.refusal("suspend", first)
        lead_to("one")
        (folder / "gate").touch()
        assert laptop.output(first) == "first\n"
    finally:
        end_the_laptop(hosts)
        eventually(lambda: not host.kill(), "the nodes to be idle")
