"""mypy finds a misspelling on either side of the socket."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# A line that ends in `# wrong` must be reported, and no other.
PROGRAM = """\
from gpuce import Client
from gpuce.api import calls
from gpuce.api.requests import JobRequest
from gpuce.api.types import JobHistory
from gpuce.connections.base import Connection
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import bind
from gpuce.submitting import submission


def client(connection: Connection) -> None:
    job = connection.call(calls.SHOW, {"job": "1"})
    print(job["usage"]["gpu_seconds"], job["state"] == "running")
    connection.call(calls.WYH, {"job": "1"})  # wrong
    connection.call(calls.SHOW, {"jbo": "1"})  # wrong
    connection.call(calls.SHOW, {"job": 1})  # wrong
    connection.call(calls.SHOW, {"job": "1", "more": 2})  # wrong
    connection.call(calls.WAIT, {"ids": ["1"]})  # wrong
    connection.control("cancle", calls.job_filter())  # wrong
    print(job["usage"]["gpu_secs"])  # wrong
    print(job["state"] == "runing")  # wrong
    submission({}, command=["true"], options={"time": "1h"})
    submission({}, command=["true"], options={"tiem": "1h"})  # wrong
    Client().submit(["true"], time="1h")
    Client().submit(["true"], tiem="1h")  # wrong


async def show(caller: Caller, params: calls.OneJob) -> JobHistory:
    print(params["jbo"])  # wrong
    return {"id": 1}  # wrong


def daemon(request: JobRequest) -> None:
    print(request["options"].get("time"))
    print(request["options"].get("tiem"))  # wrong
    print(request["options"]["tiem"])  # wrong
    print("tiem" in request["options"])  # wrong
    bind(calls.SHOW, show)
    bind(calls.WHY, show)  # wrong
    bind(calls.WAIT, show)  # wrong
"""


def test_misspelt_calls_arguments_options_and_fields_fail_mypy(tmp_path):
    pytest.importorskip("mypy")
    (path := tmp_path / "planted.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", f"--cache-dir={tmp_path}/cache", path]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    reported = {int(number) for number in re.findall(r"planted\.py:(\d+): error", report)}
    planted = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert reported == planted, report
