"""Following any number of jobs with a few calls for each change in the queue, and none for each job that waits."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence, Set
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from gpuce.api import calls
from gpuce.api.calls import job_filter, listing_params
from gpuce.api.types import JobView
from gpuce.connections.base import Connection
from gpuce.model.errors import NotFound
from gpuce.model.ids import IdRanges, to_ranges
from gpuce.model.states import FINAL, UNFINISHED, UNSTARTED

# Over REST they are in a URL.
_MOST_RANGES = 100


class Sighting(NamedTuple):
    """What has become of some jobs. The rest of them have not started."""

    running: set[int]
    ended: list[JobView]
    purged: set[int]


def next_change(connection: Connection, ids: Set[int], cursor: str | None, timeout: float) -> str:
    """Returns a new cursor once any job has changed since that one. Without one, it does not wait."""
    params = listing_params(job_filter(_covering(ids)))
    timeout = min(timeout, calls.LONGEST_WAIT)
    params.update({"limit": 1, "strict": False, "cursor": cursor, "timeout": timeout})
    return connection.call(calls.LISTING, params)["cursor"]


def look(connection: Connection, ids: Set[int]) -> Sighting:
    waiting = _among(connection, ids, UNSTARTED)
    running = _among(connection, ids - waiting, UNFINISHED - UNSTARTED)
    others = set(ids - waiting - running)
    words = to_ranges(sorted(others))
    views = [
        view
        for start in range(0, len(words), _MOST_RANGES)
        for view in connection.every_job(job_filter(words[start : start + _MOST_RANGES]), strict=False)
    ]
    running |= {view["id"] for view in views if view["state"] in UNFINISHED - UNSTARTED}
    ended = [view for view in views if view["state"] in FINAL]
    return Sighting(running, ended, others - {view["id"] for view in views})


def ids_in(words: Iterable[str]) -> set[int]:
    """From ranges such as `12-40`."""
    ends = (word.split("-") for word in words)
    return {job for pair in ends for job in range(int(pair[0]), int(pair[-1]) + 1)}


def _among(connection: Connection, ids: Set[int], states: Collection[str]) -> set[int]:
    if ids:
        with suppress(NotFound):  # Some have been purged, and a listing will tell which.
            wanted = job_filter(_covering(ids), states=sorted(states))
            return ids_in(connection.call(calls.SELECT, {**wanted, "unfinished": False})) & ids
    return set()


def _covering(ids: Set[int]) -> Sequence[str]:
    """A few ranges that hold them all, and as few others as can be."""
    runs = IdRanges(sorted(ids)).ranges()
    gaps = sorted((range(one.stop, following.start) for one, following in pairwise(runs)), key=len)
    kept = sorted(gaps[-_MOST_RANGES + 1 :], key=lambda gap: gap.start)
    starts, stops = (
        [runs[0].start, *(gap.stop for gap in kept)],
        [*(gap.start for gap in kept), runs[-1].stop],
    )
    return [f"{start}-{stop - 1}" for start, stop in zip(starts, stops, strict=True)]
