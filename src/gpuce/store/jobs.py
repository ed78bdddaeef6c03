"""Jobs and submissions as rows. Waiting jobs stay on the disk; only the head of each lane is in memory."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from gpuce.model.job import RESOURCES, Job, Submission
from gpuce.model.states import State
from gpuce.store.database import Database

_COLUMNS = "id, submission, name, variant, state, open, ended_at, standing"
_STANDING = (
    *("reason", "reason_code", "blocked", "retries_left"),
    *("attempts", "serial", "handle", "native_id", "cancelling"),
)
_HEAD_LENGTH = 64


to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class JobTable:
    """There is never more than one `Job` object for an id, so a change to it is seen by all."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.submission = lru_cache(maxsize=4096)(self._load_submission)
        self.lane = lru_cache(maxsize=4096)(self._lane)
        self._known: WeakValueDictionary[int, Job] = WeakValueDictionary()
        # For each lane that may hold jobs, its first few and whether those are all. None is unread.
        self._heads: dict[str, tuple[list[Job], bool] | None] = {}
        lane = ""
        while lane := database.value("SELECT min(lane) FROM jobs WHERE lane > ?", lane):
            self._heads[lane] = None

    def get(self, job_id: int) -> Job | None:
        return self._known.get(job_id) or next(iter(self.where("id = ?", job_id)), None)

    def where(self, clause: str, *values: object) -> list[Job]:
        rows = self.database.rows(f"SELECT {_COLUMNS} FROM jobs WHERE {clause}", *values)
        return [self._known.get(row[0]) or self._load(row) for row in rows]

    def each(self, ids: range, clause: str = "1") -> Iterator[Job]:
        """The jobs in a range, a few in memory at a time."""
        for first in ids[::1000]:
            yield from self.where(f"id BETWEEN ? AND ? AND {clause}", first, min(first + 999, ids[-1]))

    def heads(self, target: str, length: int = _HEAD_LENGTH) -> dict[str, list[Job]]:
        """The first ready jobs of each of a target's lanes, best first."""
        found = {}
        for lane, head in list(self._heads.items()):
            if lane.rpartition("/")[0] != target:
                continue
            jobs, complete = head or ([], False)
            # Only those that are asked for are looked at, since this is done for every start.
            asked = list(islice((job for job in jobs if job.ready), length))
            jobs = jobs[jobs.index(asked[0]) :] if asked else []
            if len(asked) < length and not complete:
                limit = length + _HEAD_LENGTH
                jobs = self.where("lane = ? ORDER BY priority DESC, id LIMIT ?", lane, limit)
                complete, asked = len(jobs) < limit, jobs[:length]
            if jobs:
                self._heads[lane], found[lane] = (jobs, complete), asked
            else:
                del self._heads[lane]
        return found

    def insert(self, submission: Submission, key: str, fingerprint: str, jobs: Iterable[Job]) -> None:
        document = to_json(msgspec.to_builtins(submission))
        self.database.write(
            "INSERT INTO submissions VALUES (?, ?, ?, ?)", submission.id, key, fingerprint, document
        )
        spec, lane = submission.spec, self.lane(submission.id)
        owner = submission.owner
        whose = owner.uid, owner.subject and os.fsencode(owner.subject), owner.vo and os.fsencode(owner.vo)
        rows = (
            (
                *(job.id, submission.id, *whose, spec.target, os.fsencode(job.name)),
                *(spec.priority, to_json([job.params, job.line]) if submission.sweep else None),
                *(job.state, lane if job.ready else None, _standing(job)),
            )
            for job in jobs
        )
        self.database.write_many(
            "INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0, NULL, ?)", rows
        )
        self._heads[lane] = None

    def save(self, job: Job) -> None:
        lane = self.lane(job.submission.id) if job.ready else None
        self.database.write(
            "UPDATE jobs SET state = ?, lane = ?, open = ?, ended_at = ?, standing = ? WHERE id = ?",
            *(job.state, lane, job.open, job.ended_at, _standing(job), job.id),
        )
        if lane is not None:
            self._heads[lane] = None

    def delete(self, job: Job) -> None:
        self.database.write("DELETE FROM jobs WHERE id = ?", job.id)
        self._known.pop(job.id, None)
        job.blocked = True  # It may still be in the head of a lane.

    def _load(self, row: Any) -> Job:
        job_id, submission, name, variant, state, is_open, ended_at, standing = row
        params, line = json.loads(variant) if variant else ({}, None)
        self._known[job_id] = job = Job(
            id=job_id,
            submission=self.submission(submission),
            name=os.fsdecode(name),
            params=params,
            line=line,
            state=State(state),
            open=bool(is_open),
            ended_at=ended_at,
            **json.loads(standing),
        )
        return job

    def _load_submission(self, first_id: int) -> Submission:
        document = self.database.value("SELECT document FROM submissions WHERE id = ?", first_id)
        return msgspec.convert(json.loads(document), Submission)

    def _lane(self, first_id: int) -> str:
        submission = self.submission(first_id)
        spec = submission.spec
        apart = submission.id if spec.max_running or spec.foreground else None
        shape = [submission.owner.uid, submission.owner.vo, submission.terms, apart, spec.grace]
        shape += [getattr(spec, name) for name in RESOURCES]
        return f"{spec.target}/{hashlib.blake2b(to_json(shape).encode(), digest_size=8).hexdigest()}"


def _standing(job: Job) -> str:
    return to_json({name: value for name in _STANDING if (value := getattr(job, name))})
