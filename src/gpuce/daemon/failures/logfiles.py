"""Reading where a job's attempts begin in its logs, and how the latest ends. It blocks, and runs as the owner."""

from __future__ import annotations

import os
from typing import NamedTuple

from gpuce.connections.logs import log_file
from gpuce.daemon.failures.lastwords import LastWords, last_words
from gpuce.daemon.remote.files import open_plain
from gpuce.home import Home
from gpuce.model.errors import NotFound
from gpuce.model.job import StoredJob
from gpuce.shepherd.files import LogStart, read_log_start
from gpuce.targets.direct import STREAMS
from gpuce.targets.jobfiles import files_of
from gpuce.targets.orders import log_paths

ATTEMPTS_SHOWN = 100
_READ_BYTES = 64 << 10
# How long after a job's end its log may seem to be written. A node's clock differs, and copied logs arrive late.
_LATE_SECONDS, _LATE_SECONDS_ON_A_CLUSTER = 1, 120


class Testimony(NamedTuple):
    words: LastWords
    # Other jobs write to one of its logs too, or have done so since.
    doubtful: bool


def log_starts(job: StoredJob, home: Home, attempts: int = ATTEMPTS_SHOWN) -> dict[int, LogStart]:
    """Of its last few attempts, by number. A first attempt that had its logs to itself leaves no word."""
    serials = range(1, job.serial + 1)[-attempts:]
    starts = (read_log_start(files_of(job, home, serial)) for serial in serials)
    return {1: LogStart(1, 0, 0)} | {start.attempt: start for start in starts if start}


def testimony(job: StoredJob, home: Home, within: str | None) -> Testimony | None:
    """Of an attempt that started. None if it has no log that can be read, or that lies `within` that folder."""
    start = log_starts(job, home, attempts=2).get(job.attempts, LogStart(job.attempts, 0, 0))
    paths, ends = log_paths(job, home), {}
    doubtful = job.attempts == 1 and job.submission.sweep and bool(start.stdout or start.stderr)
    lateness = _LATE_SECONDS if job.spec.target == "local" else _LATE_SECONDS_ON_A_CLUSTER
    for stream in STREAMS:
        if (path := log_file(stream, *paths)) is None:
            continue
        try:
            with open_plain(path, within) as log:
                status = os.fstat(log.fileno())
                ends[stream] = _end(log.fileno(), getattr(start, stream), status.st_size)
        except NotFound:
            continue
        is_late = job.ended_at is not None and status.st_mtime > job.ended_at + lateness
        doubtful |= is_late and getattr(job.spec, stream) is not None
    stdout, stderr = (ends.get(stream, b"") for stream in STREAMS)
    return Testimony(last_words(stdout, stderr, job.spec.each_node), doubtful) if ends else None


def _end(log: int, start: int, size: int) -> bytes:
    start = start if start <= size else 0  # The job has begun the file anew.
    data = os.pread(log, _READ_BYTES, offset := max(start, size - _READ_BYTES))
    return (data.partition(b"\n")[2] or data) if offset > start else data
