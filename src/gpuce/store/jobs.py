"""Jobs as rows. Each query here reads a bounded number of them, however many there are."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace

from gpuce.model.job import Principal, StoredJob, Submission
from gpuce.model.life import Life
from gpuce.model.states import UNFINISHED, State
from gpuce.store.database import Database, to_json
from gpuce.store.lanes import Lanes, lane_of
from gpuce.store.submissions import Submissions

INSERT_JOB = f"INSERT INTO jobs VALUES ({', '.join('?' * 15)})"
_COLUMNS = "id, submission, revision, name, variant, state, life, ended_at, due_at, details"
_OUTLINE_COLUMNS = _COLUMNS.replace("name, variant", "x'', NULL")
_DETAILS = (
    "reason",
    "reason_code",
    "blocked",
    "retries_left",
    "resumes",
    "attempts",
    "serial",
    "native_id",
    "warnings",
)
# A search looks at this many ids at a time, and returns at most a page of jobs from them.
_WINDOW = 2000
_PAGE = 50
# A page ends early once this much of its jobs' submissions has been read.
_PAGE_BYTES = 256 << 10
_UNFINISHED = ", ".join(f"'{state}'" for state in sorted(UNFINISHED))


class Whose(NamedTuple):
    """None stands for anyone."""

    uid: int | None = None
    subject: str | None = None
    vo: str | None = None

    def includes(self, owner: Principal) -> bool:
        return all(
            wanted in (None, has)
            for wanted, has in zip(self, (owner.uid, owner.subject, owner.vo), strict=True)
        )

    def condition(self) -> tuple[str, list[object]]:
        given = {"uid": self.uid, "subject": _blob(self.subject), "vo": _blob(self.vo)}
        given = {column: value for column, value in given.items() if value is not None}
        return " AND ".join(["1", *(f"{column} = ?" for column in given)]), list(given.values())


class Criteria(NamedTuple):
    whose: Whose = Whose()
    name: str | None = None
    states: Collection[State] = ()
    ended_before: float | None = None
    targets: Collection[str] = ()
    # A part of the name, in either case.
    search: str | None = None

    @property
    def tells_jobs_apart(self) -> bool:
        """Whether it may hold for one job, and not for another of the same submission and state."""
        return (self.name, self.search, self.ended_before) != (None, None, None)

    def condition(self) -> tuple[str, list[object]]:
        condition, values = self.whose.condition()
        if self.name is not None:
            condition, values = f"{condition} AND name = ?", [*values, _blob(self.name)]
        if self.states:
            marks = ", ".join("?" * len(self.states))
            condition, values = f"{condition} AND state IN ({marks})", [*values, *self.states]
        if self.ended_before is not None:
            condition, values = f"{condition} AND ended_at < ?", [*values, self.ended_before]
        if self.search is not None:
            condition += " AND instr(CAST(lower(name) AS BLOB), ?)"
            values.append(os.fsencode(self.search).lower())
        if self.targets:
            moved_to = "CAST(json_extract(nullif(revision, ''), '$.fields.target') AS BLOB)"
            own = "SELECT target FROM submissions WHERE submissions.id = submission"
            condition += f" AND coalesce({moved_to}, ({own})) IN ({', '.join('?' * len(self.targets))})"
            values += map(_blob, self.targets)
        return condition, values


class Jobs:
    """There is never more than one `Job` object for an id, so a change to it is seen by all.

    An outline of a job is the exception: it is only for looking at, and costs the same however large the job is.
    It lacks the job's name, parameters and line, and has only the outline of its submission.
    """

    def __init__(self, database: Database, submissions: Submissions) -> None:
        self._database = database
        self._submissions = submissions
        self._known: WeakValueDictionary[int, StoredJob] = WeakValueDictionary()
        self._lanes = lru_cache(maxsize=4096)(lambda *which: lane_of(submissions.outline(*which)))
        # Called after every change to any job.
        self.on_change: Callable[[], None] = lambda: None
        self.lanes = Lanes(database, self._of_lane)

    def get(self, job_id: int) -> StoredJob | None:
        return self._known.get(job_id) or next(iter(self._select("WHERE id = ?", job_id)), None)

    def outline(self, job: StoredJob) -> StoredJob:
        submission = self._submissions.outline(job.submission.id, job.submission.revision)
        return replace(job, submission=submission, name="", params={}, line=None)

    def is_stored(self, job: StoredJob) -> bool:
        """False once it has been purged."""
        return self._known.get(job.id) is job

    def last_id(self, below: int = 1 << 62) -> int:
        return int(self._database.value("SELECT max(id) FROM jobs WHERE id < ?", below) or 0)

    def with_open_attempts(self, chosen: Criteria | None = None) -> list[StoredJob]:
        condition, values = (chosen or Criteria()).condition()
        return self._select(f"INDEXED BY jobs_open WHERE life IS NOT NULL AND {condition}", *values)

    def pages(self, ids: range, chosen: Criteria, outlines: bool = False) -> Iterator[list[StoredJob]]:
        """In the order of their ids. A page may be empty, so that a long search can be interrupted."""
        condition, values = chosen.condition()
        query = f"NOT INDEXED WHERE id BETWEEN ? AND ? AND {condition} ORDER BY id LIMIT {_PAGE}"
        for first, last in self._windows(ids):
            more = True
            while more:
                page, cut = self._page(query, first, last, *values, outlines=outlines)
                if more := cut or len(page) == _PAGE:
                    first = page[-1].id + 1
                yield page

    def states(self, ids: range, chosen: Criteria) -> Iterator[list[tuple[int, str]]]:
        """The same with only each job's id and state, which is much quicker."""
        condition, values = chosen.condition()
        query = f"SELECT id, state FROM jobs NOT INDEXED WHERE id BETWEEN ? AND ? AND {condition}"
        for first, last in self._windows(ids):
            yield self._database.rows(query, first, last, *values)

    def has_any(self, ids: range) -> bool:
        return 0 < self._first_id(ids.start) < ids.stop

    def first(self, ids: range) -> StoredJob | None:
        """An outline."""
        jobs = self._select(
            "WHERE id >= ? AND id < ? ORDER BY id LIMIT 1", ids.start, ids.stop, outlines=True
        )
        return jobs[0] if jobs else None

    def near_end(self, state: State, ids: range, limit: int, backwards: bool) -> list[StoredJob]:
        """Outlines, from among the first few thousand of these ids, or the last."""
        some = ids[-_WINDOW:] if backwards else ids[:_WINDOW]
        query = f"NOT INDEXED WHERE id >= ? AND id < ? AND state = ? ORDER BY id {'DESC' * backwards} LIMIT ?"
        return self._select(query, some.start, some.stop, state, limit, outlines=True)

    def in_state(self, state: State, ids: range, limit: int, outlines: bool = False) -> list[StoredJob]:
        """For an unfinished state, in which the index has the jobs in the order of their ids."""
        query = "INDEXED BY jobs_by_state WHERE state = ? AND ended_at IS NULL AND id >= ? AND id < ?"
        return self._select(
            f"{query} ORDER BY id LIMIT ?", state, ids.start, ids.stop, limit, outlines=outlines
        )

    def unfinished(self, ids: range) -> Iterator[StoredJob]:
        """Without a look at those that have ended."""
        first = ids.start
        # All states are read at one moment, since a job may change between pages.
        while pages := [
            page for state in UNFINISHED if (page := self.in_state(state, range(first, ids.stop), _PAGE))
        ]:
            jobs = sorted((job for page in pages for job in page), key=lambda job: job.id)[:_PAGE]
            first = jobs[-1].id + 1
            yield from jobs

    def last_unfinished(self, ids: range) -> int | None:
        query = f"""
            SELECT max((
                SELECT max(id) FROM jobs INDEXED BY jobs_by_state
                WHERE state = value AND ended_at IS NULL AND id BETWEEN ? AND ?
            )) FROM json_each(json_array({_UNFINISHED}))
        """
        job_id: int | None = self._database.value(query, ids.start, ids.stop - 1)
        return job_id

    def ready_from(self, job: StoredJob, limit: int) -> list[StoredJob]:
        """The job, and those that follow it in its submission, as far as they are ready and ask for the same."""
        return self._ready(job.submission, job.id, limit, "ASC")

    def first_ready(self, submission: Submission) -> StoredJob | None:
        """Of those that have this revision of it."""
        return next(iter(self._ready(submission, submission.id, 1, "ASC")), None)

    def last_ready(self, submission: Submission, limit: int) -> list[StoredJob]:
        """Of those that have this revision of it."""
        return self._ready(submission, submission.id, limit, "DESC")

    def _ready(self, submission: Submission, first_id: int, limit: int, order: str) -> list[StoredJob]:
        chosen = "lane = ? AND priority = ? AND id BETWEEN ? AND ?"
        place = self._lanes(submission.id, submission.revision), submission.spec.priority, first_id
        query = f"INDEXED BY jobs_ready WHERE {chosen} ORDER BY id {order} LIMIT ?"
        ready = self._select(query, *place, submission.ids[-1], limit)
        return [one for one in ready if one.submission.revision == submission.revision]

    def due(self, now: float, latest: float) -> list[StoredJob]:
        """A few whose pause is over. One that lasts beyond `latest` is from before the clock was set back."""
        query = f"INDEXED BY jobs_pausing WHERE due_at {{}} ? LIMIT {_PAGE}"
        return self._select(query.format("<="), now) or self._select(query.format(">"), latest)

    def oldest(self, state: State, whose: Whose, limit: int) -> Iterator[list[StoredJob]]:
        """Outlines, of an unfinished state, a submission at a time. The tallies say which to look in."""
        condition, values = whose.condition()
        query = f"SELECT DISTINCT submission FROM tallies WHERE state = ? AND {condition} ORDER BY submission LIMIT ?"
        for (first_id,) in self._database.rows(query, state, *values, limit):
            if limit and (submission := self._submissions.outline_containing(first_id)):
                jobs = self.in_state(state, submission.ids, limit, outlines=True)
                limit -= len(jobs)
                yield jobs

    def latest(self, state: State, whose: Whose, since: float, limit: int) -> Iterator[list[StoredJob]]:
        """Outlines, of a final state, a few at a time, and from among the last few thousand to reach it."""
        condition, values = whose.condition()
        lately = (
            f"SELECT id FROM jobs WHERE state = ? AND ended_at > ? ORDER BY ended_at DESC LIMIT {_WINDOW}"
        )
        chosen = "state = ? AND ended_at > ?" if whose == Whose() else f"id IN ({lately}) AND {condition}"
        query = f"SELECT id FROM jobs WHERE {chosen} ORDER BY ended_at DESC LIMIT ?"
        ids = [job_id for (job_id,) in self._database.rows(query, state, since, *values, limit)]
        for start in range(0, len(ids), _PAGE):
            some = to_json(ids[start : start + _PAGE])
            yield self._select(
                "NOT INDEXED WHERE id IN (SELECT value FROM json_each(?)) AND state = ?",
                some,
                state,
                outlines=True,
            )

    def add(self, jobs: Sequence[StoredJob]) -> None:
        """Some jobs of one submission, in order."""
        submission = jobs[0].submission
        owner = submission.owner
        whose = owner.uid, _blob(owner.subject), _blob(owner.vo)
        rows = [
            (
                *(job.id, submission.id, *whose, job.spec.priority, job.state),
                *(self._lane(job) if job.ready else None, life_document(job.life), job.ended_at, job.due_at),
                *(_details(job), job.submission.revision),
                *(_blob(job.name), to_json([job.params, job.line]) if submission.sweep else None),
            )
            for job in jobs
        ]
        # They count only once their submission is whole, so others' replies need not wait for a million of them.
        self._database.write_many(INSERT_JOB, rows, awaited=False)
        for ready in {job.submission.revision: job for job in reversed(jobs) if job.ready}.values():
            self.lanes.entered(self._lane(ready), ready)
        self.on_change()

    def save(self, job: StoredJob) -> None:
        lane = self._lane(job) if job.ready else None
        self._database.write(
            "UPDATE jobs SET state = ?, lane = ?, life = ?, ended_at = ?, due_at = ?, details = ? WHERE id = ?",
            *(job.state, lane, life_document(job.life), job.ended_at, job.due_at, _details(job), job.id),
        )
        if lane is not None:
            self.lanes.entered(lane, job)
        self.on_change()

    def revise(self, job: StoredJob, revised: Submission, name: str) -> None:
        self.lanes.left(self._lane(job))
        job.submission, job.name = revised, name
        self._database.write(
            "UPDATE jobs SET revision = ?, name = ?, priority = ? WHERE id = ?",
            *(revised.revision, _blob(name), job.spec.priority, job.id),
        )
        self.save(job)

    def delete(self, job: StoredJob) -> None:
        self._database.write("DELETE FROM jobs WHERE id = ?", job.id)
        self._known.pop(job.id, None)
        job.blocked = True  # It may still be among the first of a lane.
        self.on_change()

    def _lane(self, job: StoredJob) -> int:
        return self._lanes(job.submission.id, job.submission.revision)

    def _windows(self, ids: range) -> Iterator[tuple[int, int]]:
        first = ids.start
        while 0 < (first := self._first_id(first)) < ids.stop:
            yield first, min(first + _WINDOW, ids.stop) - 1
            first += _WINDOW

    def _first_id(self, least: int) -> int:
        return int(self._database.value("SELECT min(id) FROM jobs WHERE id >= ?", least) or 0)

    def _of_lane(self, lane: int, limit: int) -> tuple[list[StoredJob], bool]:
        jobs, cut = self._page("WHERE lane = ? ORDER BY priority DESC, id LIMIT ?", lane, limit)
        return jobs, not cut and len(jobs) < limit

    def _select(self, rest: str, *values: object, outlines: bool = False) -> list[StoredJob]:
        return [
            self._known.get(row[0]) or self._load(row, outlines) for row in self._rows(rest, values, outlines)
        ]

    def _page(self, rest: str, *values: object, outlines: bool = False) -> tuple[list[StoredJob], bool]:
        """The jobs, and whether some were left out for the size of their submissions."""
        jobs: list[StoredJob] = []
        enough = self._submissions.bytes_read + _PAGE_BYTES
        for row in self._rows(rest, values, outlines):
            if self._submissions.bytes_read > enough and row[1] != jobs[-1].submission.id:
                return jobs, True
            jobs.append(self._known.get(row[0]) or self._load(row, outlines))
        return jobs, False

    def _rows(self, rest: str, values: Sequence[object], outlines: bool) -> list[Any]:
        return self._database.rows(
            f"SELECT {_OUTLINE_COLUMNS if outlines else _COLUMNS} FROM jobs {rest}", *values
        )

    def _load(self, row: Any, outline: bool) -> StoredJob:
        job_id, submission, revision, name, variant, state, life, ended_at, due_at, details = row
        params, line = self._database.parsed(variant) if variant else ({}, None)
        job = StoredJob(
            id=job_id,
            submission=(self._submissions.outline if outline else self._submissions.get)(
                submission, revision
            ),
            name=os.fsdecode(name),
            params=params,
            line=line,
            state=State(state),
            life=life and msgspec.convert(self._database.parsed(life), Life),
            ended_at=ended_at,
            due_at=due_at,
            **self._database.parsed(details),
        )
        if not outline:
            self._known[job_id] = job
        return job


def life_document(life: Life | None) -> str | None:
    if life is None:
        return None
    document = msgspec.to_builtins(life)
    document.pop("clocks", None)
    return to_json(document)


def _details(job: StoredJob) -> str:
    return to_json({name: value for name in _DETAILS if (value := getattr(job, name)) not in (None, 0, ())})


def _blob(text: str | None) -> bytes | None:
    return None if text is None else os.fsencode(text)
