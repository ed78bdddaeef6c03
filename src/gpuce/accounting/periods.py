"""Periods as people name them, and the months and days within them. A zone of None is this machine's."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from gpuce.model.errors import Refused
from gpuce.model.units import parse_duration

Unit = Literal["month", "day"]
# The start of the year 3000.
_NEVER = 32503680000.0


class Period(NamedTuple):
    """In seconds since 1970."""

    since: float = 0.0
    until: float = _NEVER

    def ends_in_utc(self) -> tuple[str | None, str | None]:
        """None for an end that is open."""
        since, until = (
            None if at in ALWAYS else f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%S}Z" for at in self
        )
        return since, until


ALWAYS = Period()


def parse_zone(name: str | None) -> tzinfo | None:
    try:
        return None if name is None else ZoneInfo(name.strip())
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise Refused(
            f"--timezone: {name[:60] if name else name!r} is no zone; write UTC, or one such as Europe/Rome"
        ) from None


def parse_period(since: str | None, until: str | None, month: str | None, zone: tzinfo | None) -> Period:
    """Both ends are included: `--until 2027-01-31` runs to the end of that day."""
    if month is not None:
        if since is not None or until is not None:
            raise Refused("give --month, or --since and --until, but not both")
        if not re.fullmatch(r"\d{4}-\d\d?", month.strip()):
            raise Refused(f"--month: {month[:60]!r} is not a month; write it as 2027-01")
        return _named("--month", month, zone)
    period = Period(
        ALWAYS.since if since is None else _named("--since", since, zone).since,
        ALWAYS.until if until is None else _named("--until", until, zone).until,
    )
    if period.since >= period.until:
        raise Refused("the period is empty; --since must be earlier than --until")
    return period


def split(period: Period, unit: Unit, zone: tzinfo | None) -> Iterator[tuple[str, Period]]:
    """Its part of each month or day, named as `2027-01` or `2027-01-15`."""
    at = period.since
    while at < period.until:
        name, whole = around(at, unit, zone)
        yield name, Period(at, min(whole.until, period.until))
        at = whole.until


def around(at: float, unit: Unit, zone: tzinfo | None) -> tuple[str, Period]:
    """The month or day of a moment."""
    moment = datetime.fromtimestamp(at // 1, zone)
    return _whole(moment.year, moment.month, moment.day if unit == "day" else None, zone)


@cache
def _whole(year: int, month: int, day: int | None, zone: tzinfo | None) -> tuple[str, Period]:
    start = datetime(year, month, 1 if day is None else day, tzinfo=zone)
    # This is arithmetic on the wall clock, so a day on which the clocks change has 23 or 25 hours.
    end = start + timedelta(1) if day else (start + timedelta(31)).replace(day=1)
    return f"{start:%Y-%m-%d}" if day else f"{start:%Y-%m}", Period(start.timestamp(), end.timestamp())


def _named(option: str, text: str, zone: tzinfo | None) -> Period:
    text = text.strip()
    try:
        if date := re.fullmatch(r"([12]\d{3})-(\d\d?)(?:-(\d\d?))?", text):
            return _whole(int(date[1]), int(date[2]), int(date[3]) if date[3] else None, zone)[1]
        if re.match(r"[12]\d{3}-\d\d-\d\d[Tt ]", text):
            moment = datetime.fromisoformat(text.upper())
            at = moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
        else:
            at = time.time() - parse_duration(text)
    except ValueError:
        raise Refused(
            f"{option}: {text[:60]!r} is not a time; write 2027-01, 2027-01-15, 2027-01-15T10:00, or an age such as 30d"
        ) from None
    return Period(at, at)
