"""`gpuce --server ssh://`, from a laptop that has nothing of what only Linux has."""

import json
import re
import sys
from pathlib import Path

import pytest

from gpuce.testing.driver import eventually
from tests.support import notlinux
from tests.support.jobs import gated, services
from tests.support.keyboard import at_keyboard
from tests.support.service import serving
from tests.support.travel import write

NOT_LINUX = [sys.executable, notlinux.__file__]


@pytest.fixture
def mac(laptop):
    laptop.program = NOT_LINUX
    laptop.environ["GPUCE_SERVER"] = "ssh://box"
    return laptop


def test_a_project_runs_there_and_its_results_come_back_with_no_daemon_here(hosts, mac):
    box = hosts.installed("box")
    mac.write("train.sh", 'echo "$1 $NAMED $UNNAMED"; echo $1 > model.$1')
    words = "--env", "NAMED", "--param", "lr=1,2", "--", "sh", "train.sh", "{lr}"
    variables = {"NAMED": "sent", "UNNAMED": "kept at home"}
    assert [job["params"] for job in mac.json("submit", "--dry-run", *words, env=variables)] == [
        {"lr": "1"},
        {"lr": "2"},
    ]
    assert mac.sweep("--wait", *words, env=variables) == [1, 2]
    assert mac("logs", "-f", 2).stdout == "2 sent \n"
    assert b"kept at home" not in box.received and not (mac.folder / "model.1").exists()

    # The project is the one that the job came from, wherever the command is typed.
    mac.execute("env", "-C", "/", *mac.program, "output", 1)
    assert [(mac.folder / f"model.{lr}").read_text() for lr in (1, 2)] == ["1\n", "2\n"]
    assert len(mac.json("gpus")) == 4 and mac.json("usage")["total"]["jobs"] == 2
    assert not services(mac, "daemon") and not (mac.home / "hosts").exists()


@pytest.mark.slow
def test_jobs_there_are_watched_and_controlled(hosts, mac):
    box = hosts.installed("box")
    box.there("drain", "local", "--reason", "repairs")
    job = mac.submit("--name", "far", *gated())
    assert "repairs" in mac("why", job).stdout
    mac("update", job, "--time", "2h")
    assert box.there.show(job)["request"]["time"] == 7200
    with at_keyboard(mac, *mac.program, "top") as top:
        top.expect("far")
        top.type("q")
        assert top.status() == 0
    assert "it has not ended" in mac("purge", job, status=2).stderr
    mac("cancel", job)
    assert [one["state"] for one in mac.json("ls")] == ["cancelled"]


def test_a_host_in_the_settings_is_found_by_its_name_and_by_its_server(hosts, mac):
    box = hosts.add("big", "box", setup=["export READY=yes"], folders={"data": "~/sets"})
    (box.home / "sets").mkdir()
    (box.home / "sets/one").write_text("there\n")
    for server in "ssh://big", "ssh://box":
        printed = mac("--server", server, "run", "--", "sh", "-c", "echo $READY; cat data/one").stdout
        assert printed == "yes\nthere\n"
    assert mac("completion", "--", "--server", "ssh://").stdout.split()[1] == "ssh://big"


def test_purge_brings_results_back_first_and_keeps_a_job_whose_results_cannot_come(hosts, mac):
    box = hosts.installed("box")
    (project := mac.user_home / "experiment").mkdir()
    job = mac.submit("--wait", "--cwd", project, "--", "sh", "-c", "echo weights > model")
    copy = Path(box.there.show(job)["cwd"])

    project.rmdir()
    project.write_text("in the way")
    assert f"cannot purge job {job}" in mac("purge", "--all", status=2).stderr
    assert (copy / "model").exists()

    project.unlink()
    project.mkdir()
    assert "model" in mac("purge", job).stderr
    assert (project / "model").read_text() == "weights\n"
    assert not copy.exists() and box.there.json("ls", "--all") == []


def cut_as_the_job_is_queued(hosts, mac, timeout):
    """The host's set-up runs within the call that submits, so the link is cut before the reply."""
    box = hosts.installed("box")
    hosts.add("box", timeout=timeout, setup=["touch ~/asked; until [ -e ~/cut ]; do sleep 0.05; done"])
    # The job must be stored before the laptop takes the silence for a break, so its daemon is there already.
    box.there("ls")
    submit = mac.start("submit", "--", "true")
    eventually((box.home / "asked").exists, "the submission")
    box.cut()
    (box.home / "cut").touch()
    eventually(lambda: box.there.json("ls"), "the job to be stored")
    box.cut(closing=True)
    return box, submit


def test_a_submission_whose_reply_is_lost_is_sent_again_and_queued_once(hosts, mac):
    box, submit = cut_as_the_job_is_queued(hosts, mac, "60s")
    with submit:
        assert "trying again" in next(line for line in submit.stderr if "waiting" not in line)
        box.mend()
        assert submit.communicate()[0] == "1\n"
    assert len(box.there.json("ls")) == 1


@pytest.mark.slow
def test_a_submission_in_doubt_gives_the_key_with_which_it_is_safe_to_repeat(hosts, mac):
    box, submit = cut_as_the_job_is_queued(hosts, mac, "10s")
    with submit:
        key = re.search(r"may or may not be queued on box.* --key (\w+)", submit.communicate()[1])[1]
    box.mend()
    hosts.laptop.configure("")
    assert mac.submit("--key", key, "--", "true") == 1 and len(box.there.json("ls")) == 1


def test_the_python_client_works_over_ssh(hosts, mac):
    hosts.installed("box")
    program = f"""
import runpy; runpy.run_path({notlinux.__file__!r})["pretend"]()
import gpuce, json
client = gpuce.Client(server="ssh://box")
job = client.submit(["sh", "-c", "echo said; echo made > out"], gpus=2)
print(json.dumps([client.wait(job)[0].state, client.logs(job).stdout, client.results(job, "got")]))
"""
    state, said, paths = json.loads(mac.execute(sys.executable, "-c", program).stdout)
    assert (state, said, [Path(mac.folder, path).read_text() for path in paths]) == (
        "succeeded",
        "said\n",
        ["made\n"],
    )


def test_a_probe_checks_the_host_and_leaves_nothing(hosts, mac):
    box = hosts.installed("box")
    mac.write("notes", "not for a probe")
    findings = {one["check"]: one for one in mac.json("doctor", "--probe")}
    assert (findings["probe"]["status"], findings["devices"]["status"]) == ("ok", "ok")
    assert box.there.json("ls", "--all") == [] and not list(box.home.rglob("notes"))


def test_a_sites_service_needs_no_linux_either(gpuce, mac):
    token = gpuce("token", "create").stdout.strip()
    mac.write("in", "data\n")
    with serving(gpuce) as url:
        words = "--server", url, "run", "--input", "in", "--", "sh", "-c", "cat in; exit 3"
        assert mac(*words, env={"BEARER_TOKEN": token}, status=3).stdout == "data\n"


@pytest.mark.parametrize("words", [["ls"], ["submit", "true"], ["daemon", "status"]])
def test_without_linux_a_local_queue_is_refused_with_the_remedy(mac, words):
    assert re.search("needs Linux.*--server ssh://", mac.refusal(*words, env={"GPUCE_SERVER": ""}))


def test_a_server_without_its_scheme_is_told_how_to_mean_ssh(laptop):
    laptop.environ["BEARER_TOKEN"] = "two words"
    assert "write ssh://localhost" in laptop("--server", "localhost", "ls", status=2).stderr


def test_a_dependant_is_told_that_it_will_not_see_its_parents_files(hosts, mac):
    hosts.installed("box")
    assert "will not see" not in (first := mac("submit", "--", "true")).stderr
    assert "will not see" in mac("submit", "--after", first.stdout.strip(), "--", "true").stderr


def test_purge_leaves_a_copy_that_another_machine_has_sent(hosts, mac):
    box = hosts.installed("box")
    job = mac.submit("--wait", "--", "sh", "-c", "echo weights > model")
    copy = Path(box.there.show(job)["cwd"])
    assert "stays on the host" in mac("purge", job, env={"GPUCE_HOME": str(mac.user_home / "other")}).stderr
    assert (copy / "model").exists() and (mac.folder / f"job-{job}/model").exists()


def test_names_keep_their_bytes_where_the_locale_is_not_utf8(hosts, mac):
    hosts.installed("box")
    mac.write("größe", "data")
    in_ascii = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    job = mac.submit("--wait", "--", "cp", "größe", "模型", env=in_ascii)
    mac("output", job, "--dir", "är", env=in_ascii)
    mac("purge", job, env=in_ascii)
    assert [(mac.folder / name).read_text() for name in ("模型", "är/模型")] == ["data"] * 2


def test_a_program_in_an_environment_is_refused_with_the_remedy(hosts, mac):
    hosts.installed("box")
    write(mac.folder, {".venv/pyvenv.cfg": "", ".venv/bin/python": ""})
    assert "`setup` can activate" in mac.refusal("submit", "--", ".venv/bin/python", "-V")
