"""What `gpuce drain` and `gpuce undrain` share."""

from __future__ import annotations

import re
import time
from datetime import date, datetime, timedelta
from math import inf

from gpuce.api import calls
from gpuce.api.calls import job_filter
from gpuce.cli.output import epoch, note, print_json
from gpuce.cli.parsing import Parser
from gpuce.connections.opening import open_connection
from gpuce.model.errors import Refused
from gpuce.model.units import parse_duration


def set_drain(parser: Parser, arguments: list[str], now: str) -> int:
    parser.add_argument(
        "what", nargs="+", metavar="DEVICE|TARGET", help="an index, a UUID or a target's name"
    )
    parser.add_json()
    parsed = parser.parse(arguments)
    at = moment(parsed.at) if parsed.at else None
    now = now if at is None else f"to be {now} at {time.strftime('%Y-%m-%d %H:%M %Z', time.localtime(at))}"
    connection = open_connection()
    names = [
        name
        for what in parsed.what
        for name in connection.call(calls.DRAIN, {"what": what, "reason": parsed.reason, "at": at})
    ]
    print_json(names) if parsed.json else print("\n".join(f"{name} is {now}" for name in names))
    if at is not None:
        for job in connection.every_job(job_filter(states=["running", "suspended"])):
            its = {job["target"], *(str(name) for gpu in job["gpus"] for name in (gpu["index"], gpu["uuid"]))}
            began = epoch(job["started_at"]) if job["started_at"] else time.time()
            if its & set(parsed.what) and began + (job["request"]["time"] or inf) > at:
                note(f"job {job['id']} of {job['user']} may still be running then")
    return 0


def moment(text: str) -> float:
    """A time to come, in seconds since 1970. A time of day is the next such one."""
    text = text.strip()
    try:
        if re.fullmatch(r"\d\d?:\d\d(:\d\d)?", text):
            clock = ":".join(part.zfill(2) for part in text.split(":"))
            days = (datetime.fromisoformat(f"{date.today() + timedelta(ahead)}T{clock}") for ahead in (0, 1))
            return next(at for day in days if (at := day.timestamp()) > time.time())
        if not re.match(r"\d{4}-", text):
            return time.time() + parse_duration(text.removeprefix("+"))
        at = datetime.fromisoformat(text.upper()).timestamp()
    except (ValueError, OverflowError):
        raise Refused(
            f"--at: {text[:60]!r} is not a time; write 18:00, 2027-01-15T08:00, or a wait such as 2h"
        ) from None
    if at <= time.time():
        raise Refused(f"--at: {text} has passed; leave it out to drain at once")
    return at
