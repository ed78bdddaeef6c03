"""Several places in one command."""

import re
import sys

from gpuce.testing.driver import eventually
from tests.support.keyboard import at_keyboard
from tests.support.terminal import lines_on_terminal


def test_one_table_has_the_cards_of_every_place_and_a_row_for_one_that_is_down(hosts, laptop):
    hosts.add("box1")
    hosts.add("box2").cut(closing=True)
    header, *rows, summary = laptop("gpus", "--on", "box1,box2").stdout.splitlines()
    assert header.split()[0] == "ON" and [row.split()[0] for row in rows] == ["box1"] * 4 + ["box2"]
    assert "unreachable" in rows[-1] and summary == "4 free, 1 unreachable"


def test_tab_completes_the_names_of_hosts(hosts, laptop):
    hosts.add("box1")
    hosts.add("box2")

    def offered(*words):
        return [line.split()[0] for line in laptop("completion", "--", *words).stdout.splitlines()[1:]]

    assert offered("host", "login", "") == ["box1", "box2"]
    assert offered("submit", "--on", "box1,b") == ["box1,box2"]
    assert offered("gpus", "--on", "a") == ["all"]


def test_a_probe_of_a_host_runs_in_that_hosts_queue(hosts, laptop):
    hosts.add("box")
    findings = {one["check"]: one["status"] for one in laptop.json("doctor", "--on", "box", "--probe")}
    assert (findings["probe"], findings["devices"]) == ("ok", "ok")


def test_listings_say_where_a_dealt_sweep_is_and_that_it_is_stale(hosts, laptop):
    boxes = [hosts.add(name) for name in ("box1", "box2")]
    for job in laptop.sweep("--on", "box1,box2", "--gpus", 4, "--param", "n=1,2", "--", "sleep", "99{n}"):
        laptop.reach(job, "running")
    boxes[1].cut(closing=True)
    eventually(lambda: any(job["stale"] for job in laptop.json("ls")))
    (sweep,) = [line for line in lines_on_terminal(laptop, "ls") if "sweep:1" in line]
    assert "running (stale)" in sweep and "box1,box2" in sweep
    rows = {
        re.search(r"box\d", line)[0]: "stale" in line
        for line in lines_on_terminal(laptop, "ls", "sweep:1")[-2:]
    }
    assert rows == {"box1": False, "box2": True}


def test_python_deals_jobs_among_hosts_and_brings_their_results_back(hosts, laptop):
    hosts.add("box1")
    hosts.add("box2")
    program = """
import gpuce
client = gpuce.Client()
jobs = client.sweep(["sh", "-c", "touch out.{n}"], {"n": [1, 2]}, on=["box1", "box2"], gpus=4)
print(*sorted(job.state for job in client.wait(jobs)), len(client.results(jobs)), len(client.gpus(on=["box1", "box2"])))
"""
    assert laptop.execute(sys.executable, "-c", program).stdout == "succeeded succeeded 2 8\n"
    assert sorted(path.name for path in laptop.folder.glob("out.*")) == ["out.1", "out.2"]


def test_top_on_a_laptop_shows_the_cards_of_its_hosts(hosts, laptop):
    hosts.add("box1")
    hosts.add("box2")
    with at_keyboard(laptop, *laptop.program, "top", size=(120, 40)) as keyboard:
        keyboard.expect("Cards on box1,box2  8 free")
        keyboard.type("q")
        assert keyboard.status() == 0
