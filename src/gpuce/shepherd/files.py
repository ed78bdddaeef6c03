"""An attempt's files. Each is the attempt's path with a suffix, and an attempt that has ended leaves only the first.

.taken      The mark, which is created exclusively. Its first line names the shepherd, and its second is the receipt.
            The receipt so needs no new file, and seldom a new block, which matters to a user who is over quota.
            The mark of an attempt that must never start is a symbolic link to `void`.
.progress   The receipt so far, replaced as the attempt goes on.
.status     A symbolic link whose text is the exit status, if there was no room for a receipt. It needs no block.
.cancel     Asks a shepherd that has no connection to its daemon to stop the job.
.limit      A symbolic link whose text is the time limit that the job's scheduler now lists, in seconds.
.from       A symbolic link whose text says where in the logs its output begins, if it adds to them. This one stays.
.result.json, .done   The program may make these; see `answers`. A result that cannot be used is left for its owner.
.gpuce-reply   What a program with a payload has replied; see `payload`. This one stays.

A shepherd of 0.1.1 makes its mark as a symbolic link, writes a `.receipt`, and puts no token in anything.
What is read here was written by the job's owner, so its shape is still to be checked.
"""

from __future__ import annotations

import errno
import json
import os
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, cast

from gpuce.model.attempt import Receipt
from gpuce.model.payloads import REPLY
from gpuce.system import disk

MARK, PROGRESS, CANCEL, _STATUS, _OLD_RECEIPT = ".taken", ".progress", ".cancel", ".status", ".receipt"
_LIMIT = ".limit"
# Targets that copy logs from a node note how far they are, when copying first failed, and the latest piece.
COPIED, UNCOPIED, FETCHED = ".copied", ".uncopied", ".fetched"
_FROM = ".from"
# A batch script, while it runs.
SCRIPT = ".script"
RESULT, DONE = ".result.json", ".done"
# Every file that an attempt may leave, with those that a write by rename leaves if it is cut short.
SUFFIXES = (
    *(MARK, PROGRESS, CANCEL, _LIMIT, _STATUS, _OLD_RECEIPT, COPIED, UNCOPIED, FETCHED),
    *(_FROM, SCRIPT, RESULT, DONE, REPLY),
    *(suffix + ".new" for suffix in (PROGRESS, _OLD_RECEIPT, COPIED)),
)

_MAX_BYTES = 1 << 20
# The owner may have put a link or a named pipe in the mark's place.
_CAREFULLY = os.O_NOFOLLOW | os.O_NONBLOCK


class Taker(NamedTuple):
    """The shepherd that took an attempt. A field is None if its mark does not say, as on a disk that was full."""

    node: str | None = None
    pid: int | None = None
    token: str | None = None
    # No shepherd did, and none ever will.
    void: bool = False
    # For a packed job, the serial of the allocation that the shepherd runs in.
    allocation: int | None = None


VOID = Taker(void=True)


class LogStart(NamedTuple):
    """The size of each log when an attempt began to add to it."""

    attempt: int
    stdout: int
    stderr: int


def take(files: str, taker: Taker) -> bool:
    """Only one taker ever wins, and only a shepherd that wins may start the program."""
    try:
        mark = open_making_folders(files + MARK, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        return False
    with suppress(OSError):  # The file alone decides, and a full disk must not keep a job from running.
        inside = {"allocation": taker.allocation} if taker.allocation else {}
        _write_and_close(mark, _line({"node": taker.node, "pid": taker.pid, "token": taker.token, **inside}))
    return True


def void(files: str) -> bool:
    """Makes sure that the attempt never starts, unless it has already."""
    try:
        try:
            os.symlink("void", files + MARK)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(files), exist_ok=True)
            os.symlink("void", files + MARK)
    except FileExistsError:
        # It may be our own: NFS repeats requests, and a daemon repeats what it had not yet stored.
        return taker(files) == VOID
    return True


def taker(files: str) -> Taker | None:
    """None if nobody has taken the attempt yet, and `VOID` if nobody can."""
    mark = _read_mark(files)
    return mark and mark[0]


def read_receipt(files: str, token: str) -> Receipt | None:
    who, written = _read_mark(files) or (VOID, b"")
    receipt = _parse(written) if written or who.token else disk.read_json(files + _OLD_RECEIPT, _MAX_BYTES)
    found = _if_of(token, receipt)
    return found if "ended_at" in found else _read_status(files, token)


def read_progress(files: str, token: str) -> Receipt:
    """Empty if there is none. It is removed once the receipt is written, so read it before the receipt."""
    return _if_of(token, disk.read_json(files + PROGRESS, _MAX_BYTES))


def has_damaged_receipt(files: str) -> bool:
    """For an attempt that has no readable receipt: whether one was written."""
    mark = _read_mark(files)
    return bool(mark and mark[1]) or os.path.lexists(files + _OLD_RECEIPT)


def write_progress(files: str, token: str, progress: Receipt) -> None:
    if _may_write(taker(files), token):
        disk.write_json(files + PROGRESS, {**progress, "token": token})


def add_receipt(files: str, token: str, receipt: Receipt, durable: bool = False) -> bool:
    """Writes into the attempt's mark. False if that has gone: its place may be another job's by now."""
    try:
        mark = os.open(files + MARK, os.O_RDWR | _CAREFULLY)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ELOOP):
            return False
        raise
    try:
        first, newline, rest = os.read(mark, 4096).partition(b"\n")
        ours = _may_write(_taker_in(first), token)
        if ours and rest:
            os.ftruncate(mark, len(first) + 1)
            os.lseek(mark, 0, os.SEEK_END)
    except OSError:
        os.close(mark)
        raise
    if not ours:
        os.close(mark)
        return False
    _write_and_close(mark, (b"" if newline else b"\n") + _line({**receipt, "token": token}), durable)
    if durable:
        disk.sync_folder(os.path.dirname(files))
    return True


def write_status(files: str, token: str, receipt: Receipt) -> None:
    """The least of a receipt, in the 59 bytes that a link can have within its inode."""
    if _may_write(taker(files), token):
        ending = receipt.get("exit_code"), receipt.get("signal"), receipt.get("cause")
        times = int(receipt.get("ended_at") or 0), round(receipt.get("seconds") or 0)
        facts = "w" * receipt.get("warned", False) + "d" * receipt.get("done", False)
        words = ["" if word is None else str(word) for word in (_digest(token), *times, *ending, facts)]
        os.symlink(",".join(words), files + _STATUS)


def write_receipt(files: str, token: str, receipt: Receipt) -> None:
    """For a daemon, which records the end of an attempt whose shepherd could not do so here."""
    take(files, Taker(receipt.get("node"), None, token))
    if not add_receipt(files, token, receipt):
        disk.write_json(files + _OLD_RECEIPT, {**receipt, "token": token})
    tidy(files, (PROGRESS, CANCEL, COPIED, UNCOPIED))


def tidy(files: str, suffixes: Iterable[str] = (PROGRESS, CANCEL, _LIMIT)) -> None:
    """Removes what only a running attempt needs."""
    for suffix in suffixes:
        with suppress(OSError):
            os.unlink(files + suffix)


def ask_to_cancel(files: str) -> None:
    os.close(open_making_folders(files + CANCEL, os.O_WRONLY | os.O_CREAT | _CAREFULLY, 0o600))


def is_asked_to_cancel(files: str) -> bool:
    look_afresh(files)
    return os.path.lexists(files + CANCEL)


def look_afresh(files: str) -> None:
    """An NFS client remembers for a minute that a name was absent, unless its folder is opened."""
    with suppress(OSError):
        os.close(os.open(os.path.dirname(files), os.O_RDONLY | os.O_DIRECTORY))


def write_limit(files: str, seconds: float) -> None:
    tidy(files, [_LIMIT])
    os.symlink(str(round(seconds)), files + _LIMIT)


def read_limit(files: str) -> int | None:
    try:
        return int(os.readlink(files + _LIMIT))
    except (OSError, ValueError):
        return None


def write_log_start(files: str, start: LogStart) -> None:
    """Only the first word counts. Without it, the attempts' output merely cannot be told apart."""
    with suppress(OSError):
        os.symlink(",".join(map(str, start)), files + _FROM)


def read_log_start(files: str) -> LogStart | None:
    try:
        numbers = re.fullmatch(r"([0-9]{1,9}),([0-9]{1,15}),([0-9]{1,15})", os.readlink(files + _FROM))
    except OSError:
        return None
    return LogStart(*map(int, numbers.groups())) if numbers else None


def open_making_folders(path: str, flags: int, mode: int) -> int:
    try:
        return os.open(path, flags, mode)
    except FileNotFoundError:
        if not flags & os.O_CREAT:
            raise
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return os.open(path, flags, mode)


def _read_mark(files: str) -> tuple[Taker, bytes] | None:
    """Who made it, and what it holds of a receipt."""
    try:
        mark = os.open(files + MARK, os.O_RDONLY | _CAREFULLY)
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        node, _, pid = (link := os.readlink(files + MARK)).rpartition(" ")
        return VOID if link == "void" else Taker(node or None, int(pid) if pid.isdecimal() else None), b""
    try:
        first, _, rest = os.read(mark, min(os.fstat(mark).st_size, _MAX_BYTES)).partition(b"\n")
    except IsADirectoryError:
        return Taker(), b""
    finally:
        os.close(mark)
    return _taker_in(first), rest


def _read_status(files: str, token: str) -> Receipt | None:
    try:
        digest, ended_at, seconds, exit_code, signal, cause, facts = os.readlink(files + _STATUS).split(",")
        receipt: Receipt = {
            "started_at": int(ended_at) - int(seconds),
            "ended_at": int(ended_at),
            "seconds": int(seconds),
            "exit_code": int(exit_code) if exit_code else None,
            "signal": int(signal) if signal else None,
            "cause": cause or None,
            "warnings": [
                "the disk or its quota was full, so output may have been lost, and its use is unknown"
            ],
        }
    except (OSError, ValueError):
        return None
    if facts:
        receipt["warned"], receipt["done"] = "w" in facts, "d" in facts
    return receipt if digest == _digest(token) else None


def _digest(token: str) -> str:
    return f"{zlib.crc32(token.encode()):08x}"


def _taker_in(line: bytes) -> Taker:
    fields = _parse(line)
    if not isinstance(fields, dict):
        return Taker()
    node, pid, token, allocation = map(fields.get, ("node", "pid", "token", "allocation"))
    return Taker(
        node if isinstance(node, str) else None,
        pid if isinstance(pid, int) else None,
        token if isinstance(token, str) else None,
        allocation=allocation if isinstance(allocation, int) else None,
    )


def _may_write(who: Taker | None, token: str) -> bool:
    """A mark that was made on a full disk names nobody."""
    return who is not None and (who.token == token or who == Taker())


def _if_of(token: str, document: object) -> Receipt:
    if isinstance(document, dict) and document.pop("token", token) == token:
        return cast(Receipt, document)
    return {}


def _line(document: object) -> bytes:
    return json.dumps(document).encode() + b"\n"


def _parse(line: bytes) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _write_and_close(descriptor: int, data: bytes, durable: bool = False) -> None:
    """On NFS it is `close` that says whether there was room."""
    try:
        while data:
            data = data[os.write(descriptor, data) :]
        if durable:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
