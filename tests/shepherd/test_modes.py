import fcntl
import json
import os
import re
import sys

import pytest

from gpuce.shepherd import undo
from gpuce.system import tree
from gpuce.testing.driver import eventually
from tests.support.crashes import keepers, kill_together
from tests.support.jobs import alive

DEFAULT, PROHIBITED, EXCLUSIVE = 0, 2, 3
PRINT_MODES = """
import os, pynvml as n
n.nvmlInit()
uuids = os.environ["GPUCE_GPU_UUIDS"].split(",")
print(*(n.nvmlDeviceGetComputeMode(n.nvmlDeviceGetHandleByUUID(uuid)) for uuid in uuids))
"""
SHOW = "--", sys.executable, "-c", PRINT_MODES


@pytest.fixture(autouse=True)
def two_cards_that_anyone_may_set(standin):
    standin.system["setters"] = "anyone"
    standin.resize(2)


def history(standin, index):
    """The modes that a card was set to."""
    found = re.findall(rf"set uuid={standin.uuids[index]} mode=(\d)", standin.table.read_text())
    return [int(mode) for mode in found]


def start_sleeper(gpuce, mode):
    job = gpuce.submit("--gpu-mode", mode, "--grace", "1s", "--", "sh", "-c", "touch up; exec sleep 600")
    eventually((gpuce.folder / "up").exists)
    return job


def test_the_mode_holds_during_the_job_and_each_card_gets_its_own_back(gpuce, standin):
    standin.set(1, mode=EXCLUSIVE)
    job = gpuce.submit("--gpus", 2, "--gpu-mode", "exclusive_thread", *SHOW)
    assert gpuce.output(job) == "3 3\n"
    (warning,) = gpuce.show(job)["warnings"]
    assert "exclusive_thread" in warning and "exclusive_process" in warning
    assert (history(standin, 0), history(standin, 1)) == ([EXCLUSIVE, DEFAULT], [])

    standin.save()
    assert gpuce("run", "--gpus", 2, "--gpu-mode", "prohibited", *SHOW).stdout == "2 2\n"
    assert (history(standin, 0), history(standin, 1)) == ([PROHIBITED, DEFAULT], [PROHIBITED, EXCLUSIVE])


def test_it_is_put_back_after_every_ending(gpuce, standin):
    standin.resize(1)
    exclusive = "--gpu-mode", "exclusive_process"
    gpuce("run", *exclusive, "--", "false", status=1)
    gpuce("run", *exclusive, "--after-any", 1, "--", "no-such-program", status=127)
    job = start_sleeper(gpuce, "exclusive_process")
    gpuce("cancel", job)
    gpuce.reach(job, "cancelled")
    assert history(standin, 0) == [EXCLUSIVE, DEFAULT] * 3


@pytest.mark.slow
def test_a_guardian_puts_it_back_with_no_daemon(gpuce, standin):
    standin.resize(1)
    job = start_sleeper(gpuce, "prohibited")
    shepherd, _ = keepers(gpuce)
    (program,) = [child for child in shepherd.children() if child.name() in ("sh", "sleep")]
    gpuce("daemon", "stop")
    shepherd.kill()
    eventually(lambda: history(standin, 0) == [PROHIBITED, DEFAULT])
    eventually(lambda: not alive(program))
    assert gpuce.finish(job)["state"] == "lost"


@pytest.mark.slow
def test_the_daemon_puts_it_back_if_the_guardian_is_killed_too(gpuce, standin):
    standin.resize(1)
    job = start_sleeper(gpuce, "prohibited")
    shepherd, guardians = keepers(gpuce)
    kill_together(*guardians, shepherd)
    assert gpuce.finish(job)["state"] == "lost"
    assert history(standin, 0) == [PROHIBITED, DEFAULT]


@pytest.mark.slow
def test_the_cards_next_job_puts_it_back_if_everything_was_killed(gpuce, make_driver, standin):
    standin.resize(1)
    start_sleeper(gpuce, "exclusive_process")
    shepherd, _ = keepers(gpuce)
    gpuce("daemon", "stop")
    kill_together(*shepherd.children(recursive=True), shepherd)
    assert history(standin, 0) == [EXCLUSIVE]
    assert make_driver(standin.environ)("run", *SHOW).stdout == "0\n"


@pytest.mark.slow
def test_without_the_privilege_it_is_the_helpers_task_or_a_warning(gpuce, standin):
    standin.system["setters"] = "nobody"
    standin.resize(1)

    def outcome(helper):
        gpuce.configure(f"[devices]\nmode_helper = {helper!r}")
        job = gpuce.submit("--gpu-mode", "exclusive_process", *SHOW)
        return gpuce.output(job), " ".join(gpuce.show(job)["warnings"])

    for helper, words in [
        ([], "only root may set it; the site can name a command"),
        (["/no/such/helper"], "cannot run the mode_helper /no/such/helper"),
        (["sh", "-c", "echo not today >&2; exit 1"], "failed: not today"),
        (["true"], "left it as it was"),
    ]:
        seen, warnings = outcome(helper)
        assert seen == "0\n" and words in warnings and "put back" not in warnings
    script = f'[ "$1" = default ] && n=0 || n=3; echo "set uuid=$0 mode=$n" >> {standin.table}'
    assert outcome(["sh", "-c", script]) == ("3\n", "")
    assert history(standin, 0) == [EXCLUSIVE, DEFAULT]


@pytest.mark.slow
def test_a_device_without_modes_gets_a_warning(make_driver):
    gpuce = make_driver({"GPUCE_PRETEND": "1"})
    shown = gpuce.finish(gpuce.submit("--gpu-mode", "exclusive_process", "--", "true"))
    assert shown["state"] == "succeeded" and "has no compute modes" in shown["warnings"][0]


def test_a_note_is_obeyed_once_and_only_if_nobody_else_could_have_written_it(tmp_path, monkeypatch):
    monkeypatch.setattr(undo, "_folder", lambda: str(tmp_path))
    note = {"action": ["shlex", "split"], "facts": "obeyed", "devices": ["GPU-a"], "boot": tree.boot_id()}
    (tmp_path / "note").write_text(json.dumps({**note, "namespace": os.readlink("/proc/self/ns/pid")}))
    (tmp_path / "before-a-reboot").write_text(json.dumps({**note, "boot": "another"}))
    (tmp_path / "cut-short").write_text("{")
    tmp_path.chmod(0o777)
    assert undo.recover(["GPU-a"]) == []
    tmp_path.chmod(0o700)
    assert undo.recover(["GPU-b"]) == []
    assert undo.recover(["GPU-a"]) == ["obeyed"]
    assert os.listdir(tmp_path) == []


def test_a_job_that_starts_on_another_card_does_not_keep_a_note_from_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(undo, "_folder", lambda: str(tmp_path))
    note = {"action": ["shlex", "split"], "facts": "obeyed", "devices": ["GPU-a"], "boot": tree.boot_id()}
    (tmp_path / "note").write_text(json.dumps({**note, "namespace": os.readlink("/proc/self/ns/pid")}))
    locked = []
    monkeypatch.setattr(fcntl, "flock", lambda file, how: locked.append(file.name))
    assert (undo.recover(["GPU-b"]), locked) == ([], [])
    assert (undo.recover(["GPU-a"]), locked) == (["obeyed"], [str(tmp_path / "note")])
