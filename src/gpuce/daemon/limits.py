"""The site's limits, as they apply at submission."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from gpuce.model.allocation import wanted_seconds
from gpuce.model.errors import Refused
from gpuce.model.job import JobSpec, Principal, Submission
from gpuce.model.states import State
from gpuce.model.units import counted, format_duration, format_size
from gpuce.queue.load import asked_for
from gpuce.settings import Settings
from gpuce.settings.limits import Limit, Limits
from gpuce.store.jobs import Whose
from gpuce.store.tallies import Tallies


def within_limits(spec: JobSpec, owner: Principal, settings: Settings, shared: bool) -> JobSpec:
    """Refuses a job that could never start. One without a time limit gets the site's."""
    asked, limits = asked_for(spec), settings.limits
    if shared and spec.grace > settings.system.max_overrun:
        allowed, has = map(format_duration, (settings.system.max_overrun, spec.grace))
        raise Refused(f"the site allows a --grace of up to {allowed}, and the job's is {has}")
    for who, limit in _of(owner, limits):
        for most, amount, words in (
            (limit.gpus, asked["gpus"], counted(limit.gpus or 0, "GPU")),
            (limit.cpus, asked["cpus"], counted(limit.cpus or 0, "CPU")),
            (limit.mem, asked["mem"], f"{format_size(limit.mem or 0)} of memory"),
        ):
            if most is not None and amount > most:
                raise Refused(f"the site allows {who} {words} at once")
        if limit.mem is not None and not spec.mem:
            raise Refused("the site limits memory, so say how much the job needs, with --mem")
        if limit.time is not None and max(spec.time or 0, spec.pack_time or 0) > limit.time:
            raise Refused(f"the site allows {who} jobs of up to {format_duration(limit.time)}")
    longest = limits.longest_job(owner)
    if spec.pack and longest:
        if (spec.time or 0) >= longest:
            raise Refused(
                f"the site allows allocations of up to {format_duration(longest)}, "
                "so a packed job's --time must be shorter; lower it, or leave out --pack"
            )
        # A job with no limit of its own has its allocation's.
        return replace(spec, pack_time=longest) if longest < wanted_seconds(spec) else spec
    return spec if spec.time or not longest else replace(spec, time=longest)


def check_waiting(
    count: int, owner: Principal, limits: Limits, tallies: Tallies, arriving: Iterable[Submission]
) -> None:
    """`arriving` are the submissions that have passed this check, and may not be stored yet."""
    for who, most, waiting in _waiting(owner, limits, tallies, arriving):
        if waiting + count > most:
            raise Refused(
                f"the site allows {who} {counted(most, 'waiting job')}; "
                f"this would make {waiting + count:,}, so submit fewer, or later"
            )


def room_to_wait(owner: Principal, limits: Limits, tallies: Tallies) -> int | None:
    """For how many more jobs, if there is a limit."""
    return min((max(most - has, 0) for _, most, has in _waiting(owner, limits, tallies, ())), default=None)


def _waiting(
    owner: Principal, limits: Limits, tallies: Tallies, arriving: Iterable[Submission]
) -> Iterator[tuple[str, int, int]]:
    """For each limit on waiting jobs: whose it is, the most, and how many there are."""
    for (who, limit), whose in zip(
        _of(owner, limits), (Whose(owner.uid), Whose(vo=owner.vo or "")), strict=True
    ):
        if limit.waiting is not None:
            stored = tallies.total(whose, (State.WAITING, State.HELD)).total()
            yield who, limit.waiting, stored + sum(one.count for one in arriving if whose.includes(one.owner))


def _of(owner: Principal, limits: Limits) -> list[tuple[str, Limit]]:
    return [("you", limits.of_user(owner)), (f"the VO {owner.vo}", limits.of_vo(owner))]
