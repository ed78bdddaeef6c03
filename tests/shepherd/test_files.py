"""An attempt's files: who takes it, whose receipt counts, and what is left."""

import errno
import json
import os
import shutil

import pytest

from gpuce.shepherd import files
from gpuce.shepherd.files import VOID, Taker
from gpuce.system import disk

SHEPHERD = Taker("node1", 42, "old")
ENDED = {"ended_at": 5, "exit_code": 0}


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "state" / "7.1")


def left(path):
    return sorted(os.listdir(os.path.dirname(path)))


def test_only_one_takes_an_attempt_and_it_is_known_to_the_end(path):
    assert files.taker(path) is None
    assert files.take(path, SHEPHERD)
    assert not files.take(path, SHEPHERD) and not files.void(path)
    files.write_progress(path, "old", {"seconds": 1})
    assert files.read_progress(path, "old") == {"seconds": 1} and files.read_receipt(path, "old") is None
    assert files.add_receipt(path, "old", ENDED)
    files.tidy(path)
    assert (files.taker(path), files.read_receipt(path, "old"), left(path)) == (
        SHEPHERD,
        ENDED,
        ["7.1.taken"],
    )


def test_a_void_attempt_is_never_taken(path):
    assert files.void(path) and files.void(path)
    assert not files.take(path, SHEPHERD) and files.taker(path) == VOID
    # A shepherd of 0.1.1 reads the link.
    assert os.readlink(path + ".taken") == "void"


def test_a_receipt_and_progress_count_only_for_their_own_attempt(path):
    files.take(path, SHEPHERD)
    files.write_progress(path, "old", {"seconds": 1})
    files.add_receipt(path, "old", ENDED)
    assert (files.read_receipt(path, "new"), files.read_progress(path, "new")) == (None, {})


@pytest.mark.parametrize("successor", [None, VOID, Taker("node1", 42, "new")])
def test_a_shepherd_whose_mark_has_gone_writes_nothing(path, successor):
    files.take(path, SHEPHERD)
    shutil.rmtree(os.path.dirname(path))
    os.mkdir(os.path.dirname(path))
    if successor:
        assert files.void(path) if successor.void else files.take(path, successor)
    before = left(path)
    files.write_progress(path, "old", {"seconds": 1})
    assert not files.add_receipt(path, "old", ENDED)
    assert (left(path), files.taker(path), files.has_damaged_receipt(path)) == (before, successor, False)


def test_the_files_of_a_shepherd_of_the_first_release_are_read(path):
    os.mkdir(os.path.dirname(path))
    os.symlink("node1 42", path + ".taken")
    disk.write_json(path + ".progress", {"seconds": 1})
    assert (files.taker(path), files.read_progress(path, "any")) == (Taker("node1", 42), {"seconds": 1})
    assert not files.take(path, SHEPHERD) and files.read_receipt(path, "any") is None
    disk.write_json(path + ".receipt", ENDED)
    assert files.read_receipt(path, "any") == ENDED


def test_a_mark_that_was_made_on_a_full_disk_still_takes_the_receipt(path, monkeypatch):
    def full(descriptor, data):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    with monkeypatch.context() as patched:
        patched.setattr(os, "write", full)
        assert files.take(path, SHEPHERD)
    assert files.taker(path) == Taker() and not files.void(path)
    assert files.add_receipt(path, "old", ENDED) and files.read_receipt(path, "old") == ENDED


@pytest.mark.parametrize(
    "ending",
    [
        {"exit_code": 0, "signal": None, "cause": None},
        {"exit_code": None, "signal": 15, "cause": "shepherd_failure", "warned": True, "done": True},
    ],
)
def test_a_status_fits_in_an_inode_where_there_is_no_room_for_a_receipt(path, ending):
    files.take(path, SHEPHERD)
    receipt = {**ending, "ended_at": 1_800_000_000, "seconds": 9_000_000}
    files.write_status(path, "old", receipt)
    found = files.read_receipt(path, "old")
    assert found.items() >= receipt.items() and "output may have been lost" in found["warnings"][0]
    assert os.lstat(path + ".status").st_size < 60 and files.read_receipt(path, "new") is None


def test_a_receipt_that_was_cut_short_is_damaged_until_it_is_written_again(path):
    files.take(path, SHEPHERD)
    with open(path + ".taken", "a") as mark:
        mark.write(json.dumps({**ENDED, "message": "x" * 9000})[:-5])
    assert files.read_receipt(path, "old") is None and files.has_damaged_receipt(path)
    files.add_receipt(path, "old", ENDED)
    assert files.read_receipt(path, "old") == ENDED


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda name: os.symlink("/dev/zero", name)])
def test_a_mark_that_its_owner_has_replaced_says_only_that_it_was_taken(path, make):
    os.mkdir(os.path.dirname(path))
    make(path + ".taken")
    assert (files.taker(path), files.read_receipt(path, "old")) == (Taker(), None)


def test_a_daemon_records_an_end_that_no_shepherd_wrote_here(path):
    files.ask_to_cancel(path)
    assert files.is_asked_to_cancel(path)
    files.write_receipt(path, "new", ENDED)
    assert (files.read_receipt(path, "new"), left(path)) == (ENDED, ["7.1.taken"])
