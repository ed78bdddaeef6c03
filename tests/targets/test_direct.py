"""Logs that are copied from a node, by daemons that may be killed."""

import contextlib

import pytest

from gpuce.system import disk
from gpuce.targets.direct import CopiedLogs


class Killed(BaseException):
    pass


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("fatal_write", range(8))
def test_no_byte_is_lost_or_repeated_wherever_the_daemon_dies(tmp_path, monkeypatch, append, fatal_write):
    log = tmp_path / "log"
    log.write_bytes(b"earlier\n")
    order = {"files": str(tmp_path / "job/1"), "stdout": str(log), "stderr": str(log), "append": append}
    write_json, moments = disk.write_json, iter(range(1000))

    def mortal_write(*arguments):
        """Dies just before, or just after, one of the writes."""
        if next(moments) == fatal_write:
            raise Killed
        write_json(*arguments)
        if next(moments) == fatal_write:
            raise Killed

    monkeypatch.setattr(disk, "write_json", mortal_write)
    for source in b"same\n", b"same\n" * 2, b"same\n" * 3:
        with contextlib.suppress(Killed):
            logs = CopiedLogs(order)
            logs.add("stdout", source[logs.position("stdout", 0) :], len(source))
    logs.add("stderr", b"error\n", 6)
    assert log.read_bytes() == b"earlier\n" * append + b"same\n" * 3 + b"error\n"
