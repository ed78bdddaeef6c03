"""Logs that are copied from a node, by daemons that may be killed."""

import contextlib
import itertools

import pytest

from gpuce.system import disk
from gpuce.targets.batch import Status, Tracked
from gpuce.targets.direct import CopiedLogs
from gpuce.targets.htcondor import transfer


class Killed(BaseException):
    pass


def die_at(monkeypatch, *fatal_moments):
    """Each moment is just before, or just after, one of the writes that say how far the copy has got."""
    write_json, moments = disk.write_json, iter(range(1000))

    def mortal_write(*arguments):
        if next(moments) in fatal_moments:
            raise Killed
        write_json(*arguments)
        if next(moments) in fatal_moments:
            raise Killed

    monkeypatch.setattr(disk, "write_json", mortal_write)


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("fatal_write", range(8))
def test_no_byte_is_lost_or_repeated_wherever_the_daemon_dies(tmp_path, monkeypatch, append, fatal_write):
    log = tmp_path / "log"
    log.write_bytes(b"earlier\n")
    order = {
        "files": str(tmp_path / "job/1"),
        "stdout": str(log),
        "stderr": str(log),
        "attempt": 2,
        "append": append,
    }
    die_at(monkeypatch, fatal_write)
    for source in b"same\n", b"same\n" * 2, b"same\n" * 3:
        with contextlib.suppress(Killed):
            logs = CopiedLogs(order)
            logs.add("stdout", source[logs.position("stdout", 0) :], len(source))
    logs.add("stderr", b"error\n", 6)
    assert log.read_bytes() == b"earlier\n" * append + b"same\n" * 3 + b"error\n"


@pytest.mark.parametrize("error", [b"err", b"out"])
def test_two_growing_streams_in_one_log_survive_two_deaths(tmp_path, monkeypatch, error):
    for moments in itertools.combinations(range(14), 2):
        folder = tmp_path / str(moments)
        folder.mkdir()
        log = folder / "log"
        order = {"files": f"{folder}/job/1", "token": "t", "append": False}
        order |= {"stdout": str(log), "stderr": str(log)}
        with monkeypatch.context() as patch:
            die_at(patch, *moments)
            for lines in range(1, 6):
                (folder / "out.1").write_bytes(b"out\n" * lines)
                (folder / "log.1").write_bytes((error + b"\n") * lines)
                with contextlib.suppress(Killed):
                    transfer.unpack(Tracked("1.0", str(folder), 1, order, Status("running")))
        assert sorted(log.read_bytes().split()) == [error] * 5 + [b"out"] * 5, moments
