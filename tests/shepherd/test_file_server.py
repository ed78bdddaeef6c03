"""An attempt on a file server that stalls or is full. A named pipe that nobody reads stands in for a stall."""

import json
import os
import signal
import subprocess
import sys

import pytest

from gpuce.shepherd import files
from gpuce.system import context
from gpuce.testing.driver import eventually

SHEPHERD = """
import errno, json, os, sys
from gpuce.shepherd.attempt import Attempt, Shepherd
from gpuce.shepherd.events import Events
{fault}
order, shepherd = json.loads(sys.argv[1]), Shepherd(Events())
shepherd.take(order)
attempt = Attempt(shepherd, order, [])
attempt.run()
attempt.write_receipt(durable=False)
"""
# It goes on until a progress is being written, which takes a second thread in its shepherd.
PROGRAM = """
trap 'echo >stopped; exit 3' TERM
while sleep 0.1; do [ "$(ls /proc/$PPID/task | wc -l)" -gt 1 ] && echo >stalled; done
"""
OVER_QUOTA = """
def close(descriptor, really=os.close):
    name = os.readlink(f"/proc/self/fd/{descriptor}")
    really(descriptor)
    if name.endswith("/out"):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
os.close = close
"""
ONE_BLOCK = """
def write(descriptor, data, really=os.write):
    if len(data) > 4096:
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
    return really(descriptor, data)
os.write = write
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(script, fault="", **spec):
        (tmp_path / "context").write_text(json.dumps({**context.capture(), "environ": {"PATH": os.defpath}}))
        order = {
            "job": 1,
            "attempt": 1,
            "token": f"t{os.getpid()}",
            "files": f"{tmp_path}/1",
            "context": f"{tmp_path}/context",
            "spec": spec,
            "params": {},
            "grace": 60,
            "settings": {},
            "command": ["sh", "-c", script],
            "cwd": str(tmp_path),
            "devices": [],
            "append": False,
            "stdout": f"{tmp_path}/out",
            "stderr": None,
            "grant": {"variables": {}},
        }
        command = [sys.executable, "-c", SHEPHERD.format(fault=fault), json.dumps(order)]
        started.append(subprocess.Popen(command, start_new_session=True))
        return started[0], lambda: files.read_receipt(order["files"], order["token"])

    yield start
    if started[0].poll() is None:
        os.killpg(started[0].pid, signal.SIGKILL)
        started[0].wait()


@pytest.mark.parametrize(("spec", "cause"), [({"time": 4}, "timeout"), ({}, "terminated")])
def test_a_job_is_stopped_while_its_progress_cannot_be_written(start, tmp_path, spec, cause):
    os.mkfifo(tmp_path / "1.progress.new")
    shepherd, receipt = start(PROGRAM, **spec)
    if not spec:
        eventually((tmp_path / "stalled").exists)
        shepherd.terminate()
    eventually((tmp_path / "stopped").exists)
    with open(os.open(tmp_path / "1.progress.new", os.O_RDONLY | os.O_NONBLOCK)):
        assert shepherd.wait() == 0
    assert (receipt()["cause"], receipt()["exit_code"]) == (cause, 3)
    assert [path.name for path in tmp_path.glob("1.*")] == ["1.taken"]


def test_output_that_is_refused_on_closing_leaves_the_true_status_and_a_warning(start):
    shepherd, receipt = start("echo results", OVER_QUOTA)
    assert shepherd.wait() == 0
    assert (receipt()["exit_code"], receipt().get("cause")) == (0, None)
    assert receipt()["warnings"] == ["some of its output was lost: Disk quota exceeded"]


def test_a_result_for_which_the_receipt_has_no_room_stays_in_its_file(start, tmp_path):
    shepherd, receipt = start("""printf '{"a": "%05000d"}' 0 >"$GPUCE_RESULT"; exit 3""", ONE_BLOCK)
    assert shepherd.wait() == 0
    assert receipt()["exit_code"] == 3 and "quota was full" in receipt()["warnings"][0]
    assert json.loads((tmp_path / "1.result.json").read_text()) == {"a": "0" * 5000}
