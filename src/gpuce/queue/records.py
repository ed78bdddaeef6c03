"""A submission as it was accepted, in a file beside its folder. A store that has lost it is mended from this.

The file is a draft until the store has the submission on the disk, so a draft was never acknowledged. A purge
removes it, and notes in another file which jobs it deletes, since nothing else would show that they have ended.
A third file has the changes that `update` and `retry` have made.
These block.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, cycle, groupby, islice, repeat
from typing import TypeVar

import msgspec
from msgspec import Struct

from gpuce.formats import sweep
from gpuce.home import Home
from gpuce.model.job import StoredJob, Submission
from gpuce.model.names import name_of
from gpuce.queue.dependencies import After
from gpuce.store.submissions import Key

N = TypeVar("N", bound=Struct)

TAKEN_BACK = "its submitter has taken it back"


class SubmissionRecord(Struct, frozen=True, kw_only=True):
    submission: Submission
    key: Key
    parameters: dict[str, list[str]] = {}
    table: sweep.Table = {}
    lines: list[str] | None = None
    after: list[After] = []
    # With several targets, how many jobs in a row were dealt to each.
    shares: list[tuple[str, int]] = []

    def at_places(self) -> dict[str, Submission]:
        submission = self.submission
        return {name: submission.revised(submission.places.get(name, "")) for name in submission.targets}

    def jobs(self) -> Iterator[StoredJob]:
        shares, at = self.shares or [(self.submission.spec.target, self.submission.count)], self.at_places()
        dealt = chain.from_iterable(repeat(at[target], count) for target, count in shares)
        for place, (submission, (line, params)) in enumerate(zip(dealt, self._variants(), strict=True)):
            yield StoredJob(
                id=submission.id + place,
                submission=submission,
                name=name_of(submission.spec, params, line),
                params=params,
                line=line,
                blocked=bool(self.after),
                retries_left=submission.spec.retries,
            )

    def _variants(self) -> Iterator[tuple[str | None, dict[str, str]]]:
        lines: Sequence[str | None] = self.lines or (None,)
        if self.submission.origin is None:
            return (
                (line, params) for line in lines for params in sweep.combinations(self.parameters, self.table)
            )
        # Of another queue's sweep, there is a line and a row for each job.
        rows = sweep.combinations({}, self.table)
        return islice(zip(cycle(lines), cycle(rows)), self.submission.count)


class Purge(Struct, frozen=True, array_like=True):
    at: float
    # Of each job's last attempt, by its id.
    serials: dict[int, int]
    # They were not purged, but given back to the queue that had handed them over.
    given_back: bool = False


class Revised(Struct, frozen=True, array_like=True):
    # The store has the highest number that it knows of.
    number: int
    revision: str
    # Each as its start and its stop.
    ids: list[tuple[int, int]]


def write_draft(home: Home, record: SubmissionRecord) -> None:
    path = _path(home, record.submission.id) + ".draft"
    with open(path, "w", opener=_private) as file:
        # Unlike `dumps`, this lets the loop run while it encodes a million lines.
        json.dump(msgspec.to_builtins(record), file)


def confirm(home: Home, first_id: int) -> None:
    with suppress(OSError):  # It has been confirmed before. Without it, only a mending is lost.
        os.rename(_path(home, first_id) + ".draft", _path(home, first_id))


def is_draft(home: Home, first_id: int) -> bool:
    return os.path.exists(_path(home, first_id) + ".draft")


def read(home: Home, first_id: int, draft: bool = False) -> SubmissionRecord | None:
    try:
        with open(_path(home, first_id) + ".draft" * draft, "rb") as file:
            return msgspec.convert(json.load(file), SubmissionRecord)
    except (FileNotFoundError, ValueError, msgspec.ValidationError):
        return None


def remove(home: Home, first_id: int) -> None:
    for suffix in "", ".draft":
        with suppress(FileNotFoundError):
            os.unlink(_path(home, first_id) + suffix)


def note_purge(home: Home, first_id: int, jobs: Sequence[StoredJob]) -> None:
    _append(_path(home, first_id) + ".purged", Purge(time.time(), {job.id: job.serial for job in jobs}))


def note_given_back(home: Home, jobs: Sequence[StoredJob]) -> None:
    for first_id, some in groupby(jobs, lambda job: job.submission.id):
        with suppress(OSError):  # Without it, only a mending is lost.
            note = Purge(time.time(), {job.id: job.serial for job in some}, given_back=True)
            _append(_path(home, first_id) + ".purged", note)


def purges(home: Home, first_id: int) -> list[Purge]:
    return _notes(_path(home, first_id) + ".purged", Purge)


def note_revision(home: Home, first_id: int, revised: Revised) -> None:
    _append(_path(home, first_id) + ".revised", revised)


def revisions(home: Home, first_id: int) -> list[Revised]:
    return _notes(_path(home, first_id) + ".revised", Revised)


def forget_notes(home: Home, first_id: int) -> None:
    for suffix in ".purged", ".revised":
        with suppress(FileNotFoundError):
            os.unlink(_path(home, first_id) + suffix)


def _append(path: str, note: Struct) -> None:
    with open(path, "ab", opener=_private) as file:
        # The line before may have been cut short by a full disk.
        file.write(b"\n" + msgspec.json.encode(note))


def _notes(path: str, kind: type[N]) -> list[N]:
    found = []
    with suppress(OSError), open(path, "rb") as file:
        for line in file:
            with suppress(msgspec.MsgspecError):
                found.append(msgspec.json.decode(line, type=kind))
    return found


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _path(home: Home, first_id: int) -> str:
    """Outside the submission's folder, which under the system daemon its owner can write to."""
    return home.submission_folder(first_id) + ".json"
