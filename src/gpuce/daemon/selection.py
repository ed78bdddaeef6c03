"""Which jobs a request means. Every request passes through here, so this holds the one ownership check."""

from __future__ import annotations

import asyncio
import heapq
import pwd
import re
import time
from typing import NamedTuple

from gpuce.api.calls import JobFilter
from gpuce.daemon.access import Caller
from gpuce.model.errors import Forbidden, Refused, suggestion
from gpuce.model.ids import merged
from gpuce.model.states import State
from gpuce.model.units import parse_duration
from gpuce.store.jobs import Criteria, Whose
from gpuce.store.selection import Selection
from gpuce.store.store import Store
from gpuce.system.slices import in_slices

_SORTED_AT_ONCE = 2000
_MOST_TARGETS = 100


class IdWord(NamedTuple):
    """An id, a range such as 12-40, or a sweep such as sweep:12."""

    text: str
    ids: range
    is_sweep: bool

    @classmethod
    def parse(cls, text: str) -> IdWord:
        match = re.fullmatch(r"(sweep:)?([0-9]{1,18})(?:-([0-9]{1,18}))?", text.strip())
        if not match or (match[1] and match[3]):
            raise Refused(
                f"{text[:60]!r} is not a job's id, a range such as 12-40, or a sweep such as sweep:12"
            )
        if match[3] and int(match[3]) < int(match[2]):
            raise Refused(f"the range {match[0]} runs backwards; write {match[3]}-{match[2]}")
        return cls(text, range(int(match[2]), int(match[3] or match[2]) + 1), bool(match[1]))

    @property
    def names_one_job(self) -> bool:
        return not self.is_sweep and "-" not in self.text

    def ids_in(self, store: Store) -> range:
        submission = store.submissions.outline_containing(self.ids.start) if self.is_sweep else None
        return submission.ids if submission else self.ids

    def is_in(self, store: Store, whose: Whose) -> bool:
        if not store.jobs.has_any(ids := self.ids_in(store)):
            return False
        first = store.submissions.outline_containing(ids.start)
        return whose == Whose() or store.tallies.has_any(
            whose, range(first.id if first else ids.start, ids.stop)
        )


def whose_jobs(caller: Caller, looking: bool, named: bool = False) -> Whose:
    """Everyone on the machine sees the queue. An administrator controls others' jobs only by their ids or user."""
    principal = caller.principal
    if principal.subject is not None:
        return Whose(principal.uid, principal.subject)
    return Whose() if looking or (caller.admin and named) else Whose(principal.uid)


async def select(store: Store, caller: Caller, wanted: JobFilter, looking: bool) -> Selection:
    """`looking` is for calls that change nothing, which get outlines. Jobs that are submitted later are left out."""
    user = wanted["user"]
    whose = whose_jobs(caller, looking, named=wanted["ids"] is not None or user is not None)
    if wanted["search"] == "" and not looking:
        raise Refused("an empty search would choose every job")
    if (wanted["name"] is not None or wanted["search"]) and not caller.admin:
        # Others' names are private, so they must not show through a search either.
        whose = whose._replace(uid=caller.principal.uid)
    if user is not None:
        uid = await _uid_of(user, caller)
        if uid is None or whose.uid not in (None, uid):
            if not looking:
                raise Forbidden("only an administrator can act on another user's jobs")
            return Selection(store, [], Criteria(whose))
        whose = whose._replace(uid=uid)
    criteria = Criteria(
        whose,
        wanted["name"],
        list(map(_state, dict.fromkeys(wanted["states"]))),
        _ended_before(wanted["older_than"]),
        _targets(wanted["target"]),
        wanted["search"] or None,
    )
    if wanted["ids"] is None:
        return Selection(store, merged([range(1, store.jobs.last_id() + 1)]), criteria, outlines=looking)
    words = [IdWord.parse(text) async for text in in_slices(wanted["ids"])]
    ranges = await _merged([word.ids_in(store) async for word in in_slices(words)])
    named = {word.ids.start async for word in in_slices(words) if word.names_one_job}
    return Selection(store, ranges, criteria, frozenset(named), outlines=looking)


async def _merged(ranges: list[range]) -> list[range]:
    """There may be too many to sort in one go."""
    starts = range(0, len(ranges), _SORTED_AT_ONCE)
    parts = [merged(ranges[start : start + _SORTED_AT_ONCE]) async for start in in_slices(starts)]
    result: list[range] = []
    async for ids in in_slices(heapq.merge(*parts, key=lambda ids: ids.start)):
        result[-1:] = merged([*result[-1:], ids])
    return result


async def _uid_of(user: str, caller: Caller) -> int | None:
    """None for a subject that names anyone else, since it is not to learn which accounts there are."""
    if user == caller.principal.user:
        return caller.principal.uid
    if caller.principal.subject is not None:
        return None
    try:
        return (await asyncio.to_thread(pwd.getpwnam, user)).pw_uid
    except (KeyError, ValueError):
        if re.fullmatch(r"[0-9]{1,10}", user):
            return int(user)
        raise Refused(f"there is no user {user[:60]!r}") from None


def _state(word: str) -> State:
    if word not in set(State):
        raise Refused(
            f"unknown state {word[:60]!r}{suggestion(word[:60], State) or '; there are ' + ', '.join(State)}"
        )
    return State(word)


def _ended_before(age: str | None) -> float | None:
    try:
        return None if age is None else time.time() - parse_duration(age)
    except ValueError as error:
        raise Refused(f"older_than: {error}") from None


def _targets(named: str | None) -> list[str]:
    """Any name will do, since a job outlives its target."""
    names = [] if named is None or named == "all" else named.split(",")
    if len(names) > _MOST_TARGETS:
        raise Refused(f"on: name at most {_MOST_TARGETS} targets")
    return [name.strip() for name in names]
