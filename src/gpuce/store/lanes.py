"""The ready jobs, in lanes and groups, so that choosing the next ones costs the same however many there are.

Jobs that ask for exactly the same form a lane, in which they wait by priority and then by id. Lanes that differ
only in amounts, such as the time limit, form a group. A lane is a number, and its group is its upper half.
"""

from __future__ import annotations

import hashlib
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

from gpuce.model.job import RESOURCES, StoredJob, Submission
from gpuce.store.database import Database, to_json

_SHAPE_BITS = 32
# So many more jobs of a lane are read than were asked for, to spare a query for each start.
_READ_AHEAD = 32
# Every choice of jobs looks at every group, so only a user's oldest count until some of those are empty.
_GROUPS_OF_A_USER = 100
_AMOUNTS = "gpu_mem", "cpus", "mem", "time"

# A job's place in its lane: the negative of its priority, and its id.
_Rank = tuple[int, int]


def lane_of(submission: Submission) -> int:
    spec, owner = submission.spec, submission.owner
    group: list[object] = [
        spec.target,
        submission.pool,
        owner.uid,
        owner.vo,
        (spec.gpu_mem or 0).bit_length(),
    ]
    group += [getattr(spec, name) for name in RESOURCES if name not in _AMOUNTS]
    # These wait for something of their own, and must not keep others waiting behind them.
    apart = submission.id if spec.max_running or spec.foreground else None
    shape = [submission.terms, apart, spec.grace, *(getattr(spec, name) for name in _AMOUNTS)]
    return _digest(group) >> 1 << _SHAPE_BITS | _digest(shape)


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(to_json(value).encode(), digest_size=_SHAPE_BITS // 8).digest())


class Lanes:
    """Only each lane's best rank is in memory, and the first jobs of those lanes that have been looked at.

    `read` gives a lane's first jobs, which are fewer than asked for if they are large, and whether those are all.
    """

    def __init__(self, database: Database, read: Callable[[int, int], tuple[list[StoredJob], bool]]) -> None:
        self._read = read
        # For each target and group, the lanes in the order of their ranks. A rank may be too good, once the job
        # that had it is no longer ready; looking at the lane corrects it.
        self._groups: dict[str, dict[int, list[tuple[_Rank, int]]]] = defaultdict(dict)
        # For each target and user, their groups in the order in which they came.
        self._of_users: dict[str, dict[int, dict[int, None]]] = defaultdict(dict)
        self._owners: dict[tuple[str, int], int] = {}
        self._ranks: dict[int, _Rank] = {}
        # A lane's first jobs, and whether those are all that it has.
        self._heads: dict[int, tuple[list[StoredJob], bool]] = {}
        query = """
            SELECT lane, priority, jobs.id, jobs.uid, coalesce(
                json_extract(nullif(revision, ''), '$.fields.target'),
                json_extract(coalesce(outline, document), '$.spec.target'),
                'local'
            )
            FROM jobs INDEXED BY jobs_ready JOIN submissions ON submissions.id = submission
            WHERE lane > ? ORDER BY lane, priority DESC, jobs.id LIMIT 1
        """
        lane = -1
        while rows := database.rows(query, lane):
            lane, priority, job_id, uid, target = rows[0]
            self._note_group(target, lane >> _SHAPE_BITS, uid)
            self._place(target, lane, (-priority, job_id))

    def entered(self, lane: int, job: StoredJob) -> None:
        """The job has become ready."""
        self._heads.pop(lane, None)
        rank = -job.spec.priority, job.id
        if lane not in self._ranks or rank < self._ranks[lane]:
            self._note_group(job.spec.target, lane >> _SHAPE_BITS, job.submission.owner.uid)
            self._place(job.spec.target, lane, rank)

    def left(self, lane: int) -> None:
        """A job is about to move to another lane."""
        self._heads.pop(lane, None)

    def groups(self, target: str, depth: int) -> list[Iterator[list[StoredJob]]]:
        """For each group, its lanes from the best on, each as its first `depth` jobs."""
        return [
            self._lanes(target, group, depth)
            for groups in self._of_users[target].values()
            for group in islice(groups, _GROUPS_OF_A_USER)
        ]

    def _note_group(self, target: str, group: int, uid: int) -> None:
        if group not in self._groups[target]:
            self._owners[target, group] = uid
            self._of_users[target].setdefault(uid, {})[group] = None

    def _lanes(self, target: str, group: int, depth: int) -> Iterator[list[StoredJob]]:
        position = 0
        while position < len(lanes := self._groups[target].get(group, ())):
            rank, lane = lanes[position]
            jobs = self._first(lane, depth)
            true_rank = (-jobs[0].spec.priority, jobs[0].id) if jobs else None
            if true_rank == rank:
                yield jobs
                position += 1
            else:
                self._place(target, lane, true_rank)

    def _first(self, lane: int, depth: int) -> list[StoredJob]:
        known, complete = self._heads.get(lane, ([], False))
        first = list(islice((job for job in known if job.ready), depth))
        if len(first) < depth and not complete:
            known, _ = self._heads[lane] = self._read(lane, depth + _READ_AHEAD)
            return known[:depth]
        del known[: known.index(first[0]) if first else None]
        return first

    def _place(self, target: str, lane: int, rank: _Rank | None) -> None:
        """With no rank, the lane is empty."""
        lanes = self._groups[target].setdefault(lane >> _SHAPE_BITS, [])
        if lane in self._ranks:
            del lanes[bisect_left(lanes, (self._ranks.pop(lane), lane))]
        if rank is not None:
            self._ranks[lane] = rank
            insort(lanes, (rank, lane))
        else:
            self._heads.pop(lane, None)
            if not lanes:
                del self._groups[target][group := lane >> _SHAPE_BITS]
                del self._of_users[target][self._owners.pop((target, group))][group]
