"""`gpuce logs`: its last lines, several jobs at once, and attempts on a terminal."""

import contextlib
import io
import os
import pty

import pytest

from gpuce.connections.opening import open_connection
from gpuce.testing.driver import eventually
from tests.support.jobs import open_gate
from tests.support.service import serving

FAILS_ONCE = 'echo out $GPUCE_ATTEMPT; [ $GPUCE_ATTEMPT = 2 ] || { printf "first trouble" >&2; exit 1; }'


def on_terminal(driver, *words):
    """Both of its streams."""
    ours, theirs = pty.openpty()
    shown = b""
    with driver.start(*words, stdout=theirs, stderr=theirs):
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while piece := terminal.read(4096):
                shown += piece
    return shown.decode().splitlines()


@pytest.fixture(params=["socket", "rest"])
def reader(request, gpuce):
    """The variables with which a command reaches the queue."""
    if request.param == "socket":
        yield {}
        return
    with serving(gpuce) as url:
        yield {"GPUCE_SERVER": url, "BEARER_TOKEN": gpuce("token", "create").stdout.strip()}


def test_the_last_lines_are_those_that_tail_gives(gpuce, reader):
    job = gpuce.finish(gpuce.submit("--stdout", "log", "--", "true"))
    many = b"".join(b"%d\n" % number for number in range(100_000))
    with open_connection({**gpuce.environ, **reader}) as connection:
        for log in b"", b"\n", b"a\n\nb", b"a\n" + b"x" * (64 << 10), b"a\n" + b"x" * 65535 + b"\n", many:
            gpuce.write("log", log)
            for count in 0, 1, 2, 70_000:
                connection.copy_log(
                    job, "stdout", connection.last_lines(job, "stdout", count), got := io.BytesIO()
                )
                assert got.getvalue() == b"".join(log.splitlines(keepends=True)[::-1][:count][::-1])


def test_only_the_end_of_a_huge_log_is_read(gpuce, reader):
    script = r'truncate -s 1T log; printf "\na\nb\nc\n"; echo e >&2'
    gpuce.finish(gpuce.submit("--stdout", "log", "--", "sh", "-c", script))
    shown = gpuce("logs", "-n", 2, env=reader)
    assert (shown.stdout, shown.stderr) == ("b\nc\n", "e\n")
    assert "negative" in gpuce.refusal("logs", "-n", -1)


def test_a_terminal_gets_attempt_after_attempt_and_a_pipe_the_bare_logs(gpuce, reader):
    job = gpuce.submit("--retries", 1, "--", "sh", "-c", FAILS_ONCE)
    assert gpuce.output(job) == "out 1\nout 2\n"
    rows = gpuce("show", job).stdout
    assert "attempt 1  failed: exited with status 1; started" in rows and "attempt 2  succeeded" in rows
    assert f"on {os.uname().nodename} GPU " in rows
    gpuce.environ |= reader
    try:
        assert on_terminal(gpuce, "logs", job) == [
            "--- attempt 1: exited with status 1 ---",
            "out 1",
            "first trouble",
            "--- attempt 2: succeeded ---",
            "out 2",
        ]
    finally:
        for name in reader:
            del gpuce.environ[name]


def test_a_follower_marks_an_attempt_that_starts_meanwhile(gpuce):
    gpuce("drain", "local")
    # Each attempt writes to one stream, since a follower cannot tell which of two was written first.
    script = '[ $GPUCE_ATTEMPT = 2 ] && echo out 2 || { printf "first trouble" >&2; exit 1; }'
    job = gpuce.submit("--retries", 1, "--", "sh", "-c", script)
    with gpuce.start("undrain", "local"):
        shown = on_terminal(gpuce, "logs", "-f", job)
    assert shown[-3] == "first trouble" and shown[-2].startswith("--- attempt 2") and shown[-1] == "out 2"


def test_each_line_of_several_jobs_has_its_jobs_id(gpuce):
    script = "echo one; printf 'two {n}'; until [ -e gate ]; do sleep 0.1; done; echo ' end'; printf e{n} >&2"
    gpuce.sweep("--max-running", 1, "--param", "n=a,b", "--", "sh", "-c", script)
    eventually(lambda: "two" in gpuce("logs", 1).stdout)
    assert gpuce("logs", "sweep:1").stdout == "[1] one\n[1] two a\n"
    with gpuce.start("logs", "-f", "sweep:1") as follower:
        assert follower.stdout.readline() == "[1] one\n"
        open_gate(gpuce)
        assert sorted(follower.stdout) == ["[1] two a end\n", "[2] one\n", "[2] two b end\n"]
        assert sorted(follower.stderr) == ["[1] ea\n", "[2] eb\n"]
    assert gpuce("logs", "-n", 1, 2, 1).stdout == "[1] two a end\n[2] two b end\n"
    assert on_terminal(gpuce, "logs", "-n", 1, "2-2") == ["[2] --- sh n=b ---", "[2] two b end", "[2] eb"]
    assert "no job 9" in gpuce.refusal("logs", 1, 9)
