"""Nodes that lack what the login host has, on the real schedulers: what a job says, and what a probe finds."""

import json
import os
import signal
import sys
import tomllib

import psutil
import pytest

from gpuce.testing.driver import eventually
from tests.support import lab, nodes, system
from tests.targets.owned import alice_of

pytestmark = pytest.mark.lab

# What lists the jobs that each still has, and what makes it hold one.
LISTING = {"slurm": ["squeue", "-h"], "gridengine": ["qstat"], "htcondor": ["condor_q", "-af", "ClusterId"]}
HOLD = {"slurm": "--hold", "gridengine": "-h", "htcondor": "hold=true"}
# A job is to fail on what it knows, and not once this is spent.
SETTINGS = '[targets.{}]\npoll_interval = "0.5s"\npatience = "1d"\n'


@pytest.fixture(scope="module", params=LISTING)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def cluster(target):
    with lab.running(target) as running:
        yield running


@pytest.fixture
def node(cluster, folder):
    with nodes.of(cluster, folder) as made:
        yield made


@pytest.fixture
def gpuce(node, make_driver, target):
    driver = make_driver({"GPUCE_TARGET": target}, node.user)
    driver.configure(SETTINGS.format(target) + "shared_folder = true\n" * (target == "htcondor"))
    driver.home.mkdir(mode=0o700)
    os.chown(driver.home, lab.ALICE, lab.ALICE)
    return driver


@pytest.fixture
def cards(standin, gpuce, target):
    """Four A100s, by the UUIDs that HTCondor's pool has."""
    standin.resize(4)
    if target == "htcondor":
        for index, start in enumerate(("a0", "b1", "c2", "d3")):
            standin.set(index, uuid=f"GPU-{start}223334-4445-5667-899a-abbccddeeff0")
    gpuce.environ |= standin.environ
    return standin


def probe(gpuce, *options, status=0, **more):
    """The worst finding of each check."""
    findings = gpuce.json("doctor", "--probe", *options, status=status, **more)
    return {one["check"]: one for one in sorted(findings, key=lambda one: one["status"] == "fault")}


def faults(found):
    return {check for check, one in found.items() if one["status"] == "fault"} - {"probe"}


def test_a_python_from_a_module_starts_the_shepherd_and_its_readers(gpuce, node, cards, folder):
    python, libraries = nodes.module_python(folder)
    node.remove_pythons()
    wanted = f"{libraries}:{cards.environ['LD_LIBRARY_PATH']}"
    loaded = {
        "PATH": f"{python.parent}:{gpuce.execute('printenv', 'PATH').stdout.strip()}",
        "LD_LIBRARY_PATH": wanted,
    }
    job = gpuce.submit("--", "printenv", "LD_LIBRARY_PATH", env=loaded)
    assert gpuce.output(job) == f"{wanted}\n"
    assert gpuce.show(job)["gpus"][0]["uuid"] in cards.uuids


def test_gpuces_own_python_is_tried_and_the_scheduler_sees_none_of_the_environment(
    gpuce, node, cluster, folder, target
):
    python, libraries = nodes.module_python(folder)
    node.remove_pythons()
    gpuce.program = [python, "-m", "gpuce"]
    packages = ":".join(filter(None, sys.path))
    gpuce.environ |= {
        "LD_LIBRARY_PATH": f"{libraries}:/it's/$(secret)",
        "PYTHONPATH": packages,
        "KEY": "secret",
    }
    job = gpuce.submit(f"--native={HOLD[target]}", "--clean-env", "--", "/usr/bin/env")
    native_id = gpuce.reach(job, "held")["native_id"]
    records = {
        "slurm": f"find ctld -path '*/job.{native_id}/*' -exec cat {{}} +",
        "gridengine": f"qstat -j {native_id}; cat spool/db/*",
        "htcondor": f"cat $(condor_config_val SPOOL)/job_queue.log; cat {gpuce.home}/submissions/*/*/g*/launch",
    }
    stored = cluster.admin("sh", "-c", f"({records[target]}) | tr -cd '[:print:]'")
    assert "shepherd.pyz" in stored and "$(secret)" not in stored and "KEY=secret" not in stored
    gpuce("release", job)
    seen = gpuce.output(job)
    assert "GPUCE_JOB_ID=" in seen and "LIBRAR" not in seen


def test_under_the_system_daemon_the_users_python_is_used_and_a_probe_works(node, cluster, folder, target):
    python, libraries = nodes.module_python(folder)
    node.remove_pythons()
    with system.running(folder, SETTINGS.format(target), prefix=node.root) as site:
        alice = alice_of(site, node)
        loaded = {"PATH": f"{python.parent}:/usr/bin:/bin", "LD_LIBRARY_PATH": str(libraries)}
        found = probe(alice, "--on", target, env=loaded)
        assert str(python) in found["python"]["detail"] and found["current folder"]["status"] == "ok"
        assert faults(probe(alice, "--on", target, status=1)) == {"python"}


def test_a_node_with_no_python_is_named_with_the_remedy(gpuce, node):
    node.remove_pythons()
    found = probe(gpuce, status=1)
    assert faults(found) == {"python"}
    assert "python3: " in found["python"]["detail"] and "`setup`" in found["python"]["detail"]


def test_a_python_that_is_too_old_is_named_and_passed_over_for_the_submitters(gpuce, node, folder):
    node.remove_pythons(nodes.old_python(folder))
    assert "python3: it is 3.6" in probe(gpuce, status=1)["python"]["detail"]
    python, libraries = nodes.module_python(folder)
    usual = gpuce.execute("printenv", "PATH").stdout.strip()
    found = probe(gpuce, env={"PATH": f"{python.parent}:{usual}", "LD_LIBRARY_PATH": str(libraries)})
    assert str(python) in found["python"]["detail"]


def test_a_read_only_state_folder_is_named_by_a_job_and_by_a_probe(gpuce, node, target):
    node.make_read_only(gpuce.home)
    shown = gpuce.finish(gpuce.submit("--", "true"))
    assert shown["reason_code"] == "not_started"
    for words in "read-only", f"state folder {gpuce.home}", "set GPUCE_HOME to a folder that nodes can write":
        assert words in shown["reason"]
    found = probe(gpuce, status=1)
    assert faults(found) == {"state folder"} and "read-only" in found["state folder"]["detail"].lower()
    if target == "slurm":
        # Its script runs even so, and the exit status has room for both faults.
        node.remove_pythons()
        assert faults(probe(gpuce, status=1)) == {"state folder", "python"}


def test_a_state_folder_that_nodes_do_not_see_is_named(gpuce, node, target):
    node.cover(gpuce.home)
    found = probe(gpuce, status=1)
    assert faults(found) == {"state folder"} and str(gpuce.home) in found["state folder"]["detail"]
    if target == "htcondor":
        assert tomllib.loads(found["settings"]["toml"]) == {"targets": {"htcondor": {"shared_folder": False}}}


@pytest.mark.parametrize(
    ("spoil", "inside", "words"),
    [
        ("make_read_only", ".", "Read-only file system"),
        ("cover", "run", "No such file"),
        ("cover", ".", "another folder"),
    ],
)
def test_a_current_folder_that_the_node_cannot_use_is_named(gpuce, node, cards, spoil, inside, words):
    work = gpuce.folder / "work"
    (work / inside).mkdir(parents=True)
    (work / inside).chmod(0o777)
    getattr(node, spoil)(work)
    said = gpuce.execute("env", "-C", work / inside, *gpuce.program, "doctor", "--probe", "--json", status=1)
    found = {one["check"]: one for one in json.loads(said.stdout)}
    assert faults(found) == {"current folder"} and words in found["current folder"]["detail"]
    assert found["python"]["status"] == "ok" and "4 x NVIDIA A100" in found["driver"]["detail"]
    assert list((work / inside).iterdir()) == []


def test_a_broken_driver_and_missing_cards_are_found(gpuce, cards):
    assert not faults(probe(gpuce))
    cards.gpus.pop()
    cards.save()
    found = probe(gpuce, status=1)
    assert "counts 4 GPUs" in found["devices"]["detail"] and "shows 3" in found["devices"]["detail"]
    cards.system["fail"] = "Init:18"
    cards.save()
    found = probe(gpuce, status=1)
    assert faults(found) == {"driver"} and found["python"]["status"] == "ok"


def test_a_setup_line_that_fails_silently_is_named(gpuce, target):
    gpuce.configure(SETTINGS.format(target) + 'setup = ["false"]')
    assert "the setting setup failed" in probe(gpuce, status=1)["probe"]["detail"]


def test_a_probe_says_why_it_waits_and_leaves_no_job_after_ctrl_c(gpuce, target):
    with gpuce.start("doctor", "--probe", f"--native={HOLD[target]}") as doctor:
        while f"held on {target}" not in (line := doctor.stderr.readline()):
            assert line
        # The command that enters the lab is its parent.
        psutil.Process(doctor.pid).children()[0].send_signal(signal.SIGINT)
        assert doctor.wait() == 128 + signal.SIGINT
    assert gpuce.json("ls", "--all") == []
    eventually(lambda: not list(gpuce.home.glob("submissions/*/*")), "the job's files to go")
    eventually(lambda: not gpuce.execute(*LISTING[target]).stdout)
    assert not list(gpuce.folder.glob(".gpuce-probe*"))
