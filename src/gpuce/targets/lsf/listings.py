"""What LSF's commands print, read into statuses and rows. Pure."""

from __future__ import annotations

import math
import re
import time
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpuce.targets.batch import Status
from gpuce.targets.batch.rows import from_json, once_each, require_asked
from gpuce.targets.batch.shell import unexpected

_STATES: dict[str, Any] = {
    **dict.fromkeys(["PEND", "PROV", "WAIT"], "waiting"),
    **dict.fromkeys(["USUSP", "SSUSP"], "suspended"),
    **dict.fromkeys(["DONE", "EXIT"], "ended"),
    "PSUSP": "held",
    "RUN": "running",
}
_CAUSES = {
    **dict.fromkeys(["RUNLIMIT", "CPULIMIT", "DEADLINE", "WINDOW"], "timeout"),
    **dict.fromkeys(["MEMLIMIT", "SWAP"], "oom"),
    **dict.fromkeys(["PREEMPT", "LOAD", "REQUEUE_OWNER", "REQUEUE_ADMIN", "CHKPNT"], "preempted"),
    **dict.fromkeys(["OWNER", "FORCE_OWNER", "ADMIN", "FORCE_ADMIN", "BUCKET_KILL"], "cancelled"),
    **dict.fromkeys(["PRE_EXEC_FAIL", "CWD_NOTEXIST"], "not_started"),
    **dict.fromkeys(["ZOMBIE", "RMS"], "node_failure"),
}
# What the commands say of a job that is unknown or over, and when they have nothing to list.
NO_JOB = r"is not found|No (matching |unfinished )?job found|has already finished"

_TERM = re.compile(r"TERM_([A-Z_]+)[^.;\n]*")
# A name may hold spaces, and a job that waits may have no host, so the name's end is found by the time.
_TIME = r"(?:\d{4}/)?\d\d/\d\d-\d\d:\d\d:\d\d"
_ROW = re.compile(rf"(\d+) +\S+ +([A-Z]+) +\S+ +\S+ +(.*?) +{_TIME} ")
# The start, the end and perhaps the slots. They are read from the right, where no user's text can stand.
_ROW_END = re.compile(rf" ({_TIME}) +({_TIME}|-)(?: [A-Z])?(?: +(?:\d+|-))? *$")
_WRAP = re.compile(r"\n {21,}")
# What happened follows its time. Users' text comes only later in a line.
_EVENT = re.compile(r"^(\w(?:[\w ]|:\d)*): (?:\[\d+\] )?(.*)", re.M)
_DISPATCH = re.compile(r"(?:Dispatched|Started)[^<]*((?:<[^>]+> ?)+)", re.I)
_DAY = 86400


class GpuResources(NamedTuple):
    """The resources that stand for GPUs, and whether an amount with no unit is for each slot or each host."""

    names: tuple[str, ...] = ()
    per_slot: bool = False

    def total(self, text: str, slots: Counter[str]) -> int | None:
        """A listing repeats a reservation as it was asked for and as it took effect. The largest counts."""
        times = {"host": len(slots), "task": slots.total(), "job": 1}
        times[""] = times["task" if self.per_slot else "host"]
        totals = [
            sum(
                float(amount) * times[unit]
                for name, amount, unit in re.findall(r"(\w+)=(\d{1,9}(?:\.\d+)?)(?:/(host|task|job))?", terms)
                if name in self.names
            )
            for terms in re.findall(r"rusage\[([^\]]*)\]", text)
        ]
        # A slot's share may have been rounded either way.
        return math.ceil(max(totals, default=0) - 0.5) or None


_NO_GPUS = GpuResources()


# The jobs of a long listing stand in few different ways.
@lru_cache(maxsize=4096)
def status_of(stat: str, host: str = "", exit_reason: str = "", pend_reason: str = "") -> Status:
    state = _STATES.get(stat, "unknown")
    node = host.strip("-").partition(":")[0].rpartition("*")[2] or None
    if state == "ended":
        term = _TERM.search(exit_reason)
        cause = _CAUSES.get(term[1]) if term else None
        return Status(state, term[0] if term else stat, cause, node, exit_code=int(stat == "EXIT"))
    reason = " ".join(pend_reason.split()).strip(";-") if state in ("waiting", "held") else None
    return Status(state, reason or None, node=node)


def jobs_from_json(reply: str) -> dict[str, Status]:
    """`bjobs -json -o ...`. The record of an unknown id has only an error."""
    try:
        records = from_json(reply, lambda key: True)["RECORDS"]
    except (ValueError, KeyError, TypeError):
        if _says_none(reply):
            return {}
        raise unexpected("LSF", reply) from None
    rows, errors = [], []
    for job in records:
        if "ERROR" not in job:
            status = status_of(
                job.get("STAT", ""),
                job.get("FIRST_HOST", ""),
                job.get("EXIT_REASON", ""),
                job.get("PEND_REASON", ""),
            )
            status = replace(
                status,
                exit_code=_exit_code(status, job.get("EXIT_CODE", "")),
                gpus=_gpus(job.get("GPU_ALLOC", "")) or None,
                label=f"{job.get('JOB_NAME', '')} {job.get('SUB_CWD', '')}".strip() or None,
            )
            rows.append((_id(job["JOBID"], job.get("JOBINDEX")), status))
        elif re.search(NO_JOB, job["ERROR"]):
            errors += denials(job["ERROR"])
        else:
            raise unexpected("LSF", job["ERROR"])
    jobs = once_each("LSF", rows)
    require_asked("LSF", jobs, jobs, errors)
    return jobs


def denials(complaints: str) -> list[str]:
    return re.findall(r"Job <\S+> is not found", complaints)


def jobs_from_table(reply: str) -> dict[str, Status]:
    """`bjobs -w -W`, where only its name shows which task of an array a job is."""
    rows = []
    for line in reply.split("\n"):
        if row := _ROW.match(line):
            host = "" if _STATES.get(row[2]) in ("waiting", "held") else row[3].partition(" ")[0]
            task = re.search(r"\[(\d+)\]$", row[3])
            status = status_of(row[2], host)
            times = _ROW_END.search(line) if status.node else None
            status = replace(
                status,
                started_at=_moment(times[1]) if times else None,
                ended_at=_moment(times[2]) if times and status.state == "ended" else None,
                cpus=_slots(host.split(":")).total() if status.node else None,
                label=row[3],
            )
            rows.append((_id(row[1], task and task[1]), status))
        elif not line.startswith("JOBID ") and not _says_none(line):
            raise unexpected("LSF", line)
    return once_each("LSF", rows)


def jobs_from_long(reply: str, gpus: GpuResources = _NO_GPUS) -> dict[str, Status]:
    """`-l` of bjobs, bhist and bacct, which wraps in mid-word. bhist shows a state only by its events."""
    before, *parts = re.split(r"^Job <(\d+(?:\[\d+\])?)>,", _WRAP.sub("", reply), flags=re.M)
    if not parts and not _says_none(before):
        raise unexpected("LSF", before)
    return once_each("LSF", zip(parts[::2], (_long(text, gpus) for text in parts[1::2]), strict=True))


def _long(text: str, gpus: GpuResources) -> Status:
    """The earliest start, the latest end and the most slots count, so a made-up event cannot lessen its use."""
    summary, _, rest = text.partition("\n")
    stat = exit_code = term = ""
    starts, ends, folders = [], [], []
    slots: Counter[str] = Counter()
    for when, event in _EVENT.findall(rest):
        if dispatch := _DISPATCH.match(event):
            starts.append(when)
            slots = max(_slots(re.findall(r"<([^>]+)>", dispatch[1])), slots, key=Counter.total)
        elif event.startswith(("Done successfully", "Completed <done>")):
            stat = "DONE"
            ends.append(when)
        elif event.startswith(("Exited", "Completed <exit>")):
            stat = "EXIT"
            ends.append(when)
            term = event if event.startswith("Completed") else term
            exit_code = _first(r"^Exited with exit code (\d+)", event) or exit_code
        elif event.startswith("Submitted"):
            folders.append(_first(r"CWD <([^>]*)>", event))
    waits = _first(r"PENDING REASONS:\n((?: *\S.*\n?)+)", rest)
    status = status_of(stat or _first(r"Status <([A-Z]+)>", summary), next(iter(slots), ""), term, waits)
    return replace(
        status,
        exit_code=_exit_code(status, exit_code),
        started_at=min(filter(None, map(_moment, starts)), default=None),
        ended_at=max(filter(None, map(_moment, ends)), default=None) if starts else None,
        gpus=gpus.total(rest, slots),
        cpus=slots.total() or None,
        label=" ".join([_first(r"Job Name <([^>]*)>", summary), *folders]).strip() or None,
    )


def _first(pattern: str, text: str) -> str:
    return match[1] if (match := re.search(pattern, text)) else ""


def hosts_from_table(reply: str) -> dict[str, list[dict[str, str]]]:
    """Each host's rows, by lower-case column. An indented row continues the host above."""
    header, *lines = reply.strip().splitlines() or [""]
    if not header.startswith("HOST_NAME"):
        raise unexpected("LSF", reply)
    columns = header.lower().split()[1:]
    hosts: dict[str, list[dict[str, str]]] = {}
    host = ""
    for line in filter(str.strip, lines):
        if not line[0].isspace():
            host, _, line = line.partition(" ")
        # The last column may hold spaces, and a host that is down has few cells.
        hosts.setdefault(host, []).append(
            dict(zip(columns, line.split(None, len(columns) - 1), strict=False))
        )
    return hosts


def resources_from_table(reply: str) -> dict[str, dict[str, tuple[int, int]]]:
    """`bhosts -s`: for each host and resource, how much there is and how much of that is reserved."""
    header, *lines = reply.strip().splitlines() or [""]
    if not header.startswith("RESOURCE"):
        if not header or re.search(r"No .*resource", header, re.I):
            return {}
        raise unexpected("LSF", reply)
    hosts: dict[str, dict[str, tuple[int, int]]] = {}
    amounts: dict[str, tuple[int, int]] = {}
    for line in filter(str.strip, lines):
        if row := re.match(r"(\S+) +([\d.]+) +([\d.]+) +(.*)", line):
            # The column TOTAL is what is left.
            amounts = {row[1]: (round(float(row[2]) + float(row[3])), round(float(row[3])))}
            line = row[4]
        elif not line[0].isspace():
            amounts = {}
        for host in line.split() if amounts else ():
            hosts.setdefault(host, {}).update(amounts)
    return hosts


def _slots(hosts: list[str]) -> Counter[str]:
    """A host is named once for each slot, or as in `4*node01`."""
    slots: Counter[str] = Counter()
    for count, _, host in (word.rpartition("*") for word in hosts):
        slots[host] += int(count) if count.isdecimal() else 1
    return slots


def _exit_code(status: Status, stated: str) -> int | None:
    """A job that LSF calls EXIT has failed, even if it gives no code."""
    return (int(stated) or 1) if status.exit_code and stated.isdecimal() else status.exit_code


@lru_cache(maxsize=4096)
def _in_year(text: str, year: int) -> float | None:
    for form in "%m/%d-%H:%M:%S %Y", "%a %b %d %H:%M:%S %Y":
        with suppress(ValueError):
            return time.mktime(time.strptime(f"{text} {year}", form))
    return None


def _moment(text: str) -> float | None:
    """A local time. Unless the site has LSB_DISPLAY_YEAR, its year is the latest in which it has passed."""
    if dated := re.fullmatch(r"(?:(\d{4})/(.*)|(.*) (\d{4}))", text):
        return _in_year(dated[2] or dated[3], int(dated[1] or dated[4]))
    latest = time.time() + _DAY
    year = time.localtime(latest).tm_year
    moments = (_in_year(text, candidate) for candidate in (year, year - 1))
    return next((moment for moment in moments if moment is not None and moment <= latest), None)


def _gpus(allocation: str) -> int:
    """`host:0,0,1,1;host2:0,1` names a device once for each task that has it."""
    return sum(len(set(part.partition(":")[2].split(","))) for part in allocation.split(";") if ":" in part)


def _id(job: str, task: str | None) -> str:
    return job if task in (None, "", "0") or "[" in job else f"{job}[{task}]"


def _says_none(text: str) -> bool:
    """The words must begin the line, since a job's name may have them too."""
    lines = filter(None, map(str.strip, text.splitlines()))
    return all(re.match(rf"(Job <[^>]*>:? )?(Job )?({NO_JOB})", line) for line in lines)
