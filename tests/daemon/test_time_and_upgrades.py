import glob
import re
import shutil
from pathlib import Path

import pytest

import gpuce as package
from tests.support.jobs import gated, open_gate, started, starts


@pytest.mark.slow
@pytest.mark.parametrize("jump", ["+3d", "-3d"])
def test_a_clock_that_jumps_changes_no_limit_and_no_account(gpuce, standin, jump):
    libraries = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
    if not libraries:
        pytest.skip("needs libfaketime")
    clock = gpuce.write("clock", "+0")
    gpuce.environ |= {
        "LD_PRELOAD": libraries[0],
        "FAKETIME_TIMESTAMP_FILE": str(clock),
        "FAKETIME_NO_CACHE": "1",
    }
    gpuce.environ |= {
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        "NO_FAKE_STAT": "1",
    }
    standin.resize(1)
    first = gpuce.submit("--time", "1h", *gated())
    second = gpuce.submit("--time", "2s", "--", "sleep", 900)
    started(gpuce, first)
    gpuce.write("clock.new", jump).replace(clock)
    assert gpuce.json("why", second)["state"] == "waiting"
    open_gate(gpuce)
    ended = gpuce.finish(first)
    assert ended["state"] == "succeeded" and ended["started_at"][:10] != ended["ended_at"][:10]
    assert 0 < ended["usage"]["gpu_seconds"] < 3600
    assert gpuce.finish(second)["reason_code"] == "timeout"


def test_an_upgrade_replaces_the_daemon_under_running_jobs(gpuce, standin):
    standin.resize(1)
    installed = gpuce.folder / "installed/gpuce"
    shutil.copytree(Path(package.__file__).parent, installed)
    gpuce.environ["PYTHONPATH"] = str(installed.parent)
    running, waiting = gpuce.submit(*gated(3)), gpuce.submit(*gated())
    started(gpuce, running)
    old = gpuce.daemon_pid()

    source = installed / "__init__.py"
    source.write_text(re.sub('__version__ = ".*"', '__version__ = "1000.0.0"', source.read_text()))
    assert gpuce.show(running)["state"] == "running"
    status = gpuce.json("daemon", "status")
    assert status["version"] == "1000.0.0" and status["pid"] != old
    open_gate(gpuce)
    assert [gpuce.finish(job)["exit_code"] for job in (running, waiting)] == [3, 0]
    assert starts(gpuce, running) == starts(gpuce, waiting) == 1
