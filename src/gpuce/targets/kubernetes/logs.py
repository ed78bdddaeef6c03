"""Copying a pod's log to its job's, a piece after each status call.

The log is asked for with time stamps, from just before the last line that was copied.
"""

from __future__ import annotations

import os
import re
import time
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from gpuce.model.errors import GpuceError
from gpuce.shepherd import files
from gpuce.targets.batch import Shell, Tracked, Unreadable
from gpuce.targets.direct import CopiedLogs
from gpuce.targets.kubernetes.kubectl import locate
from gpuce.targets.kubernetes.manifest import CONTAINER

_STAMP = re.compile(rb"^(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)) ", re.M)


class Bookmark(NamedTuple):
    """`length` bytes have been copied from the first line with this stamp on. A line may still grow."""

    stamp: str = ""
    length: int = 0


class Piece(NamedTuple):
    text: bytes
    bookmark: Bookmark
    # The bookmark's line is no longer there, so others may have gone unseen.
    after_gap: bool = False


def piece_after(bookmark: Bookmark, stamped: bytes) -> Piece:
    if not stamped:
        return Piece(b"", bookmark)
    if not (stamps := _STAMP.findall(stamped)):
        # A kubelet says in this way that it no longer has the container.
        raise Unreadable(stamped[:200].decode(errors="replace").strip())
    last = stamps[-1].decode()
    moved = Bookmark(last, len(_from_line(last, stamped)))
    if bookmark.stamp.encode() in stamps:
        return Piece(_from_line(bookmark.stamp, stamped)[bookmark.length :], moved)
    return Piece(_STAMP.sub(b"", stamped), moved, after_gap=bool(bookmark.stamp))


def _from_line(stamp: str, stamped: bytes) -> bytes:
    start = (b"\n" + stamped).index(f"\n{stamp} ".encode())
    return _STAMP.sub(b"", stamped[start:])


def copy(shell: Shell, attempt: Tracked, patience: float) -> None:
    """Raises if an ended pod's log cannot be had yet, so that the pod is kept for another try."""
    status = attempt.status
    if status.started_at is None and status.state != "ended":
        return
    logs = CopiedLogs(attempt.order)
    if not status.node and (logs.begun or status.started_at or status.exit_code is not None):
        logs.remark("the pod was removed, so the end of its log may be missing")
    if not status.node or status.started_at is None:
        return
    bookmark = Bookmark(*logs.position("stdout", Bookmark()))
    try:
        piece = piece_after(bookmark, _fetch(shell, attempt, bookmark))
        logs.add("stdout", piece.text, list(piece.bookmark))
        if piece.after_gap:
            logs.remark("the node rotated the pod's log, so some of it may be missing")
    except (GpuceError, OSError) as error:
        if status.state == "ended":
            # The file's age is that of the first failure.
            with open(attempt.order["files"] + files.UNCOPIED, "a") as marker:
                if time.time() - os.fstat(marker.fileno()).st_mtime < patience:
                    raise
            logs.remark(f"the end of the pod's log could not be copied: {error}")


def _fetch(shell: Shell, attempt: Tracked, bookmark: Bookmark) -> bytes:
    place, job = locate(attempt.native_id)
    options = [f"--selector=job-name={job}", f"--container={CONTAINER}", "--timestamps", "--tail=-1"]
    if bookmark.stamp:
        # The two streams' stamps are not quite in order.
        since = datetime.fromisoformat(bookmark.stamp).astimezone(UTC) - timedelta(seconds=1)
        options.append(f"--since-time={since:%Y-%m-%dT%H:%M:%SZ}")
    # Through a file, since a log is bytes and the shell gives text.
    path = attempt.order["files"] + files.FETCHED
    try:
        shell("sh", "-c", 'exec "$@" >"$0"', path, *place.kubectl("logs", *options))
        with open(path, "rb") as file:
            return file.read()
    finally:
        if os.path.exists(path):
            os.unlink(path)
